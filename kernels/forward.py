"""The forward kernel of evaluations, increments and rollouts, with or without tangents."""

import triton
import triton.language as tl

from .adaptive import ALL_ATTEMPTS, Interval, solve_interval
from .blocks import add_duals, get_columns
from .field import Field, apply_coefficients, sum_shares
from .runge_kutta import StageTape, take_step
from .seeds import add_coefficient_seed, add_control_seed, add_state_seed, store_dual
from .tile import (
    count_tiles,
    get_per_net_offsets,
    get_tape_offsets,
    load_coefficients,
    load_columns,
    load_step,
    locate_tile,
)


@triton.jit
def integrate_kernel(
    weight: tl.tensor,
    operands: tl.tuple,
    strides: tl.tuple,
    physics_parameters: tl.tensor,
    seeds: tl.tuple,  # Seeds of addresses, or None without tangents
    seed_sizes: tl.tuple,
    control: tl.tuple,  # a StepControl, or None for fixed steps
    result: tl.tensor,  # [batch, outputs, nets] for mix "none", or else [batch, saved states, outputs]
    tangents: tl.tensor,  # None, or like the result with a last axis of directions
    tape: tl.tensor,  # None; the input of every stage; or for adaptive steps the proposals, [batch, steps]
    exchange: tl.tensor,
    workspace: tl.tensor,
    batch: tl.int64,
    steps: tl.int64,
    save_every: tl.int64,
    taped_samples: tl.int64,  # batch, or 0 if the tape is over the budget
    C: tl.constexpr,
) -> None:
    weights = C.layout.load_weights(weight, workspace, C)
    columns, is_output = get_columns(C.time_dim, C.n_outputs, C)
    round_index = tl.zeros((), tl.int32)
    for tile_index in range(tl.program_id(1).to(tl.int64), count_tiles(batch, C), tl.num_programs(1)):
        tile = locate_tile(tile_index, batch, seed_sizes, C)
        coefficients = add_coefficient_seed(load_coefficients(operands, strides, tile, C), seeds, seed_sizes, tile, C)
        field = Field(weights, coefficients, physics_parameters, exchange, tile)
        x = load_columns(operands.x, strides.x, 0, tile, C.time_dim, C.state_dim, C)
        state = add_state_seed(x, seeds, seed_sizes, tile, C)
        tape_offsets, tape_stride = get_tape_offsets(tile, batch, steps, C), batch * C.n_inputs
        if C.mix == "field":
            tape_mask = tile.leader_mask & (tile.samples < taped_samples)
        else:
            tape_mask = tile.row_mask & (tile.samples < taped_samples)

        if C.mix == "none":
            dt, step_inputs = load_step(operands, strides, 0, tile, C)
            other_inputs = add_control_seed(step_inputs, seeds, seed_sizes, 0, tile, C)
            step_tape = StageTape(tape, tape_offsets, tape_stride, tape_mask)
            increment = take_step(field, add_duals(state, other_inputs), dt, step_tape, round_index, C)[0]
            offsets, mask = get_per_net_offsets(tile, C)
            store_dual(result, tangents, offsets, increment, mask, seed_sizes, tile)
        else:
            result_offsets = tile.samples * ((steps // save_every + 1) * C.n_outputs) + columns
            result_mask = tile.leader_mask & is_output
            store_dual(result, tangents, result_offsets, state, result_mask, seed_sizes, tile)
            saved_offset, steps_to_save = tl.zeros((), tl.int64), save_every
            proposal = tl.full((C.block_m, 1), float("inf"), tl.float32)
            for step in range(steps):
                dt, step_inputs = load_step(operands, strides, step, tile, C)
                other_inputs = add_control_seed(step_inputs, seeds, seed_sizes, step, tile, C)
                if C.is_adaptive:
                    if tape is not None:
                        tl.store(tape + tile.samples * steps + step, proposal, tape_mask)
                    interval = Interval(state, proposal, dt, other_inputs)
                    state, proposal, _attempts, round_index = solve_interval(
                        field, interval, control, None, 0, ALL_ATTEMPTS, round_index, C
                    )
                else:
                    step_offsets = step * C.forward_stages * tape_stride + tape_offsets
                    step_tape = StageTape(tape, step_offsets, tape_stride, tape_mask)
                    increment, _error, round_index = take_step(
                        field, add_duals(state, other_inputs), dt, step_tape, round_index, C
                    )
                    if C.mix == "step":
                        increment, round_index = sum_shares(field, apply_coefficients(field, increment), round_index, C)
                    state = add_duals(state, increment)
                steps_to_save -= 1
                if steps_to_save == 0:
                    saved_offset += C.n_outputs
                    steps_to_save = save_every
                    store_dual(result, tangents, saved_offset + result_offsets, state, result_mask, seed_sizes, tile)
