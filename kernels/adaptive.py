"""Adaptive steps for each sample, with the step control inside the kernel.

`proposal` is the length of each sample's next step: infinity at first, and NaN once the sample has failed. The forward
pass keeps it for each interval. From it and the saved state, the backward pass solves the interval again, and records
the latest attempts in a ring buffer. An interval with more attempts than the buffer holds is solved several times.

A solve that is differentiated also controls the error of a probe, a tangent that it appends to the state's dual. The
state's own error is 0 at an equilibrium, where its derivatives still need short steps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .blocks import add_duals, get_columns
from .field import Field
from .runge_kutta import StageTape, StepError, backpropagate_step, take_step

ALL_ATTEMPTS = tl.constexpr(2**31 - 1)
MIN_PROBE_TOLERANCE = tl.constexpr(10 * 2.0**-23)


class Interval(NamedTuple):
    state: tl.tuple  # the dual at its start
    proposal: tl.tensor  # [block_m, 1]
    span: tl.tensor  # [block_m, 1]
    other_inputs: tl.tuple  # the dual of the start time and the controls


@triton.jit
def _locate_attempt(history: tl.tensor, capacity: tl.tensor, attempt: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """In `[programs, capacity, stages + 1, block_m, inputs]`: the address of the stages' inputs, their offsets and
    stride, and the addresses of the step sizes, which follow them."""
    STRIDE: tl.constexpr = C.block_m * C.n_inputs
    program = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    pointer = history + (program * capacity + attempt % capacity) * ((C.forward_stages + 1) * STRIDE)
    rows = tl.arange(0, C.block_m)[:, None]
    offsets = rows * C.n_inputs + tl.arange(0, C.block_n)[None, :]
    return pointer, offsets, tl.full((), STRIDE, tl.int32), pointer + C.forward_stages * STRIDE + rows


@triton.jit
def _compute_rms(block: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`[block_m, 1]`, of a block that is 0 outside the state's columns."""
    return tl.sqrt(tl.sum(block * block, 1)[:, None] / C.n_outputs)


