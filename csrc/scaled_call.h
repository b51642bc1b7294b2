// The operands of a rollout, from arguments in the data's units. fe_fast/models/inference.py defines the same in torch.
#pragma once

#include <optional>

#include "control_history.h"
#include "scaled_model.h"

namespace fe {

struct RolloutArguments {
  using Inputs = std::array<InputArray::Tuple, 6>;  // in the order of the fields

  InputArray x0;             // [state_dim]
  InputArray times;          // [interval_count + 1], or only the length of one interval if `has_duration`
  InputArray controls;       // [interval_count or more][control_dim]
  InputArray past_controls;  // [control_history][control_dim]
  InputArray coefficients;   // [coefficient_rows][row length]
  InputArray covariance;     // [coefficient_rows][row length][row length]
  Index batch_size, interval_count;
  bool has_duration;

  RolloutArguments(const Inputs& inputs, Index batch_size, Index interval_count, bool has_duration)
      : x0(inputs[0]),
        times(inputs[1]),
        controls(inputs[2]),
        past_controls(inputs[3]),
        coefficients(inputs[4]),
        covariance(inputs[5]),
        batch_size(batch_size),
        interval_count(interval_count),
        has_duration(has_duration) {}

  double get_elapsed_time(Index sample, Index point) const {
    if (has_duration) return point ? times.get(sample, 0) : 0;
    return times.get(sample, point) - times.get(sample, 0);
  }
};

// A control history splits each interval into parts, and max_step splits each part into steps.
struct StepGrid {
  // Beyond this many steps of all samples, the cost of a call in Python is negligible, and it checks the sizes.
  static constexpr double MAX_SAMPLE_STEPS = 1 << 18;

  struct Interval {
    Index part_count, steps_per_part;
  };

  Index row_count;                // 1 if all samples have the same times, and otherwise the batch size
  std::vector<double> durations;  // [row_count][interval], scaled
  std::vector<Interval> intervals;
  std::vector<Index> step_ends;  // [interval + 1]: the number of steps before each time point

  Index get_step_count() const { return step_ends.back(); }
  double get_part_duration(Index row, Index interval) const {
    return durations[row * intervals.size() + interval] / intervals[interval].part_count;
  }

