// The binding of the online estimator's update.
#include "online_update.h"

namespace fe {
namespace {

// `inputs` is x, x_next, dt, control and the current coefficients. `history` is the capacity, and the addresses of the
// past steps and controls. Returns the status, and the systems whose transitions were skipped.
std::pair<int, std::vector<Index>> run_update(const ScaledModel& model, const EstimatorConstants& constants,
                                              const EstimatorArrays::Addresses& addresses,
                                              std::tuple<Index, uintptr_t, uintptr_t> history,
                                              const std::array<InputArray::Tuple, 5>& inputs, Index system_count,
                                              double forgetting, Index max_threads, uintptr_t new_coefficients) {
  const auto arrays = std::apply([](auto... fields) { return EstimatorArrays{fields...}; }, addresses);
  const auto [x, x_next, dt, control, coefficients] = inputs;
  const auto [history_capacity, past_dt, past_controls] = history;
  const UpdateArguments arguments{arrays,
                                  system_count,
                                  forgetting,
                                  InputArray(x),
                                  InputArray(x_next),
                                  InputArray(dt),
                                  InputArray(control),
                                  InputArray(coefficients),
                                  history_capacity,
                                  past_dt,
                                  past_controls,
                                  new_coefficients};
  return dispatch_scalar_type(model.is_double, [&](auto scalar_tag) {
    OnlineUpdate<typename decltype(scalar_tag)::type> update(model, constants, arguments, max_threads);
    const UpdateStatus status = update.run();
    return std::make_pair(int(status), update.list_skipped_systems());
  });
}

void define_bindings(nb::module_& module, nb::class_<Problem>&) {
  nb::class_<EstimatorConstants>(module, "EstimatorConstants")
      .def(nb::init<Index, Index, double, double, double, double, double, double, double, double, double, double>(),
           "window_count"_a, "max_history_steps"_a, "gap_threshold"_a, "max_scaled_input"_a, "window_duration"_a,
           "max_window_fraction"_a, "min_error_duration"_a, "points_per_window"_a, "outlier_threshold"_a,
           "min_noise_ratio"_a, "min_variance"_a, "min_error_variance"_a);
  module.def("update_estimator", run_update);
}

const BindingRegistration registration(define_bindings);

}  // namespace
}  // namespace fe
