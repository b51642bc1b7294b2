"""Evaluates a graph of `physics_graphs.py` for each row of a block. The compiler unrolls it into straight-line code."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from .activations import compute_tanh

VALUE, JVP, VJP = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # the fields of `PhysicsGraphs`


def _wrap_for_interpreter(function: Callable[..., Any]) -> Callable[..., tl.tensor]:
    """The interpreter has no libdevice. Its tensors hold NumPy arrays."""

    def apply_function(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return tl.tensor(type(a.handle)(function(a.handle.data, b.handle.data), tl.float32), a.type)

    return apply_function


if triton.knobs.runtime.interpret:
    _compute_power, _compute_atan2 = _wrap_for_interpreter(np.power), _wrap_for_interpreter(np.arctan2)
else:

    @triton.jit
    def _compute_power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return libdevice.pow(a, b)

    @triton.jit
    def _compute_atan2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return libdevice.atan2(a, b)


@triton.jit
def _apply_unary(a: tl.tensor, OPERATION: tl.constexpr) -> tl.tensor:
    if OPERATION == "abs":
        result = tl.abs(a)
    elif OPERATION == "floor":
        result = tl.floor(a)
    elif OPERATION == "sqrt":
        result = tl.sqrt(a)
    elif OPERATION == "exp":
        result = tl.exp(a)
    elif OPERATION == "log":
        result = tl.log(a)
    elif OPERATION == "sin":
        result = tl.sin(a)
    elif OPERATION == "cos":
        result = tl.cos(a)
    else:
        tl.static_assert(OPERATION == "tanh")
        result = compute_tanh(a)
    return result


@triton.jit
def _apply_binary(a: tl.tensor, b: tl.tensor, OPERATION: tl.constexpr) -> tl.tensor:
    if OPERATION == "add":
        result = a + b
    elif OPERATION == "sub":
        result = a - b
    elif OPERATION == "mul":
        result = a * b
    elif OPERATION == "div":
        result = a / b
    elif OPERATION == "pow":
        result = _compute_power(a, b)
    elif OPERATION == "atan2":
        result = _compute_atan2(a, b)
    elif OPERATION == "less":
        result = (a < b).to(tl.float32)
    elif OPERATION == "less_equal":
        result = (a <= b).to(tl.float32)
    else:
        tl.static_assert(OPERATION == "equal")
        result = (a == b).to(tl.float32)
    return result


@triton.jit
def _run_instruction(
    operands: tl.tuple,
    inputs: tl.tensor,
    vector: tl.tensor,
    parameters: tl.tensor,
    OPERATION: tl.constexpr,
    ARGUMENT: tl.constexpr,
) -> tl.tensor:
    """The operands and the result are `[block_m, 1]`."""
    columns = tl.arange(0, inputs.shape[1])[None, :]
    if OPERATION == "input":
        result = tl.sum(tl.where(columns == ARGUMENT, inputs, 0.0), 1)[:, None]
    elif OPERATION == "vector":
        result = tl.sum(tl.where(columns == ARGUMENT, vector, 0.0), 1)[:, None]
    elif OPERATION == "parameter":
        result = tl.broadcast_to(tl.load(parameters + ARGUMENT), (inputs.shape[0], 1))
    elif OPERATION == "constant":
        result = tl.full((inputs.shape[0], 1), ARGUMENT, tl.float32)
    elif OPERATION == "where":
        result = tl.where(operands[0] == 0, operands[2], operands[1])
    elif len(operands) == 1:
        result = _apply_unary(operands[0], OPERATION)
    else:
        result = _apply_binary(operands[0], operands[1], OPERATION)
    return result


@triton.jit
def evaluate_physics(
    inputs: tl.tensor,
    vector: tl.tensor,  # None for the value
    parameters: tl.tensor,
    row_mask: tl.tensor,
    GRAPH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Rows outside `row_mask` give 0, even where the physics is undefined."""
    values = ()
    for index in tl.static_range(C.physics[GRAPH].instruction_count):
        value = _run_instruction(
            [values[operand] for operand in C.physics[GRAPH].instructions[index].operands],
            inputs,
            vector,
            parameters,
            C.physics[GRAPH].instructions[index].operation,
            C.physics[GRAPH].instructions[index].argument,
        )
        values = values + (value,)
    columns, result = tl.arange(0, C.block_n)[None, :], tl.zeros_like(inputs)
    for index in tl.static_range(len(C.physics[GRAPH].outputs)):
        result = tl.where(columns == C.physics[GRAPH].columns[index], values[C.physics[GRAPH].outputs[index]], result)
    return tl.where(row_mask, result, 0.0)
