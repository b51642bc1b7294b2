"""One Runge-Kutta step of a tile, forward and backward.

    input_s = base + dt sum_j a_sj k_j,    k_s = f(input_s),    increment = dt sum_s b_s k_s

A step is linear in `base` and the k_s, so a tangent takes the same step as its value.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .blocks import get_columns, select_constant
from .field import Field, evaluate_field
from .input_map import backpropagate_input_map, map_inputs
from .physics import VJP, evaluate_physics


class StageTape(NamedTuple):
    """Where the inputs of one step's stages are stored."""

    pointer: tl.tensor
    offsets: tl.tensor  # of the first stage
    stride: tl.tensor  # between stages
    row_mask: tl.tensor


class StepError(NamedTuple):
    """`last` stands for the last part of the dual."""

    estimate: tl.tensor  # of the value's error
    last_estimate: tl.tensor
    max_last_square: tl.tensor  # [block_m, 1]: the largest sum of squares of a k_s


@triton.jit
def _init_pending(like: tl.tensor, DIAGONALS: tl.constexpr) -> tl.tuple:
    """Partial sums over j of a_sj k_j, for the stages s that come next."""
    pending = ()
    for _ in tl.static_range(len(DIAGONALS)):
        pending = pending + (tl.zeros_like(like),)
    return pending


@triton.jit
def _advance_pending(pending: tl.tuple, block: tl.tensor, stage: tl.tensor, DIAGONALS: tl.constexpr) -> tl.tuple:
    """Drops the sum that `stage` has used, and adds its `block` to the others."""
    result = ()
    for index in tl.static_range(len(DIAGONALS)):
        total = select_constant(DIAGONALS[index], stage) * block
        if index + 1 < len(DIAGONALS):
            total += pending[index + 1]
        result = result + (total,)
    return result


@triton.jit
def take_step(
    field: Field, base: tl.tuple, dt: tl.tensor, tape: StageTape, round_index: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """From the dual `base`: the dual increment, a `StepError` for an adaptive method, and the next round index."""
    is_time = get_columns(0, C.time_dim, C)[1]
    is_output = get_columns(C.time_dim, C.n_outputs, C)[1]
    LAST: tl.constexpr = len(base) - 1
    error, last_error, max_last_square = tl.zeros_like(base[0]), tl.zeros_like(base[0]), tl.zeros_like(dt)
    sums = ()  # for each part of the dual: the sum of b_s k_s, and the pending sums
    for part in tl.static_range(len(base)):
        sums = sums + ((tl.zeros_like(base[part]), _init_pending(base[part], C.forward_diagonals)),)
    for stage in range(C.forward_stages):
        inputs = ()
        for part in tl.static_range(len(base)):
            block = base[part]
            if C.forward_stages > 1:
                block = tl.where(is_output, block + dt * sums[part][1][0], block)
            if part == 0 and C.time_dim > 0:
                block = tl.where(is_time, block + dt * select_constant(C.c, stage), block)
            inputs = inputs + (block,)
        if tape.pointer is not None:
            tape_mask = tape.row_mask & get_columns(0, C.n_inputs, C)[1]
            tl.store(tape.pointer + stage * tape.stride + tape.offsets, inputs[0], tape_mask)  # type: ignore[misc]
        derivative, round_index = evaluate_field(field, inputs, round_index, C)
        new_sums = ()
        for part in tl.static_range(len(base)):
            total = sums[part][0] + select_constant(C.b, stage) * derivative[part]
            pending = _advance_pending(sums[part][1], derivative[part], stage, C.forward_diagonals)
            new_sums = new_sums + ((total, pending),)
        sums = new_sums
        if C.is_adaptive:
            error += select_constant(C.error, stage) * derivative[0]
        if C.is_adaptive and LAST > 0:
            last_error += select_constant(C.error, stage) * derivative[LAST]
            max_last_square = tl.maximum(max_last_square, tl.sum(derivative[LAST] * derivative[LAST], 1)[:, None])
    increment = ()
    for part in tl.static_range(len(base)):
        increment = increment + (tl.where(is_output, dt * sums[part][0], 0.0),)
    return increment, StepError(tl.where(is_output, dt * error, 0.0), dt * last_error, max_last_square), round_index


# With v the gradient of the increment:  grad(k_s) = dt (b_s v + sum_j a_js grad(input_j)).
# grad(input_s) follows through the net, which is evaluated again at the tape's input.
@triton.jit
def backpropagate_step(
    field: Field,
    grad_state: tl.tensor,
    dt: tl.tensor,
    tape: StageTape,
    sums: tl.tuple,
    round_index: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Returns the gradient of the state before the step, this net's share of the gradient of `base`, the updated
    `sums` (of the gradients of the weights and of the coefficients), and the next round index."""
    weight_sums, grad_coefficients = sums
    is_output = get_columns(C.time_dim, C.n_outputs, C)[1]
    tape_mask = tape.row_mask & get_columns(0, C.n_inputs, C)[1]
    grad_increment = grad_state
    if C.mix == "step":
        grad_increment *= field.coefficients[0]
    pending = _init_pending(grad_state, C.backward_diagonals)
    grad_base, grad_previous = tl.zeros_like(grad_state), grad_state
    for stages_done in range(C.backward_stages):
        stage = C.backward_stages - 1 - stages_done
        inputs = tl.load(tape.pointer + stage * tape.stride + tape.offsets, tape_mask, 0.0)
        features, feature_derivatives = map_inputs(inputs, C)
        output, saved = C.layout.run_forward(features, field.weights, C, True)

        b = select_constant(C.b, stage)
        grad_derivative = dt * (b * grad_increment + pending[0])
        if C.needs_grad_coefficients:
            if C.mix == "field":
                grad_coefficients += grad_derivative * output
            else:
                grad_coefficients += dt * b * grad_state * output
        grad_output = grad_derivative
        if C.mix == "field":
            grad_output *= field.coefficients[0]
        grad_output = tl.where(is_output, grad_output, 0.0)
        grad_features, weight_sums = C.layout.run_backward(grad_output, saved, field.weights, weight_sums, C)
        grad_inputs = backpropagate_input_map(grad_features, feature_derivatives, C)
        if C.has_physics:
            row_mask = field.tile.leader_mask & tape.row_mask
            grad_inputs += evaluate_physics(inputs, grad_derivative, field.physics_parameters, row_mask, VJP, C)

        grad_base += grad_inputs
        if C.mix == "field":
            grad_inputs, round_index = C.layout.sum_over_nets(grad_inputs, field.exchange, round_index, field.tile, C)
            grad_previous += grad_inputs
        if C.backward_stages > 1:
            pending = _advance_pending(pending, grad_inputs, stage, C.backward_diagonals)
    if C.mix == "step":
        total, round_index = C.layout.sum_over_nets(grad_base, field.exchange, round_index, field.tile, C)
        grad_previous += total
    return grad_previous, grad_base, (weight_sums, grad_coefficients), round_index
