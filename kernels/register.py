"""The register layout, for few trajectories: a program runs all nets on one sample, with their weights in registers.

A block's rows are the nets. A matrix is `[inputs, nets, outputs]`, with the threads spread over the last two axes.
So each thread holds one neuron's weights and sums over its inputs without a shuffle.
"""

import triton
import triton.language as tl

from .activations import apply_activation
from .blocks import get_bias_offsets, get_columns, get_matrix_offsets


@triton.jit
def _get_layer_offsets(LAYER: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Offsets and masks, of the matrix and of the `[nets, outputs]` bias."""
    nets, outputs = tl.arange(0, C.block_m)[:, None], tl.arange(0, LAYER.block_outputs)[None, :]
    inputs = tl.arange(0, LAYER.block_inputs)[:, None, None]
    offsets, mask = get_matrix_offsets(outputs[None, :, :], inputs, LAYER)
    bias_offsets, bias_mask = get_bias_offsets(outputs, LAYER)
    net_offsets, net_mask = nets * C.n_parameters, nets < C.n_nets
    # The compiler spreads its threads over the axes in the order of their contiguity, which this hint overrides.
    # It does not vectorise the access, since it knows no alignment of the weights.
    offsets = tl.max_contiguous(net_offsets[None, :, :] + offsets, (1, 2, 4))
    return offsets, net_mask[None, :, :] & mask, net_offsets + bias_offsets, net_mask & bias_mask


@triton.jit
def load_weights(weight: tl.tensor, workspace: tl.tensor, C: tl.constexpr) -> tl.tuple:
    layers = ()
    for index in tl.static_range(C.depth):
        offsets, mask, bias_offsets, bias_mask = _get_layer_offsets(C.layers[index], C)
        layers = layers + ((tl.load(weight + offsets, mask, 0.0), tl.load(weight + bias_offsets, bias_mask, 0.0)),)
    return layers


@triton.jit
def _multiply_matrix(matrix: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.sum(matrix * tl.trans(values)[:, :, None], 0)


@triton.jit
def run_forward(features: tl.tensor, weights: tl.tuple, C: tl.constexpr, SAVES: tl.constexpr) -> tl.tuple:
    """The output, and for each layer its input and that input's derivative."""
    values, derivatives, saved = features, features, ()
    for index in tl.static_range(C.depth):
        if index > 0:
            values, derivatives = apply_activation(values, C.activation)
        saved = saved + ((values, derivatives),)
        matrix, bias = weights[index]
        values = _multiply_matrix(matrix, values) + bias
        if index == 0:  # an infinite input makes the padding NaN
            columns = tl.arange(0, values.shape[1])[None, :]
            values = tl.where(columns < C.layers[0].first_column + C.layers[0].outputs, values, 0.0)
    return values, saved


@triton.jit
def run_tangent(tangent: tl.tensor, saved: tl.tuple, weights: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """The tangent of the output, given that of the features."""
    for index in tl.static_range(C.depth):
        if index > 0:
            tangent *= saved[index][1]
        tangent = _multiply_matrix(weights[index][0], tangent)
    return tangent


@triton.jit
def init_weight_gradient(grad_weight: tl.tensor, C: tl.constexpr) -> tl.tuple:
    sums = ()
    for index in tl.static_range(C.depth):
        offsets, _mask, bias_offsets, _bias_mask = _get_layer_offsets(C.layers[index], C)
        sums = sums + ((tl.zeros(offsets.shape, tl.float32), tl.zeros(bias_offsets.shape, tl.float32)),)
    return sums


@triton.jit
def run_backward(grad: tl.tensor, saved: tl.tuple, weights: tl.tuple, sums: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The gradient of the features, given that of the output, and the updated sums of the weight gradient."""
    new_sums = ()
    for index in tl.static_range(C.depth - 1, -1, -1):
        values, derivatives = saved[index]
        matrix_sum, bias_sum = sums[index]
        if C.needs_grad_weight:
            matrix_sum += tl.trans(values)[:, :, None] * grad[None, :, :]
            bias_sum += grad
        new_sums = ((matrix_sum, bias_sum),) + new_sums
        grad = tl.trans(tl.sum(weights[index][0] * grad[None, :, :], 2))
        if index > 0:
            grad *= derivatives
    return grad, new_sums


@triton.jit
def store_weight_gradient(grad_weight: tl.tensor, sums: tl.tuple, C: tl.constexpr) -> None:
    for index in tl.static_range(C.depth):
        offsets, mask, bias_offsets, bias_mask = _get_layer_offsets(C.layers[index], C)
        tl.store(grad_weight + offsets, sums[index][0], mask)
        tl.store(grad_weight + bias_offsets, sums[index][1], bias_mask)


@triton.jit
def sum_over_nets(
    block: tl.tensor, exchange: tl.tensor, round_index: tl.tensor, tile: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    """The sum of the rows' state columns, in every row."""
    mask = tile.row_mask & get_columns(C.time_dim, C.n_outputs, C)[1]
    return tl.broadcast_to(tl.sum(tl.where(mask, block, 0.0), 0)[None, :], block.shape), round_index
