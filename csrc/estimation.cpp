// The kernel that fits each system's coefficients to its recording, as fe_fast/models/estimation.py does. The systems
// of a group iterate together, so that their windows fill the tiles of one integration.
#include "span_integrator.h"
#include "system_fit.h"

namespace fe {
namespace {

// Enough to fill the tiles, and few enough for the Jacobians to stay in the cache.
constexpr Index GROUP_ROWS_PER_THREAD = 8192;

template <class T> class GroupEstimator {
 public:
  std::vector<SystemFit<T>> systems;

  GroupEstimator(const EstimationProblem<T>& problem, Index max_threads)
      : problem_(problem),
        settings_(problem.settings),
        state_dim_(problem.recording.state_dim),
        max_threads_(max_threads),
        integrator_(problem.recording, settings_.max_step, settings_.step_tolerance, max_threads) {}

  void fit_systems() {
    for_each_system([&](SystemFit<T>& system) {
      system.place_windows(settings_.short_windows);
      if (settings_.is_precise) system.allocate_state_jacobians();
    });
    find_starts();
    minimise(settings_.short_rule, settings_.is_precise ? append_state_seeds() : problem_.seeds);
    if (!settings_.is_precise) return;
    for_each_system([&](SystemFit<T>& system) {
      system.estimate_noise();
      system.place_windows(settings_.long_windows);
    });
    minimise(settings_.long_rule, problem_.seeds);
  }

 private:
  static constexpr Seeds NO_SEEDS{};

  struct WindowReference {
    SystemFit<T>* system;
    Index index;

    const Window& get_window() const { return system->windows[index]; }
    Span<T> make_span(Index first_row, Index last_row, const T* x0) const {
      return {first_row, last_row, x0, system->coefficients.data(), system->control_shifts.data()};
    }
  };

  template <class Function> void for_each_system(Function function) {
    parallel_for_each(systems.size(), max_threads_, [&](Index index) { function(systems[index]); });
  }

  // Returns the problem's seeds, followed by one direction for each dimension of the start.
  Seeds append_state_seeds() {
    const Problem& recording = problem_.recording;
    const Index offset_count = problem_.get_offset_count(), tangent_count = offset_count + state_dim_;
    auto pad_seed = [&](Operand seed, Index row_count, std::vector<T>& storage) {
      if (!seed) return seed;
      storage.assign(row_count * tangent_count, 0);
      for (Index row = 0; row < row_count; ++row) {
        std::copy_n(seed.data<T>() + row * offset_count, offset_count, storage.data() + row * tangent_count);
      }
      return Operand{uintptr_t(storage.data()), 0};
    };
    state_seed_.assign(state_dim_ * tangent_count, 0);
    for (Index dim = 0; dim < state_dim_; ++dim)
      state_seed_[dim * tangent_count + offset_count + dim] = problem_.gain[dim];
    return {
        .tangent_count = tangent_count,
        .x = {uintptr_t(state_seed_.data()), 0},
        .controls = pad_seed(problem_.seeds.controls, recording.control_dim, control_seed_),
        .coefficients =
            pad_seed(problem_.seeds.coefficients, recording.coefficient_rows * recording.n_nets, coefficient_seed_),
        .has_controls_per_step = false,
    };
  }

  void find_starts() {
    const Index offset_count = problem_.get_offset_count();
    for (Index index = 0; index < problem_.candidate_count; ++index) {
      const T* candidate = problem_.candidates + index * offset_count;
      for_each_system([&](SystemFit<T>& system) { system.set_origin(Doubles(candidate, candidate + offset_count)); });
      if (problem_.candidate_count == 1) {
        linearize(problem_.start_tableau, problem_.seeds);
        for_each_system([](SystemFit<T>& system) { system.regress_start(); });
      } else {
        linearize(problem_.recording.tableau, NO_SEEDS);
        for_each_system([](SystemFit<T>& system) { system.score_candidate(); });
      }
    }
  }

  void minimise(StoppingRule rule, const Seeds& seeds) {
    auto is_done = [](const SystemFit<T>& system) { return system.is_done; };
    while (!std::all_of(systems.begin(), systems.end(), is_done)) {
      std::vector<SystemFit<T>*> active_systems;
      for (SystemFit<T>& system : systems) {
        if (system.is_done) continue;
        system.move_to_trial();
        active_systems.push_back(&system);
      }
      linearize(problem_.recording.tableau, seeds);
      parallel_for_each(active_systems.size(), max_threads_,
                        [&](Index index) { active_systems[index]->evaluate_trial(rule); });
    }
  }

  // Predicts all windows of the systems that have not converged.
  void linearize(const Tableau& tableau, const Seeds& seeds) {
    std::vector<WindowReference> windows;
    for (SystemFit<T>& system : systems) {
      for (size_t index = 0; index < system.windows.size() && !system.is_done; ++index) {
        windows.push_back({&system, Index(index)});
      }
    }
    const std::vector<T> starts = filter_starts(windows);
    std::vector<Span<T>> spans;
    for (size_t index = 0; index < windows.size(); ++index) {
      const Window& window = windows[index].get_window();
      spans.push_back(windows[index].make_span(window.first_row, window.last_row, starts.data() + index * state_dim_));
    }
    integrator_.integrate_spans(spans, tableau, seeds, [&](Index span, Index row, const T* state, const T* tangents) {
      windows[span].system->store_prediction(windows[span].index, row, state, tangents, seeds.tangent_count);
    });
  }

  // Returns each window's first state, [window][state_dim]. With measurement noise, a Kalman filter for each dimension
  // estimates it from the preceding rows.
  std::vector<T> filter_starts(const std::vector<WindowReference>& windows) {
    std::vector<T> states(windows.size() * state_dim_);
    Doubles variances(states.size());
    std::vector<Index> step_counts(windows.size());
    for (size_t index = 0; index < windows.size(); ++index) {
      const Window& window = windows[index].get_window();
      const Noise& noise = windows[index].system->noise;
      if (noise.has_measurement_noise()) {
        step_counts[index] = std::min(window.first_row - window.segment_start, settings_.filter_steps);
        std::copy_n(noise.measurement.data(), state_dim_, variances.data() + index * state_dim_);
      }
      const T* state = problem_.get_state(window.first_row - step_counts[index]);
      std::copy_n(state, state_dim_, states.data() + index * state_dim_);
    }

    for (Index remaining_steps = settings_.filter_steps; remaining_steps > 0; --remaining_steps) {
      std::vector<Span<T>> spans;
      std::vector<Index> window_indices;
      for (size_t index = 0; index < windows.size(); ++index) {
        if (step_counts[index] < remaining_steps) continue;
        const Index row = windows[index].get_window().first_row - remaining_steps;
        spans.push_back(windows[index].make_span(row, row + 1, states.data() + index * state_dim_));
        window_indices.push_back(index);
      }
      auto update_filter = [&](Index span, Index row, const T* prediction, const T* /*tangents*/) {
        const Noise& noise = windows[window_indices[span]].system->noise;
        for (Index dim = 0, index = window_indices[span] * state_dim_; dim < state_dim_; ++dim, ++index) {
          const double predicted_variance = variances[index] + noise.process[dim] * problem_.get_dt()[row - 1];
          const double kept_fraction =
              noise.measurement[dim] / (predicted_variance + noise.measurement[dim] + settings_.min_variance);
          const T error = problem_.subtract_state(prediction, row, dim);
          states[index] = problem_.get_state(row)[dim] + (std::isfinite(error) ? T(kept_fraction * error) : 0);
          variances[index] = kept_fraction * predicted_variance;
        }
      };
      integrator_.integrate_spans(spans, problem_.recording.tableau, NO_SEEDS, update_filter);
    }
    return states;
  }

  const EstimationProblem<T>& problem_;
  const EstimationSettings& settings_;
  Index state_dim_, max_threads_;
  SpanIntegrator<T> integrator_;
  std::vector<T> state_seed_, control_seed_, coefficient_seed_;  // the storage of append_state_seeds
};

// The results, each with one row for each system.
struct Estimates {
  double *offsets, *precision_roots, *relative_errors;
};

template <class T> void estimate_coefficients(const EstimationProblem<T>& problem,
                                              const std::vector<Index>& system_sizes, Estimates estimates,
                                              Index max_threads) {
  const Index system_count = system_sizes.size(), offset_count = problem.get_offset_count();
  const Index row_count = problem.recording.batch_size;
  const Index group_rows = ceil_div(row_count, ceil_div(row_count, GROUP_ROWS_PER_THREAD * max_threads));
  GroupEstimator<T> group(problem, max_threads);
  for (Index begin = 0, end = 0, row = 0; begin < system_count; begin = end) {
    group.systems.clear();
    for (const Index end_row = row + group_rows; end < system_count && row < end_row; row += system_sizes[end++]) {
      group.systems.emplace_back(problem, Range{row, row + system_sizes[end]});
    }
    group.fit_systems();
    parallel_for_each(end - begin, max_threads, [&](Index index) {
      const Index system = begin + index;
      group.systems[index].write_estimate(estimates.offsets + system * offset_count,
                                          estimates.precision_roots + system * offset_count * offset_count,
                                          estimates.relative_errors + system);
    });
  }
}

template <class Value> void read_setting(const nb::dict& values, const char* name, Value& target) {
  target = nb::cast<Value>(values[name]);
}

void read_setting(const nb::dict& values, const char* name, WindowSize& size) {
  std::tie(size.duration, size.overlap, size.min_steps) = nb::cast<std::tuple<double, Index, Index>>(values[name]);
}

void read_setting(const nb::dict& values, const char* name, StoppingRule& rule) {
  std::tie(rule.tolerance, rule.curvature) = nb::cast<std::pair<double, double>>(values[name]);
}

EstimationSettings read_settings(const nb::dict& values) {
  EstimationSettings settings;
  read_setting(values, "short_windows", settings.short_windows);
  read_setting(values, "long_windows", settings.long_windows);
  read_setting(values, "short_rule", settings.short_rule);
  read_setting(values, "long_rule", settings.long_rule);
  read_setting(values, "noisy_overlap_factor", settings.noisy_overlap_factor);
  read_setting(values, "points_per_window", settings.points_per_window);
  read_setting(values, "max_iterations", settings.max_iterations);
  read_setting(values, "max_reweightings", settings.max_reweightings);
  read_setting(values, "variance_iterations", settings.variance_iterations);
  read_setting(values, "filter_steps", settings.filter_steps);
  read_setting(values, "boundary_tolerance", settings.boundary_tolerance);
  read_setting(values, "step_tolerance", settings.step_tolerance);
  read_setting(values, "max_step", settings.max_step);
  read_setting(values, "damping", settings.damping);
  read_setting(values, "outlier_threshold", settings.outlier_threshold);
  read_setting(values, "max_error", settings.max_error);
  read_setting(values, "min_variance", settings.min_variance);
  read_setting(values, "min_noise_ratio", settings.min_noise_ratio);
  read_setting(values, "min_decay", settings.min_decay);
  read_setting(values, "max_decay", settings.max_decay);
  read_setting(values, "angles", settings.angles);
  read_setting(values, "is_precise", settings.is_precise);
  return settings;
}

void run_estimation(const Problem& recording, Index max_threads, const Tableau& start_tableau, const nb::dict& values,
                    const std::vector<Index>& system_sizes, Index offset_count, Index candidate_count,
                    uintptr_t control_seed, uintptr_t coefficient_seed, uintptr_t gain, uintptr_t process_variance,
                    uintptr_t measurement_variance, uintptr_t directions, uintptr_t candidates, uintptr_t offsets,
                    uintptr_t precision_roots, uintptr_t relative_errors) {
  const EstimationSettings settings = read_settings(values);
  const Estimates estimates{to_pointer<double>(offsets), to_pointer<double>(precision_roots),
                            to_pointer<double>(relative_errors)};
  dispatch_scalar_type(recording.is_double, [&](auto scalar_tag) {
    using T = typename decltype(scalar_tag)::type;
    const EstimationProblem<T> problem{
        .recording = recording,
        .start_tableau = start_tableau,
        .settings = settings,
        .seeds = {offset_count, {}, {control_seed, 0}, {coefficient_seed, 0}, /*has_controls_per_step=*/false},
        .gain = to_pointer<T>(gain),
        .process_variance = to_pointer<T>(process_variance),
        .measurement_variance = to_pointer<T>(measurement_variance),
        .directions = to_pointer<T>(directions),
        .candidates = to_pointer<T>(candidates),
        .candidate_count = candidate_count,
    };
    estimate_coefficients(problem, system_sizes, estimates, max_threads);
  });
}

void define_bindings(nb::module_&, nb::class_<Problem>& problem_class) {
  problem_class.def("estimate_coefficients", run_estimation, "threads"_a, "start_tableau"_a, "settings"_a,
                    "system_sizes"_a, nb::kw_only(), "offset_count"_a, "candidate_count"_a, "control_seed"_a,
                    "coefficient_seed"_a, "gain"_a, "process_variance"_a, "measurement_variance"_a, "directions"_a,
                    "candidates"_a, "offsets"_a, "precision_roots"_a, "relative_errors"_a);
}

const BindingRegistration registration(define_bindings);

}  // namespace
}  // namespace fe
