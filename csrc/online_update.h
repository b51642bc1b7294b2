// One update of an OnlineEstimator, for any number of systems. fe_fast/models/online.py defines the same in torch.
#pragma once

#include <map>

#include "online_history.h"
#include "parallel_for.h"

namespace fe {

// Unless it is `done`, nothing was changed.
enum class UpdateStatus {
  done,
  needs_longer_history,
  declined,  // the torch code runs the update, or raises its error
};

template <class T> class OnlineUpdate {
  using Math = PosteriorMath<T>;
  using Posterior = typename Math::Posterior;

 public:
  OnlineUpdate(const ScaledModel& model, const EstimatorConstants& constants, const UpdateArguments& arguments,
               Index max_threads)
      : model_(model),
        constants_(constants),
        arguments_(arguments),
        max_threads_(max_threads),
        state_dim_(model.state_dim),
        row_length_(model.get_coefficient_row_length()),
        coefficient_count_(model.get_coefficient_count()),
        error_count_((constants.window_count + 1) * state_dim_),
        objective_(make_objective<T>(model, constants, arguments.forgetting)),
        output_gains_(model.get_output_gains<T>()),
        history_(model, arguments, constants.max_history_steps),
        transitions_(arguments.system_count),
        starts_(arguments.system_count * state_dim_),
        changes_(starts_.size()),
        controls_(arguments.system_count * model.get_control_operand_size()),
        errors_(arguments.system_count * error_count_),
        tangents_(errors_.size() * coefficient_count_) {}

  UpdateStatus run() {
    const size_t weight_bytes = model_.n_nets * model_.architecture.n_parameters * sizeof(T);
    if (memcmp(to_pointer<T>(model_.weight), to_pointer<T>(arguments_.original_weight), weight_bytes) != 0) {
      return UpdateStatus::declined;
    }
    std::vector<double> workspace(state_dim_);
    std::map<Index, std::vector<Index>> systems_by_step_count;
    for (Index system = 0; system < arguments_.system_count; ++system) {
      if (!is_finite(system)) continue;
      if (arguments_.dt.get(system, 0) <= 0) return UpdateStatus::declined;
      scale_transition(system, workspace.data());
      if (!transitions_[system].is_valid) continue;
      const T dt = transitions_[system].dt;
      if (model_.control_history && !history_.has_capacity(system, dt)) return UpdateStatus::needs_longer_history;
      const double step_count = model_.count_parts(dt, model_.max_step);
      if (!(step_count <= MAX_STEP_COUNT)) return UpdateStatus::declined;
      systems_by_step_count[Index(step_count)].push_back(system);
      model_.bind_context(arguments_.coefficients, system, get_controls(system));
      if (model_.control_history) history_.append_delayed_controls(system, dt, get_controls(system));
    }
    // An interrupt raises an exception here, before anything has changed.
    for (const auto& [step_count, systems] : systems_by_step_count) advance_predictions(systems, step_count);

    const double cycles_per_system = coefficient_count_ * coefficient_count_ * (coefficient_count_ + 2 * error_count_);
    const bool is_parallel = arguments_.system_count * cycles_per_system > MIN_PARALLEL_CYCLES;
    const Index part_count = is_parallel ? std::min(max_threads_, arguments_.system_count) : 1;
    parallel_for_each(part_count, part_count, [&](Index part) {
      commit_systems(Range::get_partition(arguments_.system_count, part, part_count));
    });
    return UpdateStatus::done;
  }

  std::vector<Index> list_skipped_systems() const {
    std::vector<Index> systems;
    for (Index system = 0; system < arguments_.system_count; ++system) {
      if (!transitions_[system].is_valid) systems.push_back(system);
    }
    return systems;
  }

 private:
  static constexpr double MAX_STEP_COUNT = 4096;  // beyond it, the torch code checks the sizes
  static constexpr double MIN_PARALLEL_CYCLES = 40e3;

  struct Transition {
    bool is_valid = false, continues_run = false;
    T dt = 0;  // scaled; 0 for a transition that is skipped before it is integrated
    // Counted once, because another thread may change the model's noise while an integration releases the GIL.
    Index prediction_count = 0;
  };

  // The arguments of one call of the tangent kernel, with a sample for each distinct prediction.
  struct PredictionBatch {
    std::vector<T> x, x_seeds, dt, controls, coefficients;
  };

  T* get_controls(Index system) { return controls_.data() + system * model_.get_control_operand_size(); }

  bool is_finite(Index system) const {
    auto is_row_finite = [=](InputArray array, Index count) {
      for (Index i = 0; i < count; ++i) {
        if (!std::isfinite(array.get(system, i))) return false;
      }
      return true;
    };
    return is_row_finite(arguments_.x, state_dim_) && is_row_finite(arguments_.x_next, state_dim_) &&
           is_row_finite(arguments_.dt, 1) && is_row_finite(arguments_.control, model_.control_dim);
  }

  void scale_transition(Index system, double* scaled) {
    Transition& transition = transitions_[system];
    T* start = starts_.data() + system * state_dim_;
    T* change = changes_.data() + system * state_dim_;
    T* control = get_controls(system);
    model_.scale_state(arguments_.x, system, scaled);
    std::copy_n(scaled, state_dim_, start);
    const double* last_state = get_system_row<double>(arguments_.last_state, system, state_dim_);
    transition.continues_run = true;
    for (Index dim = 0; dim < state_dim_; ++dim) {
      scaled[dim] = (arguments_.x_next.get(system, dim) - arguments_.x.get(system, dim)) / model_.scale[dim];
      transition.continues_run &= arguments_.x.get(system, dim) == last_state[dim];
    }
    model_.wrap_angles(scaled);
    std::copy_n(scaled, state_dim_, change);
    model_.scale_controls(arguments_.control, system, 0, control);

    auto is_in_range = [&](T value) { return std::abs(value) <= constants_.max_scaled_input; };
    bool is_plausible = std::all_of(control, control + model_.control_dim, is_in_range);
    for (Index dim = 0; dim < state_dim_; ++dim) {
      const bool is_ignored = std::count(model_.ignored.begin(), model_.ignored.end(), dim);
      is_plausible &= (is_ignored || is_in_range(start[dim])) && is_in_range(change[dim]);
    }
    const T dt = T(arguments_.dt.get(system, 0) / *model_.time_unit);
    transition.is_valid = (is_plausible || !*model_.is_fitted) && dt <= T(constants_.gap_threshold);
    if (!transition.is_valid) return;
    transition.dt = dt;
    transition.prediction_count = Math::count_needed_predictions(&objective_, dt);
  }

  // Returns the coefficients' change for each offset, which is block diagonal.
  std::vector<T> get_directions() const {
    const Index n = coefficient_count_;
    std::vector<T> directions(n * n);
    for (Index i = 0; i < n; ++i) {
      std::copy_n(objective_.prior_root + i * row_length_, row_length_,
                  directions.data() + i * n + i - i % row_length_);
    }
    return directions;
  }

  // Returns the first prediction of `system` that equals `prediction`. They all do at the start of a run.
  Index find_equal_prediction(Index system, Index prediction) const {
    if (!transitions_[system].continues_run) return 0;
    const Posterior posterior = get_posterior<T>(objective_, arguments_, system);
    auto are_rows_equal = [=](const T* rows, Index row_size, Index other) {
      return std::equal(rows + other * row_size, rows + (other + 1) * row_size, rows + prediction * row_size);
    };
    for (Index other = 0; other < prediction; ++other) {
      if (are_rows_equal(posterior.errors, state_dim_, other) &&
          are_rows_equal(posterior.tangents, state_dim_ * coefficient_count_, other)) {
        return other;
      }
    }
    return prediction;
  }

  void append_prediction(Index system, Index prediction, Index step_count, PredictionBatch& batch) {
    const Transition& transition = transitions_[system];
    const Posterior posterior = get_posterior<T>(objective_, arguments_, system);
    const Index seed_size = state_dim_ * coefficient_count_;
    for (Index dim = 0; dim < state_dim_; ++dim) {
      const T error = transition.continues_run ? posterior.errors[prediction * state_dim_ + dim] : 0;
      batch.x.push_back(starts_[system * state_dim_ + dim] + error);
    }
    if (transition.continues_run) {
      const T* tangents = posterior.tangents + prediction * seed_size;
      batch.x_seeds.insert(batch.x_seeds.end(), tangents, tangents + seed_size);
    } else {
      batch.x_seeds.resize(batch.x_seeds.size() + seed_size);
    }
    batch.dt.insert(batch.dt.end(), step_count, transition.dt / step_count);
    for (Index step = 0; step < step_count; ++step) {
      batch.controls.insert(batch.controls.end(), get_controls(system), get_controls(system + 1));
    }
    const Index coefficient_offset = batch.coefficients.size();
    batch.coefficients.resize(coefficient_offset + model_.get_coefficient_operand_size());
    model_.bind_coefficients(arguments_.coefficients, system, output_gains_.data(),
                             batch.coefficients.data() + coefficient_offset);
  }

  // Carries the predictions of `systems` across their transitions, into errors_ and tangents_.
  void advance_predictions(const std::vector<Index>& systems, Index step_count) {
    const Index d = state_dim_, n = coefficient_count_;
    PredictionBatch batch;
    std::vector<Index> samples;  // the index into `batch` of each prediction that is needed
    Index sample_count = 0;
    for (const Index system : systems) {
      const Index first_index = samples.size();
      for (Index prediction = 0; prediction < transitions_[system].prediction_count; ++prediction) {
        const Index equal_prediction = find_equal_prediction(system, prediction);
        samples.push_back(equal_prediction < prediction ? samples[first_index + equal_prediction] : sample_count++);
        if (equal_prediction == prediction) append_prediction(system, prediction, step_count, batch);
      }
    }

    auto describe_rows = [=](const std::vector<T>& values) {
      return OperandPair{to_address(values), values.size() / sample_count};
    };
    const Problem problem = model_.make_problem(
        sample_count, step_count, to_operand(describe_rows(batch.x)), to_operand(describe_rows(batch.dt)),
        to_operand(describe_rows(batch.controls)), to_operand(describe_rows(batch.coefficients)));
    std::vector<T> states(sample_count * 2 * d), tangents(states.size() * n);
    model_.integrate_tangents(problem, max_threads_, n, describe_rows(batch.x_seeds),
                              model_.bind_directions(get_directions().data(), n), states, tangents);

    const Index* sample = samples.data();
    for (const Index system : systems) {
      for (Index prediction = 0; prediction < transitions_[system].prediction_count; ++prediction) {
        const Index source = (2 * *sample++ + 1) * d, target = system * error_count_ + prediction * d;
        for (Index dim = 0; dim < d; ++dim) {
          errors_[target + dim] = states[source + dim] - (starts_[system * d + dim] + changes_[system * d + dim]);
        }
        std::copy_n(tangents.data() + source * n, d * n, tangents_.data() + target * n);
      }
    }
  }

  // Replaces each system's posterior with the next one, if that is finite, and writes its coefficients.
  void commit_systems(Range systems) {
    const Index n = coefficient_count_;
    std::vector<double> normal_equations(n * (n + 1)), residual_sums(2), offsets(n), precision_root(n * n);
    std::vector<double> workspace(n + 1);
    std::vector<T> ages(constants_.window_count), filter_variance(state_dim_);
    for (Index system = systems.begin; system < systems.end; ++system) {
      Transition& transition = transitions_[system];
      const Posterior posterior = get_posterior<T>(objective_, arguments_, system);
      const Posterior next{
          .normal_equations = normal_equations.data(),
          .residual_sums = residual_sums.data(),
          .offsets = offsets.data(),
          .precision_root = precision_root.data(),
          .errors = errors_.data() + system * error_count_,
          .tangents = tangents_.data() + system * error_count_ * n,
          .ages = ages.data(),
          .filter_variance = filter_variance.data(),
      };
      if (model_.control_history) history_.record_step(system, transition.dt, get_controls(system));
      transition.is_valid =
          transition.is_valid && Math::add_transition_errors(&objective_, &posterior, transition.dt,
                                                             transition.continues_run, workspace.data(), &next);
      if (transition.is_valid) {
        std::copy(normal_equations.begin(), normal_equations.end(), posterior.normal_equations);
        std::copy(residual_sums.begin(), residual_sums.end(), posterior.residual_sums);
        std::copy(offsets.begin(), offsets.end(), posterior.offsets);
        std::copy(precision_root.begin(), precision_root.end(), posterior.precision_root);
        std::copy_n(next.errors, error_count_, posterior.errors);
        std::copy_n(next.tangents, error_count_ * n, posterior.tangents);
        std::copy(ages.begin(), ages.end(), posterior.ages);
        std::copy(filter_variance.begin(), filter_variance.end(), posterior.filter_variance);
      }
      double* last_state = get_system_row<double>(arguments_.last_state, system, state_dim_);
      for (Index dim = 0; dim < state_dim_; ++dim) {
        last_state[dim] = transition.is_valid ? arguments_.x_next.get(system, dim) : double(NAN);
      }
      Math::apply_offsets(&objective_, get_system_row<T>(arguments_.start, system, n), posterior.offsets,
                          get_system_row<T>(arguments_.new_coefficients, system, n));
    }
  }

  const ScaledModel& model_;
  const EstimatorConstants& constants_;
  const UpdateArguments& arguments_;
  const Index max_threads_, state_dim_, row_length_, coefficient_count_;
  const Index error_count_;  // of all predictions of one system
  const typename Math::Objective objective_;
  const std::vector<T> output_gains_;
  OnlineHistory<T> history_;
  std::vector<Transition> transitions_;
  std::vector<T> starts_, changes_;   // [system][state_dim], scaled
  std::vector<T> controls_;           // [system][control operand]
  std::vector<T> errors_, tangents_;  // as in Posterior, after the transition
};

}  // namespace fe
