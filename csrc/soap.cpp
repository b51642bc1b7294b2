// The binding of the SOAP optimiser's step.
#include "soap.h"

#include "bindings.h"
#include "parallel_for.h"

namespace fe {
namespace {

// The number of multiply-adds that amortises the cost of waking one thread.
constexpr Index MIN_WORK_PER_THREAD = 300'000;

void run_soap_step(const Architecture& architecture, const SoapConstants& constants, bool is_double, Index n_nets,
                   Index max_threads, uintptr_t weight, uintptr_t gradient, uintptr_t bases, uintptr_t averages,
                   uintptr_t updated_weight, uintptr_t updated_averages) {
  nb::gil_scoped_release release_gil;
  // Where each layer's part begins in one net's row. The last entry is the row's size.
  std::vector<Index> basis_offsets{0}, average_offsets{0};
  Index work = 0;
  for (const Layer& layer : architecture.layers) {
    const Index m = layer.n_outputs;
    const Index n = layer.n_inputs + 1;
    basis_offsets.push_back(basis_offsets.back() + m * m + n * n);
    average_offsets.push_back(average_offsets.back() + m * m + n * n + 2 * m * n);
    work += 4 * n_nets * m * n * (m + n);
  }
  const Index layer_count = architecture.layers.size();
  const Index thread_count = std::clamp<Index>(work / MIN_WORK_PER_THREAD, 1, max_threads);
  dispatch_scalar_type(is_double, [&](auto scalar_tag) {
    using T = typename decltype(scalar_tag)::type;
    parallel_for_each(n_nets * layer_count, thread_count, [&](Index task) {
      const Index net = task / layer_count;
      const Index index = task % layer_count;
      const Index parameter_offset = net * architecture.n_parameters;
      const Index average_offset = net * average_offsets.back() + average_offsets[index];
      const SoapArrays<T> arrays{
          .weight = to_pointer<T>(weight) + parameter_offset,
          .gradient = to_pointer<T>(gradient) + parameter_offset,
          .bases = to_pointer<T>(bases) + net * basis_offsets.back() + basis_offsets[index],
          .averages = to_pointer<T>(averages) + average_offset,
          .updated_weight = to_pointer<T>(updated_weight) + parameter_offset,
          .updated_averages = to_pointer<T>(updated_averages) + average_offset,
      };
      take_soap_step(architecture.layers[index], constants, arrays);
    });
  });
}

void define_bindings(nb::module_& module, nb::class_<Problem>&) {
  nb::class_<SoapConstants>(module, "SoapConstants")
      .def(nb::init<double, double, double, double, double, double, double, double>(), "momentum_decay"_a, "decay"_a,
           "noise_floor"_a, "min_denominator"_a, "max_direction"_a, "learning_rate"_a, "weight_factor"_a,
           "bias_correction"_a);
  module.def("take_soap_step", run_soap_step, "architecture"_a, "constants"_a, nb::kw_only(), "is_double"_a, "n_nets"_a,
             "threads"_a, "weight"_a, "gradient"_a, "bases"_a, "averages"_a, "updated_weight"_a, "updated_averages"_a);
}

const BindingRegistration registration(define_bindings);

}  // namespace
}  // namespace fe
