"""The backward kernel: one pass back through the steps gives every gradient, that of the weights included."""

import triton
import triton.language as tl

from .adaptive import Interval, backpropagate_interval
from .blocks import get_columns
from .field import Field
from .runge_kutta import StageTape, backpropagate_step
from .tile import (
    Tile,
    count_tiles,
    get_per_net_offsets,
    get_tape_offsets,
    load_coefficients,
    load_columns,
    load_step,
    locate_tile,
)


@triton.jit
def _store_net_share(
    pointer: tl.tensor,
    block: tl.tensor,
    tile: Tile,
    batch: tl.tensor,
    steps: tl.tensor,
    step: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Stores the `COUNT` columns from `FIRST` in `[nets, batch, steps, COUNT]`."""
    if pointer is not None:
        columns, column_mask = get_columns(FIRST, COUNT, C)
        offsets = (tile.nets * batch + tile.samples) * steps * COUNT + columns
        tl.store(pointer + step * COUNT + offsets, block, tile.row_mask & column_mask)


@triton.jit
def integrate_backward_kernel(
    weight: tl.tensor,
    operands: tl.tuple,
    strides: tl.tuple,
    physics_parameters: tl.tensor,
    control: tl.tuple,
    states: tl.tensor,  # the forward kernel's result, or None for fixed steps
    tape: tl.tensor,
    grad_output: tl.tensor,  # shaped like the result
    grad_weight: tl.tensor,  # None, or [groups, nets, parameters]
    grad_x: tl.tensor,  # None; [nets, batch, d] for mix "none"; or else [batch, d]
    grad_controls: tl.tensor,  # None, or [nets, batch, steps, m]
    grad_coefficients: tl.tensor,  # None, or [batch, d, nets]
    exchange: tl.tensor,
    workspace: tl.tensor,
    history: tl.tensor,  # the ring buffer of adaptive attempts, or None
    batch: tl.int64,
    steps: tl.int64,
    history_capacity: tl.int32,
    C: tl.constexpr,
) -> None:
    weights = C.layout.load_weights(weight, workspace, C)
    if C.needs_grad_weight:
        grad_weight += tl.program_id(1).to(tl.int64) * (C.n_nets * C.n_parameters)
    weight_sums = C.layout.init_weight_gradient(grad_weight, C)
    FIRST_CONTROL: tl.constexpr = C.time_dim + C.state_dim
    round_index = tl.zeros((), tl.int32)
    for tile_index in range(tl.program_id(1).to(tl.int64), count_tiles(batch, C), tl.num_programs(1)):
        tile = locate_tile(tile_index, batch, None, C)
        field = Field(weights, (load_coefficients(operands, strides, tile, C),), physics_parameters, exchange, tile)
        tape_offsets, tape_stride = get_tape_offsets(tile, batch, steps, C), batch * C.n_inputs
        per_net_offsets, per_net_mask = get_per_net_offsets(tile, C)
        sums = (weight_sums, tl.zeros((C.block_m, C.block_n), tl.float32))

        if C.mix == "none":
            grad_increment = tl.load(grad_output + per_net_offsets, per_net_mask, 0.0)
            dt = load_step(operands, strides, 0, tile, C)[0]
            step_tape = StageTape(tape, tape_offsets, tape_stride, tile.row_mask)
            _grad_state, grad_base, sums, _round_index = backpropagate_step(
                field, grad_increment, dt, step_tape, sums, round_index, C
            )
            _store_net_share(grad_x, grad_base, tile, batch, 1, 0, C.time_dim, C.state_dim, C)
            _store_net_share(grad_controls, grad_base, tile, batch, 1, 0, FIRST_CONTROL, C.control_dim, C)
        else:
            result_stride = (steps + 1) * C.n_outputs
            grad_state = load_columns(grad_output, result_stride, steps, tile, C.time_dim, C.n_outputs, C)
            for steps_done in range(steps):
                step = steps - 1 - steps_done
                dt, other_inputs = load_step(operands, strides, step, tile, C)
                if C.is_adaptive:
                    state = load_columns(states, result_stride, step, tile, C.time_dim, C.n_outputs, C)
                    proposal = tl.load(tape + tile.samples * steps + step, tile.row_mask, 0.0)
                    interval = Interval((state,), proposal, dt, (other_inputs,))
                    grad_state, grad_base, sums, round_index = backpropagate_interval(
                        field, grad_state, interval, control, history, history_capacity, sums, round_index, C
                    )
                else:
                    step_offsets = step * C.forward_stages * tape_stride + tape_offsets
                    step_tape = StageTape(tape, step_offsets, tape_stride, tile.row_mask)
                    grad_state, grad_base, sums, round_index = backpropagate_step(
                        field, grad_state, dt, step_tape, sums, round_index, C
                    )
                grad_state += load_columns(grad_output, result_stride, step, tile, C.time_dim, C.n_outputs, C)
                _store_net_share(grad_controls, grad_base, tile, batch, steps, step, FIRST_CONTROL, C.control_dim, C)
            if grad_x is not None:
                columns, is_state = get_columns(C.time_dim, C.state_dim, C)
                tl.store(grad_x + tile.samples * C.state_dim + columns, grad_state, tile.leader_mask & is_state)
            if grad_coefficients is not None:
                tl.store(grad_coefficients + per_net_offsets, sums[1], per_net_mask)
        weight_sums = sums[0]
    if C.needs_grad_weight:
        C.layout.store_weight_gradient(grad_weight, weight_sums, C)
