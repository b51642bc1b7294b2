// Multiple shooting on one run with the default loss: one call forward and one call backward.
#include "buffer.h"
#include "kernels.h"
#include "shooting_loss.h"

namespace fe {
namespace {

// The groups of a run. `problem` has one sample for each group, and its `weight`, `x` and `dt` are ignored.
struct ShootingRun {
  Problem problem;
  uintptr_t points;                    // int64 [group][point]: indices into the run
  uintptr_t fit_weights, gap_weights;  // [group][point]

  Index get_point_count() const { return problem.batch_size * (problem.n_steps + 1); }
  Index get_group_stride() const { return (problem.n_steps + 1) * problem.state_dim; }

  // `groups` holds the data [group][point][state_dim], followed by dt [group][step].
  template <class T> T* get_dt(uintptr_t groups) const {
    return to_pointer<T>(groups) + problem.batch_size * get_group_stride();
  }

  template <class T> Problem bind_operands(uintptr_t weight, uintptr_t groups) const {
    Problem bound = problem;
    bound.weight = weight;
    bound.x = {groups, get_group_stride()};
    bound.dt = {uintptr_t(get_dt<T>(groups)), problem.n_steps};
    return bound;
  }

  template <class T> void gather_groups(const T* states, const T* times, uintptr_t groups) const {
    const int64_t* indices = to_pointer<int64_t>(points);
    T* dt = get_dt<T>(groups);
    for (Index i = 0; i < get_point_count(); ++i) {
      std::copy_n(states + indices[i] * problem.state_dim, problem.state_dim,
                  to_pointer<T>(groups) + i * problem.state_dim);
      const bool starts_group = i % (problem.n_steps + 1) == 0;
      if (!starts_group) *dt++ = times[indices[i]] - times[indices[i - 1]];
    }
  }

  template <class T> T compute_loss(uintptr_t predictions, uintptr_t groups, double gap_scale, T* gradient) const {
    return compute_shooting_loss(get_point_count(), problem.state_dim, to_pointer<T>(predictions),
                                 to_pointer<T>(groups), to_pointer<T>(fit_weights), to_pointer<T>(gap_weights),
                                 T(gap_scale), gradient);
  }
};

// Writes `groups`, `predictions` and `loss`.
void compute_forward(const ShootingRun& run, Index max_threads, double gap_scale, uintptr_t weight, uintptr_t states,
                     uintptr_t times, uintptr_t groups, uintptr_t predictions, uintptr_t loss) {
  dispatch_scalar_type(run.problem.is_double, [&](auto scalar_tag) {
    using T = typename decltype(scalar_tag)::type;
    run.gather_groups(to_pointer<T>(states), to_pointer<T>(times), groups);
    run_forward(run.bind_operands<T>(weight, groups), max_threads, {predictions, run.get_group_stride()},
                /*save_every=*/1, /*tape_address=*/0, {});
    const Buffer<T> unused_gradient(run.get_point_count() * run.problem.state_dim);
    *to_pointer<T>(loss) = run.compute_loss<T>(predictions, groups, gap_scale, unused_gradient);
  });
}

// Writes `grad_weight`. `grad_predictions` may be 0.
void compute_backward(const ShootingRun& run, Index max_threads, double gap_scale, uintptr_t weight, uintptr_t groups,
                      uintptr_t predictions, uintptr_t grad_loss, uintptr_t grad_predictions, uintptr_t grad_weight) {
  dispatch_scalar_type(run.problem.is_double, [&](auto scalar_tag) {
    using T = typename decltype(scalar_tag)::type;
    const Index size = run.get_point_count() * run.problem.state_dim;
    const Buffer<T> gradient(size);
    run.compute_loss<T>(predictions, groups, gap_scale, gradient);
    for (Index i = 0; i < size; ++i) {
      gradient[i] *= *to_pointer<T>(grad_loss);
      if (grad_predictions) gradient[i] += to_pointer<T>(grad_predictions)[i];
    }
    const Index stride = run.get_group_stride();
    run_backward(run.bind_operands<T>(weight, groups), max_threads, {predictions, stride},
                 {uintptr_t(gradient.get()), stride}, /*tape_address=*/0, {grad_weight, 0}, /*grad_x=*/{},
                 /*grad_controls=*/{}, /*grad_coefficients=*/{});
  });
}

void define_bindings(nb::module_& module, nb::class_<Problem>&) {
  nb::class_<ShootingRun>(module, "ShootingRun")
      .def(nb::init<const Problem&, uintptr_t, uintptr_t, uintptr_t>(), nb::keep_alive<1, 2>())
      .def("compute_forward", compute_forward)
      .def("compute_backward", compute_backward);
}

const BindingRegistration registration(define_bindings);

}  // namespace
}  // namespace fe
