"""The vector field at one stage: this program's net, or with mix "field" the sum of all nets times their coefficients.

Known physics is part of net 0's share of that sum.
A dual is a tuple of blocks: a value, followed by any number of its tangents.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .input_map import map_inputs, map_tangent
from .physics import JVP, VALUE, evaluate_physics
from .tile import Tile


class Field(NamedTuple):
    """What stays the same while a tile is integrated."""

    weights: tl.tuple  # from the layout's `load_weights`
    coefficients: tl.tuple  # a dual, whose missing tangents are 0
    physics_parameters: tl.tensor  # None without physics
    exchange: tl.tensor  # None unless `C.uses_exchange`
    tile: Tile


@triton.jit
def apply_coefficients(field: Field, outputs: tl.tuple) -> tl.tuple:
    """The dual of the net's `outputs` times its coefficients."""
    weighted = (outputs[0] * field.coefficients[0],)
    for part in tl.static_range(1, len(outputs)):
        tangent = outputs[part] * field.coefficients[0]
        if part < len(field.coefficients):
            tangent += outputs[0] * field.coefficients[part]
        weighted = weighted + (tangent,)
    return weighted


@triton.jit
def sum_shares(field: Field, shares: tl.tuple, round_index: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The sum of the dual `shares` over the nets, and the next round index."""
    totals = ()
    for part in tl.static_range(len(shares)):
        total, round_index = C.layout.sum_over_nets(shares[part], field.exchange, round_index, field.tile, C)
        totals = totals + (total,)
    return totals, round_index


@triton.jit
def _add_physics(field: Field, shares: tl.tuple, inputs: tl.tuple, C: tl.constexpr) -> tl.tuple:
    row_mask = field.tile.leader_mask
    totals = (shares[0] + evaluate_physics(inputs[0], None, field.physics_parameters, row_mask, VALUE, C),)
    for part in tl.static_range(1, len(inputs)):
        tangent = evaluate_physics(inputs[0], inputs[part], field.physics_parameters, row_mask, JVP, C)
        totals = totals + (shares[part] + tangent,)
    return totals


@triton.jit
def evaluate_field(field: Field, inputs: tl.tuple, round_index: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The dual of the field at the dual `inputs`, and the next round index."""
    features, feature_derivatives = map_inputs(inputs[0], C)
    output, saved = C.layout.run_forward(features, field.weights, C, len(inputs) > 1)
    outputs = (output,)
    for part in tl.static_range(1, len(inputs)):
        feature_tangent = map_tangent(inputs[part], feature_derivatives, C)
        outputs = outputs + (C.layout.run_tangent(feature_tangent, saved, field.weights, C),)
    if C.mix == "field":
        shares = apply_coefficients(field, outputs)
        if C.has_physics:
            shares = _add_physics(field, shares, inputs, C)
        outputs, round_index = sum_shares(field, shares, round_index, C)
    return outputs, round_index
