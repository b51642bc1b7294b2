// The integration kernels that other translation units call. They need the GIL, and release it while they run.
#pragma once

#include "bindings.h"

namespace fe {

// Defined in integrate.cpp. `tape_size` is in bytes, from get_tape_size. If it is 0, no tape is written.
void run_forward(const Problem& problem, Index max_threads, OperandPair output, Index save_every,
                 uintptr_t tape_address, NeedsInputGrad needs_input_grad, Index tape_size = 0);

// Defined in integrate.cpp. A gradient that is not needed has the address 0.
void run_backward(const Problem& problem, Index max_threads, OperandPair states, OperandPair grad_output,
                  uintptr_t tape_address, OperandPair grad_weight, OperandPair grad_x, OperandPair grad_controls,
                  OperandPair grad_coefficients);

// Defined in tangents.cpp. `x`, `controls` and `coefficients` are the seeds.
void run_tangents(const Problem& problem, Index max_threads, OperandPair output, OperandPair output_tangents,
                  Index save_every, Index tangent_count, OperandPair x, OperandPair controls, OperandPair coefficients,
                  bool has_controls_per_step);

}  // namespace fe