  // Returns nothing if the times are suspect, if the call is large, or if samples need different numbers of steps.
  template <class T> static std::optional<StepGrid> build(const ScaledModel& model, const RolloutArguments& arguments) {
    const Index interval_count = arguments.interval_count;
    if (double(arguments.batch_size) * interval_count > MAX_SAMPLE_STEPS) return std::nullopt;
    StepGrid grid{arguments.times.stride ? arguments.batch_size : 1, {}, {}, {0}};
    std::vector<double> part_counts(interval_count, 1);
    grid.durations.reserve(grid.row_count * interval_count);
    for (Index row = 0; row < grid.row_count; ++row) {
      for (Index interval = 0; interval < interval_count; ++interval) {
        const double start = arguments.get_elapsed_time(row, interval) / *model.time_unit;
        const double dt = arguments.get_elapsed_time(row, interval + 1) / *model.time_unit - start;
        const bool may_be_rounded = dt == 0 && !arguments.times.is_double;
        if (!std::isfinite(T(dt)) || may_be_rounded || (model.control_history && dt < 0)) return std::nullopt;
        grid.durations.push_back(dt);
        if (!model.control_history) continue;
        part_counts[interval] = std::max(part_counts[interval], model.count_parts(dt, model.sample_interval));
      }
    }
    for (Index interval = 0; interval < interval_count; ++interval) {
      auto count_steps = [&](Index row) {
        return model.count_parts(T(grid.durations[row * interval_count + interval] / part_counts[interval]),
                                 model.max_step);
      };
      const double steps_per_part = count_steps(0);
      for (Index row = 1; row < grid.row_count; ++row) {
        if (count_steps(row) != steps_per_part) return std::nullopt;
      }
      const double step_end = grid.get_step_count() + part_counts[interval] * steps_per_part;
      if (!(step_end * arguments.batch_size <= MAX_SAMPLE_STEPS)) return std::nullopt;
      grid.intervals.push_back({Index(part_counts[interval]), Index(steps_per_part)});
      grid.step_ends.push_back(Index(step_end));
    }
    return grid;
  }
};

template <class T> class ScaledCall {
 public:
  ScaledCall(const ScaledModel& model, const RolloutArguments& arguments, const StepGrid& grid)
      : model_(model), arguments_(arguments), grid_(grid) {
    scale_states();
    divide_durations();
    bind_coefficients();
    if (model.get_control_operand_size()) bind_controls();
  }

  Problem make_problem() const {
    const Index step_count = grid_.get_step_count();
    return model_.make_problem(arguments_.batch_size, step_count, to_operand(x_, model_.state_dim),
                               to_operand(dt_, step_count),
                               to_operand(controls_, step_count * model_.get_control_operand_size()),
                               to_operand(coefficients_, model_.get_coefficient_operand_size()));
  }

  // The change is added to x0, so that a large offset in float64 keeps its digits.
  template <class Result> void unscale_state(Index sample, const T* scaled, Result* state) const {
    const T* scaled_x0 = x_.data() + (arguments_.x0.stride ? sample * model_.state_dim : 0);
    for (Index dim = 0; dim < model_.state_dim; ++dim) {
      const Result change = Result(scaled[dim] - scaled_x0[dim]) * Result(model_.scale[dim]);
      state[dim] = Result(arguments_.x0.get(sample, dim)) + change;
    }
  }

  // Writes one sample's controls with their history, for each step, to rows of `step_stride` entries.
  // `controls` is [control_history + interval][control_dim], and starts with the past controls.
  void expand_controls(Index sample, const T* controls, Index control_dim, Index step_stride, T* target) {
    const Index history = model_.control_history;
    const Index interval_count = arguments_.interval_count;
    if (history) split_controls(grid_.row_count > 1 ? sample : 0, controls, control_dim);
    const HeldControls<T> held{part_times_.data(), history ? part_controls_.data() : controls,
                               Index(part_times_.size()) - 1, control_dim};
    Index row = history;
    for (Index interval = 0; interval < interval_count; ++interval) {
      const auto [part_count, steps_per_part] = grid_.intervals[interval];
      for (Index part = 0; part < part_count; ++part) {
        held.append_history(row++, history, model_.sample_interval, target);
        for (Index step = 1; step < steps_per_part; ++step) {
          std::copy_n(target, (history + 1) * control_dim, target + step * step_stride);
        }
        target += steps_per_part * step_stride;
      }
    }
  }

 private:
  static Operand to_operand(const std::vector<T>& values, Index sample_size) {
    return {to_address(values), Index(values.size()) > sample_size ? sample_size : 0};
  }

  Index count_samples(bool is_per_sample) const { return is_per_sample ? arguments_.batch_size : 1; }

  void scale_states() {
    std::vector<double> scaled(model_.state_dim);
    for (Index sample = 0; sample < count_samples(arguments_.x0.stride); ++sample) {
      model_.scale_state(arguments_.x0, sample, scaled.data());
      x_.insert(x_.end(), scaled.begin(), scaled.end());
    }
  }

  void divide_durations() {
    dt_.reserve(grid_.row_count * grid_.get_step_count());
    for (Index row = 0; row < grid_.row_count; ++row) {
      for (Index interval = 0; interval < arguments_.interval_count; ++interval) {
        const auto [part_count, steps_per_part] = grid_.intervals[interval];
        dt_.insert(dt_.end(), part_count * steps_per_part, T(grid_.get_part_duration(row, interval)) / steps_per_part);
      }
    }
  }

  void bind_coefficients() {
    const std::vector<T> output_gains = model_.get_output_gains<T>();
    const Index size = model_.get_coefficient_operand_size();
    const Index sample_count = count_samples(arguments_.coefficients.stride && !model_.context_dim);
    coefficients_.resize(sample_count * size);
    for (Index sample = 0; sample < sample_count; ++sample) {
      model_.bind_coefficients(arguments_.coefficients, sample, output_gains.data(),
                               coefficients_.data() + sample * size);
    }
  }

  void bind_controls() {
    const Index m = model_.control_dim, history = model_.control_history, size = model_.get_control_operand_size();
    const bool has_history_per_sample = history && (arguments_.past_controls.stride || grid_.row_count > 1);
    const bool has_context_per_sample = model_.context_dim && arguments_.coefficients.stride;
    const Index sample_count =
        count_samples(arguments_.controls.stride || has_history_per_sample || has_context_per_sample);
    const Index step_count = grid_.get_step_count();
    controls_.resize(sample_count * step_count * size);
    std::vector<T> scaled((history + arguments_.interval_count) * m);
    for (Index sample = 0; sample < sample_count; ++sample) {
      for (Index row = 0; row < history + arguments_.interval_count; ++row) {
        if (row < history && arguments_.past_controls) {
          model_.scale_controls(arguments_.past_controls, sample, row, scaled.data() + row * m);
        } else {
          model_.scale_controls(arguments_.controls, sample, std::max<Index>(row - history, 0),
                                scaled.data() + row * m);
        }
      }
      T* target = controls_.data() + sample * step_count * size;
      expand_controls(sample, scaled.data(), m, size, target);
      for (Index step = 0; step < step_count; ++step)
        model_.bind_context(arguments_.coefficients, sample, target + step * size);
    }
  }

  // Fills part_times_ and part_controls_ with the past controls, and then with one row for each part.
  void split_controls(Index time_row, const T* controls, Index control_dim) {
    part_times_.assign(1, 0);
    part_controls_.clear();
    for (Index row = 0; row < model_.control_history + arguments_.interval_count; ++row) {
      const Index interval = row - model_.control_history;
      const Index part_count = interval < 0 ? 1 : grid_.intervals[interval].part_count;
      const double duration = interval < 0 ? model_.sample_interval : grid_.get_part_duration(time_row, interval);
      for (Index part = 0; part < part_count; ++part) {
        part_times_.push_back(part_times_.back() + duration);
        part_controls_.insert(part_controls_.end(), controls + row * control_dim, controls + (row + 1) * control_dim);
      }
    }
  }

  const ScaledModel& model_;
  const RolloutArguments& arguments_;
  const StepGrid& grid_;
  std::vector<T> x_, dt_, controls_, coefficients_;  // each has one row if all samples share it
  std::vector<double> part_times_;
  std::vector<T> part_controls_;
};

}  // namespace fe
