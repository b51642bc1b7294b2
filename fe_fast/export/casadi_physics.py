"""An `Expression` as a CasADi function."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import casadi

from ..core.expression import Expression


def _compute_atan2(y: Any, x: Any) -> Any:
    """With the derivative 0 at the origin, as in torch."""
    is_origin = casadi.logic_and(x == 0, y == 0)
    return casadi.atan2(casadi.if_else(is_origin, 0, y), casadi.if_else(is_origin, 1, x))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "atan2": _compute_atan2,
    "abs": casadi.fabs,
    **{name: getattr(casadi, name) for name in ("floor", "sqrt", "exp", "log", "sin", "cos", "tanh")},
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "where": casadi.if_else,
}


def build_expression_function(expression: Expression) -> casadi.Function:
    """NaN in the unselected branch of `where` reaches no derivative, in forward or reverse mode."""
    inputs = casadi.SX.sym("inputs", expression.n_inputs)
    guards = _evaluate_guards(expression, _evaluate_nodes(expression, inputs, []))
    values = _evaluate_nodes(expression, inputs, guards)
    return casadi.Function("physics", [inputs], [casadi.vertcat(*(values[index] for index in expression.outputs))])


def _evaluate_nodes(expression: Expression, inputs: casadi.SX, guards: Sequence[Any]) -> list[Any]:
    """With `guards`, a node's operands are constants where its guard is false."""
    values = casadi.vertsplit(inputs)
    for index in range(expression.n_inputs, len(expression.nodes)):
        operation, operands, constant = expression.nodes[index]
        guard = expression.guard_indices[index]
        arguments = []
        for operand in operands:
            is_constant = expression.nodes[operand].operation == "constant"
            is_masked = guards and guard and guard != expression.guard_indices[operand] and not is_constant
            arguments.append(casadi.if_else(guards[guard], values[operand], 1) if is_masked else values[operand])
        values.append(casadi.SX(constant) if operation == "constant" else _FUNCTIONS[operation](*arguments))
    return values


def _evaluate_guards(expression: Expression, values: Sequence[Any]) -> list[Any]:
    guards = [casadi.SX(1)]
    for terms in expression.guards[1:]:
        guard = casadi.SX(0)
        for parent, condition, polarity in terms:
            holds = 1 if condition < 0 else values[condition] != 0 if polarity else values[condition] == 0
            guard = casadi.logic_or(guard, casadi.logic_and(guards[parent], holds))
        guards.append(guard)
    return guards
