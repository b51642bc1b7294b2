// Fits coefficients to the transitions of trajectories in one call: the nets' increments, then least squares.
#include "kernels.h"
#include "least_squares.h"

namespace fe {
namespace {

// `states` is [trajectory_count][transition_count + 1][state_dim], and `coefficients` is [trajectory_count][state_dim]
// [n_nets]. `problem` has Mix::none and one sample for each transition. Its `x` is ignored.
template <class T> void fit_trajectories(Problem problem, Index max_threads, const T* states, Index transition_count,
                                         RidgePolicy policy, T* coefficients) {
  const Index d = problem.state_dim;
  const Index trajectory_count = problem.batch_size / transition_count;
  const Index trajectory_size = transition_count * d;
  Buffer<T> starts(problem.batch_size * d);
  Buffer<T> targets(problem.batch_size * d);
  Buffer<T> features(problem.batch_size * d * problem.n_nets);
  for (Index trajectory = 0; trajectory < trajectory_count; ++trajectory, states += trajectory_size + d) {
    for (Index i = 0; i < trajectory_size; ++i) {
      starts[trajectory * trajectory_size + i] = states[i];
      targets[trajectory * trajectory_size + i] = states[i + d] - states[i];
    }
  }
  problem.x = {uintptr_t(starts.get()), d};
  run_forward(problem, max_threads, {uintptr_t(features.get()), d * problem.n_nets}, /*save_every=*/1,
              /*tape_address=*/0, {});
  nb::gil_scoped_release release_gil;
  const Regression<T> regression{
      .batch_size = trajectory_count,
      .n_points = transition_count,
      .n_dims = d,
      .k = problem.n_nets,
      .per_dim = true,
      .features = features,
      .targets = targets,
      .weights = nullptr,
  };
  solve_least_squares<T>(regression, policy, max_threads, coefficients, /*factors=*/nullptr, /*grams=*/nullptr);
}

void run_trajectory_fit(const Problem& problem, Index max_threads, uintptr_t states, Index transition_count,
                        double ridge, double growth_factor, Index max_retries, double singular_tolerance,
                        uintptr_t coefficients) {
  dispatch_scalar_type(problem.is_double, [&](auto scalar_tag) {
    using T = typename decltype(scalar_tag)::type;
    fit_trajectories(problem, max_threads, to_pointer<T>(states), transition_count,
                     {ridge, growth_factor, max_retries, singular_tolerance}, to_pointer<T>(coefficients));
  });
}

void define_bindings(nb::module_&, nb::class_<Problem>& problem_class) {
  problem_class.def("fit_trajectories", run_trajectory_fit);
}

const BindingRegistration registration(define_bindings);

}  // namespace
}  // namespace fe
