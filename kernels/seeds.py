"""Loads of the seeds and stores of the tangents. Their tensors are like those of the values, with a last axis of n.

Each row of a tile is one pair of a sample and a direction, and carries that sample's value beside its tangent. So the
rows stay independent, and one binary serves every n.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .blocks import get_columns
from .tile import Tile, get_coefficient_offsets


class SeedSizes(NamedTuple):
    """The number of directions, and each seed's stride between samples, which is 0 if the seed is shared."""

    tangent_count: Any
    x: Any
    controls: Any
    coefficients: Any
    control_step: Any  # the controls' stride between steps


@triton.jit
def _load_seed(
    pointer: tl.tensor, start: tl.tensor, offsets: tl.tensor, mask: tl.tensor, sizes: SeedSizes, tile: Tile
) -> tl.tensor:
    """`pointer[start:]` as `[values, n]`, at the values' `offsets` and each row's direction."""
    return tl.load(pointer + start + offsets * sizes.tangent_count + tile.directions, tile.row_mask & mask, 0.0)


@triton.jit
def add_state_seed(state: tl.tensor, seeds: tl.tuple, sizes: SeedSizes, tile: Tile, C: tl.constexpr) -> tl.tuple:
    """The dual of the initial `state`."""
    dual = (state,)
    if C.has_tangents:
        tangent = tl.zeros_like(state)
        if seeds.x is not None:
            columns, mask = get_columns(C.time_dim, C.state_dim, C)
            tangent = _load_seed(seeds.x, tile.samples * sizes.x, columns, mask, sizes, tile)
        dual = (state, tangent)
    return dual


@triton.jit
def add_control_seed(
    other_inputs: tl.tensor, seeds: tl.tuple, sizes: SeedSizes, step: tl.tensor, tile: Tile, C: tl.constexpr
) -> tl.tuple:
    """The dual of a step's start time and controls."""
    dual = (other_inputs,)
    if C.has_tangents:
        tangent = tl.zeros_like(other_inputs)
        if seeds.controls is not None:
            columns, mask = get_columns(C.time_dim + C.state_dim, C.control_dim, C)
            start = tile.samples * sizes.controls + step * sizes.control_step
            tangent = _load_seed(seeds.controls, start, columns, mask, sizes, tile)
        dual = (other_inputs, tangent)
    return dual


@triton.jit
def add_coefficient_seed(
    coefficients: tl.tensor, seeds: tl.tuple, sizes: SeedSizes, tile: Tile, C: tl.constexpr
) -> tl.tuple:
    dual = (coefficients,)
    if C.has_tangents and seeds.coefficients is not None:
        offsets, mask = get_coefficient_offsets(tile, C)
        tangent = _load_seed(seeds.coefficients, tile.samples * sizes.coefficients, offsets, mask, sizes, tile)
        dual = (coefficients, tangent)
    return dual


@triton.jit
def store_dual(
    result: tl.tensor,
    tangents: tl.tensor,
    offsets: tl.tensor,
    dual: tl.tuple,
    mask: tl.tensor,
    sizes: SeedSizes,
    tile: Tile,
) -> None:
    """`offsets` are those in `result`. The rows of direction 0 store the values."""
    if tangents is None:
        tl.store(result + offsets, dual[0], mask)
    else:
        tl.store(result + offsets, dual[0], mask & (tile.directions == 0))
        tl.store(tangents + offsets * sizes.tangent_count + tile.directions, dual[1], mask)
