// A rollout with the standard deviation of its errors.
#pragma once

#include "error_propagation.h"
#include "parallel_for.h"
#include "scaled_call.h"

namespace fe {

template <class T> class ScaledPrediction {
 public:
  ScaledPrediction(const ScaledModel& model, const ErrorModel& error_model, const RolloutArguments& arguments,
                   const StepGrid& grid, const ScaledCall<T>& call, Index max_threads)
      : model_(model),
        error_model_(error_model),
        arguments_(arguments),
        grid_(grid),
        call_(call),
        problem_(call.make_problem()),
        max_threads_(max_threads),
        d_(model.state_dim),
        tangent_count_(d_ + (arguments.covariance ? model.get_coefficient_count() : 0)) {}

  // Returns false, without writing anything, if the torch code must raise an error or check the sizes.
  template <class Result> bool run(Result* mean, Result* deviations) {
    const Index sample_size = problem_.n_steps * 2 * d_ * tangent_count_;
    if (sample_size > MAX_TANGENT_SIZE || !error_model_.has_valid_sizes(model_) || !has_noise()) return false;
    const Index covariance_count = arguments_.covariance.stride ? problem_.batch_size : bool(arguments_.covariance);
    for (Index sample = 0; sample < covariance_count; ++sample) {
      if (!error_model_.is_covariance_valid(model_, arguments_.covariance, sample)) return false;
    }
    states_.resize(problem_.batch_size * get_states_stride());
    run_forward(problem_, max_threads_, {to_address(states_), get_states_stride()}, /*save_every=*/1,
                /*tape_address=*/0, {});
    const Index chunk_size = std::max<Index>(CHUNK_TANGENT_SIZE / sample_size, 1);
    for (Index begin = 0; begin < problem_.batch_size; begin += chunk_size) {
      const Range chunk{begin, std::min(begin + chunk_size, problem_.batch_size)};
      linearize_steps(chunk);
      const bool is_parallel = chunk.size() * sample_size > MIN_PARALLEL_SIZE;
      const Index part_count = is_parallel ? std::min(max_threads_, chunk.size()) : 1;
      parallel_for_each(part_count, part_count, [&](Index part) {
        propagate_errors(begin, Range::get_partition(chunk.size(), part, part_count), mean, deviations);
      });
    }
    return true;
  }

 private:
  // All count scalars of tangents.
  static constexpr Index MAX_TANGENT_SIZE = 1 << 24, CHUNK_TANGENT_SIZE = 1 << 18, MIN_PARALLEL_SIZE = 1 << 13;

  Index get_states_stride() const { return (problem_.n_steps + 1) * d_; }
  const T* get_state(Index sample, Index step) const {
    return states_.data() + sample * get_states_stride() + step * d_;
  }
  static const T* get_row(Operand operand, Index sample) { return operand.data<T>() + sample * operand.stride; }

  bool has_noise() const {
    for (Index dim = 0; dim < d_; ++dim) {
      if (to_pointer<T>(model_.process_variance)[dim] + to_pointer<T>(model_.measurement_variance)[dim] != 0)
        return true;
    }
    return false;
  }

  // Takes each step of `samples` again, as a sample of its own, and writes its Jacobians to tangents_.
  void linearize_steps(Range samples) {
    const Index step_count = problem_.n_steps, control_size = problem_.control_dim;
    const Index coefficient_size = model_.get_coefficient_operand_size();
    std::vector<T> x, dt, controls, coefficients;
    auto append = [](std::vector<T>& target, const T* source, Index count) {
      target.insert(target.end(), source, source + count);
    };
    for (Index sample = samples.begin; sample < samples.end; ++sample) {
      append(x, get_state(sample, 0), step_count * d_);
      append(dt, get_row(problem_.dt, sample), step_count);
      append(controls, get_row(problem_.controls, sample), step_count * control_size);
      for (Index step = 0; step < step_count; ++step) {
        append(coefficients, get_row(problem_.coefficients, sample), coefficient_size);
      }
    }
    const Problem problem =
        model_.make_problem(samples.size() * step_count, /*n_steps=*/1, {to_address(x), d_}, {to_address(dt), 1},
                            {to_address(controls), control_size}, {to_address(coefficients), coefficient_size});
    std::vector<T> identity(tangent_count_ * tangent_count_);
    for (Index i = 0; i < tangent_count_; ++i) identity[i * tangent_count_ + i] = 1;
    const std::vector<T> seeds = tangent_count_ > d_
                                     ? model_.bind_directions(identity.data() + d_ * tangent_count_, tangent_count_)
                                     : std::vector<T>();
    // Both hold the start of each step, and then its end.
    std::vector<T> step_states(problem.batch_size * 2 * d_);
    tangents_.resize(step_states.size() * tangent_count_);
    model_.integrate_tangents(problem, max_threads_, tangent_count_, {to_address(identity), 0}, seeds, step_states,
                              tangents_);
  }

  // `indices` count from `first_sample`, with which tangents_ starts.
  template <class Result>
  void propagate_errors(Index first_sample, Range indices, Result* mean, Result* deviations) const {
    ErrorPropagator<T> propagator(model_, error_model_, arguments_.coefficients, arguments_.covariance);
    const Index point_count = grid_.step_ends.size(), jacobian_size = d_ * tangent_count_;
    for (Index index = indices.begin; index < indices.end; ++index) {
      const Index sample = first_sample + index;
      propagator.start_sample(sample);
      for (Index point = 0, step = 0; point < point_count; ++point) {
        for (; step < grid_.step_ends[point]; ++step) {
          const Index steps_per_part = grid_.intervals[point - 1].steps_per_part;
          const double dt = grid_.get_part_duration(grid_.row_count > 1 ? sample : 0, point - 1) / steps_per_part;
          const T* jacobian = tangents_.data() + (2 * (index * problem_.n_steps + step) + 1) * jacobian_size;
          propagator.add_step(dt, get_state(sample, step), jacobian);
        }
        const Index offset = (sample * point_count + point) * d_;
        call_.unscale_state(sample, get_state(sample, step), mean + offset);
        propagator.write_std(deviations + offset);
      }
    }
  }

  const ScaledModel& model_;
  const ErrorModel& error_model_;
  const RolloutArguments& arguments_;
  const StepGrid& grid_;
  const ScaledCall<T>& call_;
  const Problem problem_;
  const Index max_threads_, d_, tangent_count_;
  std::vector<T> states_;    // [sample][step + 1][d], scaled
  std::vector<T> tangents_;  // [sample of one chunk][step][2][d][tangent_count]
};

}  // namespace fe
