"""Derivatives of an `Expression` as expressions, so that a backend needs only an evaluator.

They follow torch's conventions, except that NaN in the unselected branch of `where` never reaches a derivative.
With `include_values`, the outputs of the result start with those of the expression itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fe_fast.core.expression import PIECEWISE_CONSTANT, Expression
from fe_fast.core.expression_builder import ExpressionBuilder, Operand, Scalar


class SparseJacobian(NamedTuple):
    expression: Expression  # of the same inputs, with one output for each entry
    entries: tuple[tuple[int, int], ...]  # (output index, input index) in row-major order; all others are 0


def build_jacobian(expression: Expression, include_values: bool = False) -> SparseJacobian:
    builder = ExpressionBuilder(expression.n_inputs)
    values = builder.inline(expression, builder.inputs)
    seeds = [{column: builder.to_scalar(1.0)} for column in range(expression.n_inputs)]
    rows = _propagate_tangents(builder, expression, values, seeds)
    entries = tuple((row, column) for row, tangents in enumerate(rows) for column in sorted(tangents))
    derivatives = [rows[row][column] for row, column in entries]
    return SparseJacobian(builder.build(_get_outputs(expression, values, include_values) + derivatives), entries)


def build_jvp(expression: Expression, include_values: bool = False) -> Expression:
    """Maps the inputs, followed by a tangent for each input, to a tangent for each output."""
    builder = ExpressionBuilder(2 * expression.n_inputs)
    values = builder.inline(expression, builder.inputs[: expression.n_inputs])
    seeds = [{0: tangent} for tangent in builder.inputs[expression.n_inputs :]]
    derivatives = [tangents.get(0, 0.0) for tangents in _propagate_tangents(builder, expression, values, seeds)]
    return builder.build(_get_outputs(expression, values, include_values) + derivatives)


def build_vjp(expression: Expression, include_values: bool = False) -> Expression:
    """Maps the inputs, followed by a gradient for each output, to a gradient for each input."""
    builder = ExpressionBuilder(expression.n_inputs + expression.n_outputs)
    values = builder.inline(expression, builder.inputs[: expression.n_inputs])
    guards = _build_guards(builder, expression, values)
    gradients = [builder.to_scalar(0.0)] * len(values)
    for output, grad_output in zip(expression.outputs, builder.inputs[expression.n_inputs :], strict=True):
        gradients[output] += grad_output
    for index in reversed(range(expression.n_inputs, len(values))):
        operation, operands, _ = expression.nodes[index]
        gradient = gradients[index]
        if operation == "where":
            condition = values[operands[0]]
            terms = [builder.apply("where", condition, gradient, 0.0), builder.apply("where", condition, 0.0, gradient)]
            operands = operands[1:]
        else:
            terms = [gradient * partial for partial in _compute_partials(builder, expression, values, index)]
        guard = expression.guard_indices[index]
        for operand, term in zip(operands, terms, strict=True):
            is_masked_later = expression.guard_indices[operand] == guard
            gradients[operand] += term if is_masked_later else builder.apply("where", guards[guard], term, 0.0)
    return builder.build([*_get_outputs(expression, values, include_values), *gradients[: expression.n_inputs]])


def _get_outputs(expression: Expression, values: Sequence[Scalar], include_values: bool) -> list[Operand]:
    return [values[index] for index in expression.outputs] if include_values else []


def _build_guards(builder: ExpressionBuilder, expression: Expression, values: Sequence[Scalar]) -> list[Operand]:
    """For each guard, a value that is not 0 where the guard holds."""
    guards: list[Operand] = [1.0]
    for terms in expression.guards[1:]:
        guard: Operand = 0.0
        for parent, condition, polarity in terms:
            term = builder.apply("where", guards[parent], 1.0, guard) if guard != 0.0 else guards[parent]
            if condition >= 0:
                branches = (term, guard) if polarity else (guard, term)
                term = builder.apply("where", values[condition], *branches)
            guard = term
        guards.append(guard)
    return guards


def _propagate_tangents(
    builder: ExpressionBuilder, expression: Expression, values: Sequence[Scalar], seeds: Sequence[dict[int, Scalar]]
) -> list[dict[int, Scalar]]:
    """Forward mode. The tangents of each input, node and output are the non-zero ones, by direction."""
    tangents = list(seeds)
    for index in range(expression.n_inputs, len(values)):
        operation, operands, _ = expression.nodes[index]
        result: dict[int, Scalar] = {}
        if operation == "where":
            if_true, if_false = tangents[operands[1]], tangents[operands[2]]
            for direction in if_true | if_false:
                branches = if_true.get(direction, 0.0), if_false.get(direction, 0.0)
                result[direction] = builder.apply("where", values[operands[0]], *branches)
        else:
            for operand, partial in zip(operands, _compute_partials(builder, expression, values, index), strict=True):
                for direction, tangent in tangents[operand].items():
                    result[direction] = result.get(direction, 0.0) + tangent * partial
        tangents.append({direction: tangent for direction, tangent in result.items() if tangent.constant != 0})
    return [tangents[output] for output in expression.outputs]


def _compute_partials(
    builder: ExpressionBuilder, expression: Expression, values: Sequence[Scalar], index: int
) -> Sequence[Operand]:
    """The derivative of node `index` with respect to each of its operands."""
    operation, operands, _ = expression.nodes[index]
    if not operands or operation in PIECEWISE_CONSTANT:
        return [0.0] * len(operands)
    apply = builder.apply
    a, b, result = values[operands[0]], values[operands[-1]], values[index]
    match operation:
        case "add":
            return 1.0, 1.0
        case "sub":
            return 1.0, -1.0
        case "mul":
            return b, a
        case "div":
            return 1.0 / b, -(result / b)
        case "pow":
            base_partial = apply("where", b, b * a ** (b - 1.0), 0.0)
            exponent_partial = apply("where", apply("equal", a, 0.0) * (b >= 0.0), 0.0, result * apply("log", a))
            return base_partial, exponent_partial
        case "atan2":
            squared_radius = a * a + b * b
            reciprocal = apply("where", squared_radius, 1.0 / squared_radius, 0.0)
            return b * reciprocal, -(a * reciprocal)
        case "abs":
            return ((a > 0.0) - (a < 0.0),)
        case "sqrt":
            return (0.5 / result,)
        case "exp":
            return (result,)
        case "log":
            return (1.0 / a,)
        case "sin":
            return (apply("cos", a),)
        case "cos":
            return (-apply("sin", a),)
        case "tanh":
            return (1.0 - result * result,)
    raise NotImplementedError(f"no derivative for the operation {operation!r}")
