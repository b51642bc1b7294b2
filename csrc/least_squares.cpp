// The bindings of the least-squares kernels.
#include "least_squares.h"

#include "bindings.h"

namespace fe {
namespace {

// is_double, followed by the fields of Regression.
using RegressionArguments = std::tuple<bool, Index, Index, Index, Index, bool, uintptr_t, uintptr_t, uintptr_t>;

template <class T> Regression<T> make_regression(const RegressionArguments& arguments) {
  const auto [is_double, batch_size, n_points, n_dims, k, per_dim, features, targets, weights] = arguments;
  return {batch_size,
          n_points,
          n_dims,
          k,
          per_dim,
          to_pointer<T>(features),
          to_pointer<T>(targets),
          to_pointer<T>(weights)};
}

void run_least_squares(RegressionArguments arguments, Index max_threads, double ridge, double growth_factor,
                       Index max_retries, double singular_tolerance, uintptr_t coefficients, uintptr_t factors,
                       uintptr_t grams) {
  nb::gil_scoped_release release_gil;
  const bool is_double = std::get<0>(arguments);
  dispatch_scalar_type(is_double, [&](auto scalar_tag) {
    using T = typename decltype(scalar_tag)::type;
    solve_least_squares(make_regression<T>(arguments), {ridge, growth_factor, max_retries, singular_tolerance},
                        max_threads, to_pointer<T>(coefficients), to_pointer<double>(factors), to_pointer<T>(grams));
  });
}

void run_least_squares_backward(RegressionArguments arguments, Index max_threads, uintptr_t factors,
                                uintptr_t grad_output, uintptr_t grad_features, uintptr_t grad_targets) {
  nb::gil_scoped_release release_gil;
  const bool is_double = std::get<0>(arguments);
  dispatch_scalar_type(is_double, [&](auto scalar_tag) {
    using T = typename decltype(scalar_tag)::type;
    solve_least_squares_backward(make_regression<T>(arguments), to_pointer<double>(factors), to_pointer<T>(grad_output),
                                 max_threads, to_pointer<T>(grad_features), to_pointer<T>(grad_targets));
  });
}

void define_bindings(nb::module_& module, nb::class_<Problem>&) {
  module.def("least_squares", run_least_squares);
  module.def("least_squares_backward", run_least_squares_backward);
}

const BindingRegistration registration(define_bindings);

}  // namespace
}  // namespace fe
