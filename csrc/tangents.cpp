// The binding of the kernel with forward tangents.
#include "tangents.h"

#include "kernels.h"
#include "launch.h"

namespace fe {

void run_tangents(const Problem& problem, Index max_threads, OperandPair output, OperandPair output_tangents,
                  Index save_every, Index tangent_count, OperandPair x, OperandPair controls, OperandPair coefficients,
                  bool has_controls_per_step) {
  const Seeds seeds{tangent_count, to_operand(x), to_operand(controls), to_operand(coefficients),
                    has_controls_per_step};
  const TangentPlan plan(problem, seeds);
  const Schedule schedule = make_schedule(problem, max_threads, plan.direction_count);
  launch_kernel(problem, schedule, [&](auto layout_tag, InterruptPoller& interrupt) {
    using Layout = typename decltype(layout_tag)::type;
    integrate_tangents<Layout>(problem, schedule, seeds, plan, to_operand(output), to_operand(output_tangents),
                               save_every, interrupt);
  });
}

namespace {

void define_bindings(nb::module_&, nb::class_<Problem>& problem_class) {
  problem_class.def("forward_with_tangents", run_tangents, "threads"_a, "output"_a, "output_tangents"_a, "save_every"_a,
                    nb::kw_only(), "tangent_count"_a, "x"_a, "controls"_a, "coefficients"_a, "has_controls_per_step"_a);
}

const BindingRegistration registration(define_bindings);

}  // namespace
}  // namespace fe
