"""The resident layout: a program runs one net on a tile of samples, and the net's weights stay on chip.

The weights are loaded and split into terms once. The backward pass sums their gradient in registers.
"""

import triton
import triton.language as tl

from .activations import apply_activation
from .blocks import get_bias_offsets, get_matrix_offsets
from .exchange import sum_over_nets as sum_over_nets
from .products import multiply_inputs, multiply_terms, multiply_transposed, split_terms, transpose_terms


@triton.jit
def load_weights(weight: tl.tensor, workspace: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """For each layer, the terms of its `[outputs, inputs]` matrix, and its `[1, outputs]` bias."""
    weight += tl.program_id(0).to(tl.int64) * C.n_parameters
    layers = ()
    for index in tl.static_range(C.depth):
        layers = layers + (_load_layer(weight, C.layers[index]),)
    return layers


@triton.jit
def _load_layer(weight: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    outputs = tl.arange(0, LAYER.block_outputs)
    offsets, mask = get_matrix_offsets(outputs[:, None], tl.arange(0, LAYER.block_inputs)[None, :], LAYER)
    bias_offsets, bias_mask = get_bias_offsets(outputs[None, :], LAYER)
    return split_terms(tl.load(weight + offsets, mask, 0.0), True), tl.load(weight + bias_offsets, bias_mask, 0.0)


@triton.jit
def run_forward(features: tl.tensor, weights: tl.tuple, C: tl.constexpr, SAVES: tl.constexpr) -> tl.tuple:
    """The output, and for each layer its input and that input's derivative."""
    values, derivatives, saved = features, features, ()
    for index in tl.static_range(C.depth):
        if index > 0:
            values, derivatives = apply_activation(values, C.activation)
        if C.layers[index].folds_bias:
            values = tl.where(tl.arange(0, values.shape[1])[None, :] == C.layers[index].inputs, 1.0, values)
        saved = saved + ((values, derivatives),)
        values = _apply_layer(values, weights[index], C.layers[index], index == 0)
    return values, saved


@triton.jit
def _apply_layer(values: tl.tensor, layer: tl.tuple, LAYER: tl.constexpr, IS_FIRST: tl.constexpr) -> tl.tensor:
    if IS_FIRST:
        result = multiply_inputs(values, transpose_terms(layer[0]))
        if LAYER.outputs < LAYER.block_outputs:  # an infinite input makes the padding NaN
            result = tl.where(tl.arange(0, result.shape[1])[None, :] < LAYER.first_column + LAYER.outputs, result, 0.0)
    else:
        result = multiply_terms(split_terms(values, False), transpose_terms(layer[0]))
    if LAYER.bias >= 0 and not LAYER.folds_bias:
        result += layer[1]
    return result


@triton.jit
def run_tangent(tangent: tl.tensor, saved: tl.tuple, weights: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """The tangent of the output, given that of the features. It is 0 in the padding, so a folded bias adds nothing."""
    for index in tl.static_range(C.depth):
        if index > 0:
            tangent *= saved[index][1]
        tangent = multiply_terms(split_terms(tangent, False), transpose_terms(weights[index][0]))
    return tangent


@triton.jit
def init_weight_gradient(grad_weight: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """For each layer, the sums for its matrix and its bias. The matrix has its longer axis first, as `wgmma` needs."""
    sums = ()
    for index in tl.static_range(C.depth):
        sums = sums + (_init_layer_gradient(C.layers[index]),)
    return sums


@triton.jit
def _init_layer_gradient(LAYER: tl.constexpr) -> tl.tuple:
    if LAYER.block_outputs >= LAYER.block_inputs:
        matrix = tl.zeros((LAYER.block_outputs, LAYER.block_inputs), tl.float32)
    else:
        matrix = tl.zeros((LAYER.block_inputs, LAYER.block_outputs), tl.float32)
    return matrix, tl.zeros((LAYER.block_outputs,), tl.float32)


@triton.jit
def run_backward(grad: tl.tensor, saved: tl.tuple, weights: tl.tuple, sums: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The gradient of the features, given that of the output, and the updated sums of the weight gradient."""
    new_sums = ()
    for index in tl.static_range(C.depth - 1, -1, -1):
        values, derivatives = saved[index]
        grad_terms = split_terms(grad, False)
        layer_sums = sums[index]
        if C.needs_grad_weight:
            layer_sums = _add_layer_gradient(layer_sums, grad, grad_terms, values, C.layers[index])
        new_sums = (layer_sums,) + new_sums
        grad = multiply_terms(grad_terms, weights[index][0])
        if index > 0:
            grad *= derivatives
    return grad, new_sums


@triton.jit
def _add_layer_gradient(
    sums: tl.tuple, grad: tl.tensor, grad_terms: tl.tuple, values: tl.tensor, LAYER: tl.constexpr
) -> tl.tuple:
    # Each product is added outside the tensor cores, whose truncation would bias a long sum.
    matrix, bias = sums
    if LAYER.block_outputs >= LAYER.block_inputs:
        matrix += multiply_transposed(grad_terms, split_terms(values, False))
    else:
        matrix += multiply_transposed(split_terms(values, False), grad_terms)
    if LAYER.bias >= 0 and not LAYER.folds_bias:
        bias += tl.sum(grad, 0)
    return matrix, bias


@triton.jit
def store_weight_gradient(grad_weight: tl.tensor, sums: tl.tuple, C: tl.constexpr) -> None:
    grad_weight += tl.program_id(0).to(tl.int64) * C.n_parameters
    for index in tl.static_range(C.depth):
        _store_layer_gradient(grad_weight, sums[index], C.layers[index])


@triton.jit
def _store_layer_gradient(grad_weight: tl.tensor, sums: tl.tuple, LAYER: tl.constexpr) -> None:
    outputs, inputs = tl.arange(0, LAYER.block_outputs), tl.arange(0, LAYER.block_inputs)
    if LAYER.block_outputs >= LAYER.block_inputs:
        offsets, mask = get_matrix_offsets(outputs[:, None], inputs[None, :], LAYER)
    else:
        offsets, mask = get_matrix_offsets(outputs[None, :], inputs[:, None], LAYER)
    tl.store(grad_weight + offsets, sums[0], mask)
    if not LAYER.folds_bias:
        bias_offsets, bias_mask = get_bias_offsets(outputs, LAYER)
        tl.store(grad_weight + bias_offsets, sums[1], bias_mask)
