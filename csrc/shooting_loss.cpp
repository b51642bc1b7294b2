// The binding of the multiple-shooting loss.
#include "shooting_loss.h"

#include "bindings.h"

namespace fe {
namespace {

void compute_loss(bool is_double, Index row_count, Index state_dim, double gap_scale,
                  std::array<uintptr_t, 6> addresses) {
  nb::gil_scoped_release release_gil;
  dispatch_scalar_type(is_double, [&](auto scalar_tag) {
    using T = typename decltype(scalar_tag)::type;
    const auto [predictions, targets, fit_weights, gap_weights, loss, grad_predictions] = addresses;
    *to_pointer<T>(loss) = compute_shooting_loss(
        row_count, state_dim, to_pointer<T>(predictions), to_pointer<T>(targets), to_pointer<T>(fit_weights),
        to_pointer<T>(gap_weights), T(gap_scale), to_pointer<T>(grad_predictions));
  });
}

void define_bindings(nb::module_& module, nb::class_<Problem>&) { module.def("compute_loss", compute_loss); }

const BindingRegistration registration(define_bindings);

}  // namespace
}  // namespace fe
