"""Changes the units of an `Expression`.

Each value is kept as `offset + scale * scalar`, with the offset and the scale in float64, until a nonlinear operation
needs it. So offsets that cancel, as in the distance to a point 5e6 m from the origin, never reach float32.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fe_fast.core.expression import COMPARISONS, Expression
from fe_fast.core.expression_builder import ExpressionBuilder, Scalar


class _Affine(NamedTuple):
    offset: float
    scale: float  # 0 for a constant
    scalar: Scalar

    def to_scalar(self) -> Scalar:
        return self.scalar * self.scale + self.offset

    def shift(self, amount: float) -> "_Affine":
        return _Affine(self.offset + amount, self.scale, self.scalar)

    def multiply(self, factor: float) -> "_Affine":
        return _Affine(self.offset * factor, self.scale * factor, self.scalar)


def scale_expression(
    expression: Expression,
    input_offsets: Sequence[float],
    input_scales: Sequence[float],
    output_scales: Sequence[float],
    output_offsets: Sequence[float] | None = None,
) -> Expression:
    """The function z -> output_offsets + output_scales * expression(input_offsets + input_scales * z)."""
    builder = ExpressionBuilder(expression.n_inputs)
    inputs = zip(input_offsets, input_scales, builder.inputs, strict=True)
    values = [_Affine(float(offset), float(scale), scalar) for offset, scale, scalar in inputs]
    for operation, operands, constant in expression.nodes[expression.n_inputs :]:
        if operation == "constant":
            values.append(_to_affine(builder.to_scalar(constant)))
        else:
            values.append(_apply_operation(builder, operation, [values[index] for index in operands]))
    if output_offsets is None:
        output_offsets = [0.0] * expression.n_outputs
    outputs = zip(expression.outputs, output_scales, output_offsets, strict=True)
    results = [values[index].multiply(float(scale)).shift(float(offset)) for index, scale, offset in outputs]
    return builder.build([result.to_scalar() for result in results])


def _to_affine(scalar: Scalar) -> _Affine:
    return _Affine(0.0, 1.0, scalar) if scalar.constant is None else _Affine(scalar.constant, 0.0, scalar)


def _add(a: _Affine, b: _Affine) -> _Affine:
    if abs(a.scale) < abs(b.scale):
        a, b = b, a
    scalar = a.scalar + b.scalar * (b.scale / a.scale) if b.scale else a.scalar
    return _Affine(a.offset + b.offset, a.scale, scalar)


def _apply_operation(builder: ExpressionBuilder, operation: str, operands: list[_Affine]) -> _Affine:
    a, b = operands[0], operands[-1]
    result_offset = 0.0
    match operation:
        case "add":
            return _add(a, b)
        case "sub":
            return _add(a, b.multiply(-1.0))
        case "mul" if not a.scale:
            return b.multiply(a.offset)
        case "mul" if not b.scale:
            return a.multiply(b.offset)
        case "div" if not b.scale and b.offset:
            return a.multiply(1.0 / b.offset)
        case "sin" | "cos" if math.isfinite(a.offset):
            operands = [a._replace(offset=math.remainder(a.offset, math.tau))]
        case "floor" if math.isfinite(a.offset):
            result_offset = float(math.trunc(a.offset))
            operands = [a.shift(-result_offset)]
        case "where":
            condition, a, b = operands
            result_offset = _find_common_offset(a, b)
            operands = [condition, a.shift(-result_offset), b.shift(-result_offset)]
        case _ if operation in COMPARISONS:
            offset = _find_common_offset(a, b)
            operands = [a.shift(-offset), b.shift(-offset)]
    return _to_affine(builder.apply(operation, *(operand.to_scalar() for operand in operands))).shift(result_offset)


def _find_common_offset(a: _Affine, b: _Affine) -> float:
    """An offset whose subtraction makes the offsets of both values smaller, or 0."""
    if abs(a.offset - b.offset) < min(abs(a.offset), abs(b.offset)):
        return a.offset if a.scale else b.offset
    return 0.0
