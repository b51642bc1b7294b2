"""A program's share of the samples and nets, and its loads of the operands.

The grid is (nets, groups), or (1, groups) in the register layout. Each group takes every `groups`-th tile of samples.
`operands` and `strides` are `Operands` of addresses and of strides between samples. A shared operand has stride 0.
With tangents, `batch` counts the pairs of a sample and a direction.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .blocks import get_columns


class Tile(NamedTuple):
    samples: tl.tensor  # [block_m, 1], int64
    directions: tl.tensor  # likewise: the index of each row's tangent, or zeros
    nets: tl.tensor  # int64: a scalar, or [block_m, 1] in the register layout
    row_mask: tl.tensor  # the rows that are not padding
    leader_mask: tl.tensor  # the rows of net 0, which store what all nets share
    row_count: tl.tensor


@triton.jit
def count_tiles(batch: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.nets_in_rows:
        count = batch
    else:
        count = tl.cdiv(batch, C.block_m)
    return count


@triton.jit
def locate_tile(index: tl.tensor, batch: tl.tensor, seed_sizes: tl.tuple, C: tl.constexpr) -> Tile:
    rows = tl.arange(0, C.block_m)[:, None]
    if C.nets_in_rows:
        samples = tl.zeros((C.block_m, 1), tl.int64) + index
        nets = rows.to(tl.int64)
        row_count = tl.full((), C.n_nets, tl.int32)
    else:
        samples = rows.to(tl.int64) + index * C.block_m
        nets = tl.program_id(0).to(tl.int64)
        row_count = tl.minimum(batch - index * C.block_m, C.block_m).to(tl.int32)
    directions = tl.zeros((C.block_m, 1), tl.int64)
    if seed_sizes is not None:
        samples, directions = samples // seed_sizes.tangent_count, samples % seed_sizes.tangent_count
    return Tile(samples, directions, nets, rows < row_count, rows < tl.where(nets == 0, row_count, 0), row_count)


@triton.jit
def load_columns(
    pointer: tl.tensor,
    stride: tl.tensor,
    entry: tl.tensor,
    tile: Tile,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """`pointer[sample, entry, :]` in the `COUNT` columns from `FIRST`, and zeros in the others."""
    block = tl.zeros((C.block_m, C.block_n), tl.float32)
    if pointer is not None:
        columns, column_mask = get_columns(FIRST, COUNT, C)
        block = tl.load(pointer + entry * COUNT + tile.samples * stride + columns, tile.row_mask & column_mask, 0.0)
    return block


@triton.jit
def load_step(operands: tl.tuple, strides: tl.tuple, step: tl.tensor, tile: Tile, C: tl.constexpr) -> tl.tuple:
    """The step sizes `[block_m, 1]`, and a block of the start time and the controls."""
    dt = tl.full((C.block_m, 1), 1.0, tl.float32)
    if operands.dt is not None:
        dt = tl.load(operands.dt + tile.samples * strides.dt + step, tile.row_mask, 0.0)
    start = load_columns(operands.start, strides.start, step, tile, 0, C.time_dim, C)
    controls = load_columns(operands.controls, strides.controls, step, tile, C.time_dim + C.state_dim, C.control_dim, C)
    return dt, start + controls


@triton.jit
def get_coefficient_offsets(tile: Tile, C: tl.constexpr) -> tl.tuple:
    """Offsets of the state's columns in one sample's `[q, nets]`, and the mask of those columns."""
    columns, column_mask = get_columns(C.time_dim, C.n_outputs, C)
    return columns * C.coefficient_row_stride + tile.nets, column_mask


@triton.jit
def load_coefficients(operands: tl.tuple, strides: tl.tuple, tile: Tile, C: tl.constexpr) -> tl.tensor:
    """Each row's coefficients for its net, in the state's columns."""
    coefficients = tl.full((C.block_m, C.block_n), 1.0, tl.float32)
    if operands.coefficients is not None:
        offsets, column_mask = get_coefficient_offsets(tile, C)
        pointers = operands.coefficients + tile.samples * strides.coefficients + offsets
        coefficients = tl.load(pointers, tile.row_mask & column_mask, 0.0)
    return coefficients


@triton.jit
def get_tape_offsets(tile: Tile, batch: tl.tensor, steps: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Of the first stage in `[nets, steps, stages, batch, inputs]`. With mix "field" all nets share one entry."""
    rows = tile.samples
    if C.mix != "field":
        rows += tile.nets * steps * C.forward_stages * batch
    return rows * C.n_inputs + tl.arange(0, C.block_n)[None, :]


@triton.jit
def get_per_net_offsets(tile: Tile, C: tl.constexpr) -> tl.tuple:
    """Offsets of the state's columns in `[batch, outputs, nets]`, and their mask."""
    columns, column_mask = get_columns(C.time_dim, C.n_outputs, C)
    return (tile.samples * C.n_outputs + columns) * C.n_nets + tile.nets, tile.row_mask & column_mask
