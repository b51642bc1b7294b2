// The bindings of the forward and backward kernels for increments and rollouts.
#include "integrate.h"

#include "kernels.h"
#include "launch.h"

namespace fe {
namespace {

Tape make_tape_header(const Problem& problem, const Schedule& schedule, NeedsInputGrad needs_input_grad,
                      Index max_bytes) {
  return dispatch_layout(problem, schedule, [&](auto layout_tag) {
    using Layout = typename decltype(layout_tag)::type;
    return plan_tape<Layout>(problem, schedule, needs_input_grad, max_bytes);
  });
}

// Returns the size in bytes, which is at most `max_bytes`, or 0 if the backward pass should recompute everything.
Index get_tape_size(const Problem& problem, Index max_threads, NeedsInputGrad needs_input_grad, Index max_bytes) {
  return make_tape_header(problem, make_schedule(problem, max_threads), needs_input_grad, max_bytes).byte_count;
}

}  // namespace

void run_forward(const Problem& problem, Index max_threads, OperandPair output, Index save_every,
                 uintptr_t tape_address, NeedsInputGrad needs_input_grad, Index tape_size) {
  const Schedule schedule = make_schedule(problem, max_threads);
  Tape* tape = nullptr;
  if (tape_size > 0) {
    tape = new (to_pointer<void>(tape_address)) Tape(make_tape_header(problem, schedule, needs_input_grad, tape_size));
  }
  launch_kernel(problem, schedule, [&](auto layout_tag, InterruptPoller& interrupt) {
    using Layout = typename decltype(layout_tag)::type;
    integrate<Layout>(problem, schedule, to_operand(output), save_every, tape, interrupt);
  });
}

void run_backward(const Problem& problem, Index max_threads, OperandPair states, OperandPair grad_output,
                  uintptr_t tape_address, OperandPair grad_weight, OperandPair grad_x, OperandPair grad_controls,
                  OperandPair grad_coefficients) {
  Tape* tape = to_pointer<Tape>(tape_address);
  if (tape && grad_weight.first && !tape->needs_input_grad.weight) tape = nullptr;  // it may hold only signs
  const Schedule schedule = tape ? tape->schedule : make_schedule(problem, max_threads);
  const Gradients gradients{to_operand(grad_weight), to_operand(grad_x), to_operand(grad_controls),
                            to_operand(grad_coefficients)};
  launch_kernel(problem, schedule, [&](auto layout_tag, InterruptPoller& interrupt) {
    using Layout = typename decltype(layout_tag)::type;
    integrate_backward<Layout>(problem, schedule, to_operand(states), to_operand(grad_output), tape, gradients,
                               interrupt);
  });
}

namespace {

void define_bindings(nb::module_&, nb::class_<Problem>& problem_class) {
  problem_class.def("get_tape_size", get_tape_size);
  problem_class.def("forward", run_forward);
  problem_class.def("backward", run_backward, "threads"_a, "states"_a, "grad_output"_a, "tape"_a, nb::kw_only(),
                    "grad_weight"_a, "grad_x"_a, "grad_controls"_a, "grad_coefficients"_a);
}

const BindingRegistration registration(define_bindings);

}  // namespace
}  // namespace fe
