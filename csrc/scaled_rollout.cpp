// The bindings of a model's rollout, linearize and predict, which take and return the data's units.
#include <numeric>

#include "scaled_prediction.h"

namespace fe {
namespace {

void init_model(ScaledModel* self, const Architecture& architecture, const Tableau& tableau,
                const StepControl& step_control, const Physics* physics, int mix, bool is_double, Index n_nets,
                Index state_dim, Index control_dim, Index control_history, Index context_dim, Index coefficient_rows,
                std::vector<Index> angles, std::vector<Index> free_dims, std::vector<Index> learned,
                std::vector<Index> ignored, uintptr_t weight, uintptr_t gain, uintptr_t process_variance,
                uintptr_t measurement_variance, uintptr_t prior_root, uintptr_t center, uintptr_t scale,
                uintptr_t time_unit, uintptr_t is_fitted, double max_step, double sample_interval,
                double step_tolerance) {
  for (const std::vector<Index>* dims : {&angles, &free_dims, &learned}) {
    for (const Index dim : *dims) {
      if (dim < 0 || dim >= state_dim) throw nb::index_error("angles, free_dims and learned must index the state");
    }
  }
  new (self) ScaledModel{
      .architecture = architecture,
      .tableau = tableau,
      .step_control = step_control,
      .physics = physics,
      .mix = Mix(mix),
      .is_double = is_double,
      .n_nets = n_nets,
      .state_dim = state_dim,
      .control_dim = control_dim,
      .control_history = control_history,
      .context_dim = context_dim,
      .coefficient_rows = coefficient_rows,
      .angles = std::move(angles),
      .free_dims = std::move(free_dims),
      .learned = std::move(learned),
      .ignored = std::move(ignored),
      .weight = weight,
      .gain = gain,
      .process_variance = process_variance,
      .measurement_variance = measurement_variance,
      .prior_root = prior_root,
      .center = to_pointer<double>(center),
      .scale = to_pointer<double>(scale),
      .time_unit = to_pointer<double>(time_unit),
      .is_fitted = to_pointer<bool>(is_fitted),
      .max_step = max_step,
      .sample_interval = sample_interval,
      .step_tolerance = step_tolerance,
  };
}

// Returns function(call, grid, result_tag), or false if StepGrid::build declines.
template <class Function>
bool dispatch_call(const ScaledModel& model, const RolloutArguments& arguments, Function function) {
  return dispatch_scalar_type(model.is_double, [&](auto scalar_tag) {
    using T = typename decltype(scalar_tag)::type;
    const std::optional<StepGrid> grid = StepGrid::build<T>(model, arguments);
    if (!grid) return false;
    ScaledCall<T> call(model, arguments, *grid);
    const bool has_double_result = model.is_double || arguments.x0.is_double;
    return dispatch_scalar_type(has_double_result, [&](auto result_tag) { return function(call, *grid, result_tag); });
  });
}

template <class T, class Result> void compute_states(const ScaledModel& model, const ScaledCall<T>& call,
                                                     const StepGrid& grid, Index max_threads, bool final_only,
                                                     Result* states) {
  const Problem problem = call.make_problem();
  const Index d = model.state_dim;
  const Index first_point = final_only ? grid.intervals.size() : 0;
  Index save_every = 0;
  for (size_t point = first_point; point < grid.step_ends.size(); ++point) {
    save_every = std::gcd(save_every, grid.step_ends[point]);
  }
  const Index sample_size = (problem.n_steps / save_every + 1) * d;
  std::vector<T> scaled(problem.batch_size * sample_size);
  run_forward(problem, max_threads, {to_address(scaled), sample_size}, save_every, /*tape_address=*/0, {});
  for (size_t point = first_point; point < grid.step_ends.size(); ++point, states += d) {
    const T* point_states = scaled.data() + grid.step_ends[point] / save_every * d;
    const Index result_stride = (grid.step_ends.size() - first_point) * d;
    for (Index sample = 0; sample < problem.batch_size; ++sample) {
      call.unscale_state(sample, point_states + sample * sample_size, states + sample * result_stride);
    }
  }
}

// Returns the seeds [time row][step][control operand][state_dim + control_dim] of the step's own control.
template <class T> std::vector<T> make_control_seeds(const ScaledModel& model, ScaledCall<T>& call,
                                                     const StepGrid& grid, bool has_past_controls) {
  const Index m = model.control_dim, copy_count = model.control_history + 1, step_count = grid.get_step_count();
  const Index tangent_count = model.state_dim + m;
  const Index row_count = model.control_history ? grid.row_count : 1;
  std::vector<T> seeds(m ? row_count * step_count * model.get_control_operand_size() * tangent_count : 0);
  // The history is linear in the controls, so that of this indicator is its derivative.
  std::vector<T> is_current(model.control_history, !has_past_controls);
  is_current.push_back(1);
  std::vector<T> weights(step_count * copy_count);
  for (Index row = 0; m && row < row_count; ++row) {
    call.expand_controls(row, is_current.data(), /*control_dim=*/1, copy_count, weights.data());
    for (Index step = 0; step < step_count; ++step) {
      T* step_seeds = seeds.data() + (row * step_count + step) * model.get_control_operand_size() * tangent_count;
      for (Index input = 0; input < copy_count * m; ++input) {
        step_seeds[input * tangent_count + model.state_dim + input % m] = weights[step * copy_count + input / m];
      }
    }
  }
  return seeds;
}

template <class T, class Result> void compute_jacobians(const ScaledModel& model, ScaledCall<T>& call,
                                                        const StepGrid& grid, Index max_threads, bool has_past_controls,
                                                        Result* x_next, Result* a, Result* b) {
  const Problem problem = call.make_problem();
  const Index d = model.state_dim, tangent_count = d + model.control_dim;
  std::vector<T> x_seeds(d * tangent_count);
  std::vector<Result> unit_ratios(d * tangent_count);
  for (Index row = 0; row < d; ++row) {
    x_seeds[row * tangent_count + row] = 1;
    for (Index column = 0; column < tangent_count; ++column) {
      unit_ratios[row * tangent_count + column] = Result(model.scale[row] / model.scale[column]);
    }
  }
  const std::vector<T> control_seeds = make_control_seeds(model, call, grid, has_past_controls);
  const Index seed_size = problem.n_steps * problem.control_dim * tangent_count;
  const Index seed_stride = Index(control_seeds.size()) > seed_size ? seed_size : 0;

  // Both hold the start of the interval, and then its end.
  std::vector<T> states(problem.batch_size * 2 * d), tangents(states.size() * tangent_count);
  run_tangents(problem, max_threads, {to_address(states), 2 * d}, {to_address(tangents), 2 * d * tangent_count},
               /*save_every=*/problem.n_steps, tangent_count, {to_address(x_seeds), 0},
               {to_address(control_seeds), seed_stride}, /*coefficients=*/{0, 0}, /*has_controls_per_step=*/true);
  for (Index sample = 0; sample < problem.batch_size; ++sample) {
    const Index end_offset = (2 * sample + 1) * d;
    const T* state = states.data() + end_offset;
    call.unscale_state(sample, state, x_next + sample * d);
    T* tangent = tangents.data() + end_offset * tangent_count;
    const bool is_finite = std::all_of(state, state + d, [](T value) { return std::isfinite(value); });
    if (!is_finite) std::fill_n(tangent, d * tangent_count, NAN);
    const Result* unit_ratio = unit_ratios.data();
    for (Index row = 0; row < d; ++row) {
      for (Index column = 0; column < d; ++column) *a++ = Result(*tangent++) * *unit_ratio++;
      for (Index column = d; column < tangent_count; ++column) *b++ = Result(*tangent++) * *unit_ratio++;
    }
  }
}

// The results are float64 if the model or x0 is. These functions return false if they leave the call to Python.
bool run_rollout(const ScaledModel& model, const RolloutArguments::Inputs& inputs, Index batch_size,
                 Index interval_count, Index max_threads, bool final_only, uintptr_t states) {
  const RolloutArguments arguments(inputs, batch_size, interval_count, /*has_duration=*/false);
  return dispatch_call(model, arguments, [&](auto& call, const StepGrid& grid, auto result_tag) {
    using Result = typename decltype(result_tag)::type;
    compute_states(model, call, grid, max_threads, final_only, to_pointer<Result>(states));
    return true;
  });
}

bool run_linearize(const ScaledModel& model, const RolloutArguments::Inputs& inputs, Index batch_size,
                   Index interval_count, Index max_threads, uintptr_t x_next, uintptr_t a, uintptr_t b) {
  const RolloutArguments arguments(inputs, batch_size, interval_count, /*has_duration=*/true);
  return dispatch_call(model, arguments, [&](auto& call, const StepGrid& grid, auto result_tag) {
    using Result = typename decltype(result_tag)::type;
    compute_jacobians(model, call, grid, max_threads, bool(arguments.past_controls), to_pointer<Result>(x_next),
                      to_pointer<Result>(a), to_pointer<Result>(b));
    return true;
  });
}

bool run_predict(const ScaledModel& model, const RolloutArguments::Inputs& inputs, Index batch_size,
                 Index interval_count, Index max_threads, const ErrorModel& error_model, uintptr_t mean,
                 uintptr_t deviations) {
  const RolloutArguments arguments(inputs, batch_size, interval_count, /*has_duration=*/false);
  return dispatch_call(model, arguments, [&](auto& call, const StepGrid& grid, auto result_tag) {
    using Result = typename decltype(result_tag)::type;
    ScaledPrediction prediction(model, error_model, arguments, grid, call, max_threads);
    return prediction.run(to_pointer<Result>(mean), to_pointer<Result>(deviations));
  });
}

void define_bindings(nb::module_& module, nb::class_<Problem>&) {
  using Matrix = std::vector<std::vector<double>>;
  nb::class_<ErrorModel>(module, "ErrorModel")
      .def(nb::init<std::array<double, 4>, Matrix, Matrix, double, double, double>(), "source_weights"_a, "factors"_a,
           "system_terms"_a, "first_horizon"_a, "min_process_fraction"_a, "covariance_tolerance"_a);
  nb::class_<ScaledModel>(module, "ScaledModel")
      .def("__init__", init_model, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 5>(),
           "architecture"_a, "tableau"_a, "control"_a, "physics"_a.none(), nb::kw_only(), "mix"_a, "is_double"_a,
           "n_nets"_a, "state_dim"_a, "control_dim"_a, "control_history"_a, "context_dim"_a, "coefficient_rows"_a,
           "angles"_a, "free_dims"_a, "learned"_a, "ignored"_a, "weight"_a, "gain"_a, "process_variance"_a,
           "measurement_variance"_a, "prior_root"_a, "center"_a, "scale"_a, "time_unit"_a, "is_fitted"_a, "max_step"_a,
           "sample_interval"_a, "step_tolerance"_a)
      .def("roll_out", run_rollout)
      .def("linearize", run_linearize)
      .def("predict", run_predict);
}

const BindingRegistration registration(define_bindings);

}  // namespace
}  // namespace fe
