"""The streamed layout, for nets whose weights do not fit on chip: a program runs one net on a tile of samples.

Each layer is a loop over blocks of its weights. Activations pass through the program's own workspace in global
memory, which consists of slots of `[block_m, workspace_width]`:

    3 * i        the input of layer i, or for i = depth the net's output
    3 * i + 1    the derivative of the activation that gave it
    3 * i + 2    the gradient before that activation

The tangent pass follows the forward pass, and overwrites each layer's input with its tangent.

A barrier separates each write of a slot from its reads, which other threads make.
"""

import triton
import triton.language as tl

from .activations import apply_activation
from .blocks import get_bias_offsets, get_columns, get_matrix_offsets
from .exchange import sum_over_nets as sum_over_nets
from .products import multiply_inputs, multiply_terms, multiply_transposed, split_terms, transpose_terms

SLOTS_PER_LAYER = tl.constexpr(3)
VALUES, DERIVATIVES, GRADIENTS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def load_weights(weight: tl.tensor, workspace: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The addresses of this program's net and of its workspace."""
    net = tl.program_id(0).to(tl.int64)
    program = tl.program_id(1) * tl.num_programs(0) + net
    workspace_size = SLOTS_PER_LAYER * (C.depth + 1) * C.block_m * C.workspace_width
    return weight + net * C.n_parameters, workspace + program * workspace_size


@triton.jit
def _get_slot(workspace: tl.tensor, INDEX: tl.constexpr, KIND: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """`[block_m, 1]`: the address of each row."""
    rows = (SLOTS_PER_LAYER * INDEX + KIND) * C.block_m + tl.arange(0, C.block_m)[:, None]
    return workspace + rows * C.workspace_width


@triton.jit
def run_forward(features: tl.tensor, weights: tl.tuple, C: tl.constexpr, SAVES: tl.constexpr) -> tl.tuple:
    return _apply_layers(features, weights, C, SAVES, False), ()


@triton.jit
def run_tangent(tangent: tl.tensor, saved: tl.tuple, weights: tl.tuple, C: tl.constexpr) -> tl.tensor:
    return _apply_layers(tangent, weights, C, False, True)


@triton.jit
def _apply_layers(
    features: tl.tensor, weights: tl.tuple, C: tl.constexpr, SAVES: tl.constexpr, IS_TANGENT: tl.constexpr
) -> tl.tensor:
    weight, workspace = weights
    columns = tl.arange(0, C.block_n)[None, :]
    tl.debug_barrier()
    tl.store(_get_slot(workspace, 0, VALUES, C) + columns, features)
    for index in tl.static_range(C.depth):
        tl.debug_barrier()
        _apply_layer(weight, workspace, index, C.layers[index], C, SAVES, IS_TANGENT)
    tl.debug_barrier()
    output_mask = get_columns(C.time_dim, C.n_outputs, C)[1]
    return tl.load(_get_slot(workspace, C.depth, VALUES, C) + columns, output_mask, 0.0)


@triton.jit
def _apply_layer(
    weight: tl.tensor,
    workspace: tl.tensor,
    INDEX: tl.constexpr,
    LAYER: tl.constexpr,
    C: tl.constexpr,
    SAVES: tl.constexpr,
    IS_TANGENT: tl.constexpr,
) -> None:
    for first_output in range(0, LAYER.first_column + LAYER.outputs, LAYER.block_outputs):
        outputs = first_output + tl.arange(0, LAYER.block_outputs)
        total = tl.zeros((C.block_m, LAYER.block_outputs), tl.float32)
        if not IS_TANGENT:
            bias_offsets, bias_mask = get_bias_offsets(outputs[None, :], LAYER)
            total += tl.load(weight + bias_offsets, bias_mask, 0.0)
        for first_input in range(0, LAYER.inputs, LAYER.block_inputs):
            inputs = first_input + tl.arange(0, LAYER.block_inputs)[None, :]
            offsets, mask = get_matrix_offsets(outputs[:, None], inputs, LAYER)
            matrix = transpose_terms(split_terms(tl.load(weight + offsets, mask, 0.0), True))
            values = tl.load(_get_slot(workspace, INDEX, VALUES, C) + inputs)
            if INDEX == 0 and not IS_TANGENT:
                total += multiply_inputs(values, matrix)
            else:
                total += multiply_terms(split_terms(values, False), matrix)
        if IS_TANGENT and C.depth - 1 > INDEX:
            total *= tl.load(_get_slot(workspace, INDEX + 1, DERIVATIVES, C) + outputs[None, :])
        elif C.depth - 1 > INDEX:
            # An infinite input makes the padding NaN.
            total, derivatives = apply_activation(tl.where(outputs[None, :] < LAYER.outputs, total, 0.0), C.activation)
            if SAVES:
                tl.store(_get_slot(workspace, INDEX + 1, DERIVATIVES, C) + outputs[None, :], derivatives)
        tl.store(_get_slot(workspace, INDEX + 1, VALUES, C) + outputs[None, :], total)


@triton.jit
def init_weight_gradient(grad_weight: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The address of the sums, which are in global memory and start as zeros."""
    sums = ()
    if C.needs_grad_weight:
        sums = (grad_weight + tl.program_id(0).to(tl.int64) * C.n_parameters,)
    return sums


@triton.jit
def run_backward(grad: tl.tensor, saved: tl.tuple, weights: tl.tuple, sums: tl.tuple, C: tl.constexpr) -> tl.tuple:
    weight, workspace = weights
    columns, feature_mask = get_columns(0, C.layers[0].inputs, C)
    tl.store(_get_slot(workspace, C.depth, GRADIENTS, C) + columns, grad)
    for index in tl.static_range(C.depth - 1, -1, -1):
        tl.debug_barrier()
        _backpropagate_layer(weight, workspace, sums, index, C.layers[index], C)
    tl.debug_barrier()
    return tl.load(_get_slot(workspace, 0, GRADIENTS, C) + columns, feature_mask, 0.0), sums


@triton.jit
def _backpropagate_layer(
    weight: tl.tensor, workspace: tl.tensor, sums: tl.tuple, INDEX: tl.constexpr, LAYER: tl.constexpr, C: tl.constexpr
) -> None:
    for first_input in range(0, LAYER.inputs, LAYER.block_inputs):
        inputs = first_input + tl.arange(0, LAYER.block_inputs)[None, :]
        value_terms = split_terms(tl.load(_get_slot(workspace, INDEX, VALUES, C) + inputs), False)
        total = tl.zeros((C.block_m, LAYER.block_inputs), tl.float32)
        for first_output in range(0, LAYER.first_column + LAYER.outputs, LAYER.block_outputs):
            outputs = first_output + tl.arange(0, LAYER.block_outputs)
            offsets, mask = get_matrix_offsets(outputs[:, None], inputs, LAYER)
            grad = tl.load(_get_slot(workspace, INDEX + 1, GRADIENTS, C) + outputs[None, :])
            grad_terms = split_terms(grad, False)
            total += multiply_terms(grad_terms, split_terms(tl.load(weight + offsets, mask, 0.0), True))
            if C.needs_grad_weight:
                # Only this program adds to its sums, so their order is fixed. An atomic needs no load.
                tl.atomic_add(sums[0] + offsets, multiply_transposed(grad_terms, value_terms), mask, sem="relaxed")
                if first_input == 0:
                    bias_offsets, bias_mask = get_bias_offsets(outputs, LAYER)
                    tl.atomic_add(sums[0] + bias_offsets, tl.sum(grad, 0), bias_mask, sem="relaxed")
        if INDEX > 0:
            total *= tl.load(_get_slot(workspace, INDEX, DERIVATIVES, C) + inputs)
        tl.store(_get_slot(workspace, INDEX, GRADIENTS, C) + inputs, total)


@triton.jit
def store_weight_gradient(grad_weight: tl.tensor, sums: tl.tuple, C: tl.constexpr) -> None:
    """`run_backward` has already added to `grad_weight`."""
