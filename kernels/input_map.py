"""The input map: powers, sines and cosines of a net's inputs. "sincos" and "ignore" move columns."""

import triton
import triton.language as tl

from fe_fast.core import architecture

from .blocks import select_constant

SINE, COSINE = tl.constexpr(architecture.SINE), tl.constexpr(architecture.COSINE)


@triton.jit
def _gather_columns(block: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tl.gather(block, tl.broadcast_to(columns, block.shape), 1)


@triton.jit
def map_inputs(inputs: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The features, and the derivative of each with respect to its source."""
    features, derivatives = inputs, inputs
    if C.max_power > 0:
        columns = tl.arange(0, C.block_n)[None, :]
        if C.moves_columns:
            inputs = _gather_columns(inputs, select_constant(C.feature_sources, columns))
        powers = select_constant(C.feature_powers, columns)
        lower_power = tl.full(inputs.shape, 1.0, tl.float32)
        for power in range(1, C.max_power):
            lower_power = tl.where(power < powers, lower_power * inputs, lower_power)
        features, derivatives = lower_power * inputs, lower_power * powers
        if C.has_trigonometry:
            sine, cosine = tl.sin(inputs), tl.cos(inputs)
            features = tl.where(powers == SINE, sine, tl.where(powers == COSINE, cosine, features))
            derivatives = tl.where(powers == SINE, cosine, tl.where(powers == COSINE, -sine, derivatives))
        features = tl.where(powers == 0, 0.0, features)
    return features, derivatives


@triton.jit
def map_tangent(tangent: tl.tensor, derivatives: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The tangent of the features, given that of the inputs."""
    if C.max_power > 0:
        columns = tl.arange(0, C.block_n)[None, :]
        if C.moves_columns:
            tangent = _gather_columns(tangent, select_constant(C.feature_sources, columns))
        tangent = tl.where(columns < C.layers[0].inputs, tangent * derivatives, 0.0)
    return tangent


@triton.jit
def backpropagate_input_map(grad_features: tl.tensor, derivatives: tl.tensor, C: tl.constexpr) -> tl.tensor:
    grad_inputs = grad_features
    if C.max_power > 0:
        grad_inputs = grad_features * derivatives
        if C.moves_columns:
            columns = tl.arange(0, C.block_n)[None, :]
            first = select_constant(C.first_features, columns)
            counts = select_constant(C.feature_counts, columns)
            second = _gather_columns(grad_inputs, tl.where(counts == 2, first + 1, first))
            grad_inputs = tl.where(counts > 0, _gather_columns(grad_inputs, first), 0.0)
            grad_inputs += tl.where(counts == 2, second, 0.0)
    return grad_inputs