@triton.jit
def _compute_error_norm(
    state: tl.tensor, new_state: tl.tensor, estimate: tl.tensor, control: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    """`[block_m, 1]`: the RMS error relative to the tolerance, or NaN if `new_state` is not finite."""
    tolerance = control.atol + control.rtol * tl.maximum(tl.abs(state), tl.abs(new_state))
    ratios = tl.where(estimate == 0, 0.0, estimate / tolerance)
    ratios = tl.where(tl.abs(new_state) < float("inf"), ratios, float("nan"))
    return _compute_rms(ratios, C)


@triton.jit
def _init_probe(C: tl.constexpr) -> tl.tensor:
    columns, is_state = get_columns(C.time_dim, C.n_outputs, C)
    return tl.broadcast_to(tl.where(is_state, tl.cos(1 + 2.4 * columns), 0.0), (C.block_m, C.block_n))


@triton.jit
def _raise_to_order(base: tl.tensor, C: tl.constexpr) -> tl.tensor:
    power = base
    for _ in tl.static_range(C.order - 1):
        power *= base
    return power


@triton.jit
def _include_probe_error(
    error: tl.tensor,
    probe_scale: tl.tensor,
    step_error: StepError,
    dt: tl.tensor,
    fraction: tl.tensor,
    control: tl.tuple,
    C: tl.constexpr,
) -> tl.tensor:
    """The larger of the state's `error` and the probe's, both relative to their tolerances."""
    estimate = _compute_rms(step_error.last_estimate, C) / probe_scale
    # At a kink of ReLU the estimate stays large for short steps, and this bound does not.
    bound = _raise_to_order(tl.abs(dt) * tl.sqrt(step_error.max_last_square / C.n_outputs), C)
    probe_error = tl.where(estimate == estimate, tl.minimum(estimate, bound), 0.0)
    if C.time_dim > 0:  # the derivatives may vary with time where neither the state nor the probe does
        probe_error = tl.maximum(probe_error, tl.where((error == 0) & (dt != 0), _raise_to_order(fraction, C), 0.0))
    probe_error /= tl.maximum(tl.maximum(control.rtol, control.atol), MIN_PROBE_TOLERANCE)
    return tl.where(probe_error > error, probe_error, error)


@triton.jit
def _update_proposal(
    proposal: tl.tensor, step_size: tl.tensor, error: tl.tensor, control: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    factor = tl.where(error != error, 0.0, control.safety * tl.exp2(tl.log2(error) * C.error_exponent))
    updated = step_size * tl.minimum(tl.maximum(factor, control.min_factor), control.max_factor)
    # A step that the end of the interval cut short must not shrink the proposal.
    return tl.where(factor >= control.max_factor, tl.maximum(proposal, updated), updated)


@triton.jit
def solve_interval(
    field: Field,
    interval: Interval,
    control: tl.tuple,
    history: tl.tensor,  # None in the forward pass
    capacity: tl.tensor,
    max_attempts: tl.tensor,
    round_index: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """The state and proposal at the end of the interval, the number of attempts, and the next round index."""
    state, proposal, span, other_inputs = interval
    HAS_PROBE: tl.constexpr = history is not None or C.has_tangents
    probe = _init_probe(C)
    row_mask = field.tile.row_mask
    is_time, is_state = get_columns(0, C.time_dim, C)[1], get_columns(C.time_dim, C.n_outputs, C)[1]
    remaining = tl.full(span.shape, 1.0, tl.float64)  # as a fraction of the interval
    is_active = row_mask & (proposal == proposal)
    attempts = tl.zeros((), tl.int32)
    while (tl.max(is_active.to(tl.int32)) != 0) & (attempts < max_attempts):
        proposed_fraction = (proposal / tl.abs(span)).to(tl.float64)
        # Cap a non-final step at half the remaining interval, to avoid a tiny final dt.
        fraction = tl.where(proposed_fraction >= remaining, remaining, tl.minimum(proposed_fraction, remaining * 0.5))
        dt = tl.where(is_active, fraction.to(tl.float32) * span, 0.0)
        base = add_duals(state, other_inputs)
        if C.time_dim > 0:
            base = (tl.where(is_time, (other_inputs[0] + (1 - remaining) * span).to(tl.float32), base[0]),) + base[1:]
        if HAS_PROBE:
            base = base + (probe,)
        if history is None:
            increment, step_error, round_index = take_step(field, base, dt, StageTape(None, 0, 0, 0), round_index, C)
        else:
            pointer, offsets, stride, dt_pointers = _locate_attempt(history, capacity, attempts, C)
            tape = StageTape(pointer, offsets, stride, row_mask)
            increment, step_error, round_index = take_step(field, base, dt, tape, round_index, C)
        attempts += 1

        error = _compute_error_norm(state[0], state[0] + increment[0], step_error.estimate, control, C)
        if HAS_PROBE:
            new_probe = probe + increment[len(state)]
            probe_scale = tl.maximum(_compute_rms(new_probe, C), 1.0)
            error = _include_probe_error(error, probe_scale, step_error, dt, fraction.to(tl.float32), control, C)
            probe = tl.where(error <= 1, new_probe / probe_scale, probe)
        is_accepted = is_active & (error <= 1)
        proposal = tl.where(is_active, _update_proposal(proposal, tl.abs(dt), error, control, C), proposal)
        remaining = tl.where(is_accepted, remaining - fraction, remaining)
        is_active &= remaining > 0
        min_step_size = tl.where(attempts < control.max_steps, control.min_fraction * tl.abs(span), float("inf"))
        limit_reached = ~(proposal > min_step_size)
        has_failed = is_active & limit_reached
        is_active &= ~limit_reached
        proposal = tl.where(has_failed, float("nan"), proposal)
        new_state = ()
        for part in tl.static_range(len(state)):
            block = tl.where(is_accepted, state[part] + increment[part], state[part])
            new_state = new_state + (tl.where(has_failed & is_state, float("nan"), block),)
        state = new_state
        if history is not None:
            tl.store(dt_pointers, tl.where(has_failed, float("nan"), tl.where(is_accepted, dt, 0.0)))
    return state, proposal, attempts, round_index


@triton.jit
def backpropagate_interval(
    field: Field,
    grad_state: tl.tensor,
    interval: Interval,
    control: tl.tuple,
    history: tl.tensor,
    capacity: tl.tensor,
    sums: tl.tuple,
    round_index: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Like `backpropagate_step`, through all accepted steps of an interval. Their sizes count as constants."""
    grad_base = tl.zeros_like(grad_state)
    end = tl.full((), ALL_ATTEMPTS, tl.int32)
    while end > 0:
        _state, _proposal, attempts, round_index = solve_interval(
            field, interval, control, history, capacity, end, round_index, C
        )
        end = tl.maximum(attempts - capacity, 0)
        tl.debug_barrier()
        for attempts_done in range(attempts - end):
            pointer, offsets, stride, dt_pointers = _locate_attempt(history, capacity, attempts - 1 - attempts_done, C)
            dt = tl.load(dt_pointers)
            # A rejected attempt has dt = 0. Its inputs may have overflowed, so they are read as zeros.
            tape = StageTape(pointer, offsets, stride, field.tile.row_mask & (dt != 0))
            grad_state, step_grad_base, sums, round_index = backpropagate_step(
                field, grad_state, dt, tape, sums, round_index, C
            )
            grad_base += step_grad_base
        tl.debug_barrier()
    return grad_state, grad_base, sums, round_index
