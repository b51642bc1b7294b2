"""Small operations on blocks and on tuples of them."""

import triton
import triton.language as tl


@triton.jit
def select_constant(VALUES: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """`VALUES[index]` for an index, or a block of them, that is known only at run time. 0 beyond the end."""
    result = tl.where(index == 0, VALUES[0], 0)
    for position in tl.static_range(1, len(VALUES)):
        result = tl.where(index == position, VALUES[position], result)
    return result


@triton.jit
def get_columns(FIRST: tl.constexpr, COUNT: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """A block's column indices counted from `FIRST`, and the mask of the `COUNT` columns that start there."""
    columns = tl.arange(0, C.block_n)[None, :] - FIRST
    return columns, (columns >= 0) & (columns < COUNT)


@triton.jit
def add_duals(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    total = ()
    for part in tl.static_range(len(left)):
        total = total + (left[part] + right[part],)
    return total


@triton.jit
def get_matrix_offsets(outputs: tl.tensor, inputs: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """Offsets into a net's parameters, and their mask, for block columns `outputs` and `inputs` of a layer."""
    neurons = outputs - LAYER.first_column
    offsets = LAYER.weight + neurons * LAYER.inputs + inputs
    if LAYER.folds_bias:
        offsets = tl.where(inputs == LAYER.inputs, LAYER.bias + neurons, offsets)
    return offsets, (neurons >= 0) & (neurons < LAYER.outputs) & (inputs < LAYER.inputs + LAYER.folds_bias)


@triton.jit
def get_bias_offsets(outputs: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    neurons = outputs - LAYER.first_column
    return LAYER.bias + neurons, (neurons >= 0) & (neurons < LAYER.outputs) & (LAYER.bias >= 0)
