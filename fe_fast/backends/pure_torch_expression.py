"""Evaluates an `Expression` in plain PyTorch: the definition that the kernels' evaluators follow."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fe_fast.core.expression import Expression

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "pow": torch.pow,
    "atan2": torch.atan2,
    "abs": torch.abs,
    "floor": lambda a: a.detach().floor(),
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "less": lambda a, b: (a < b).to(a.dtype),
    "less_equal": lambda a, b: (a <= b).to(a.dtype),
    "equal": lambda a, b: (a == b).to(a.dtype),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


def evaluate_expression(expression: Expression, inputs: Tensor) -> Tensor:
    """`[..., n_inputs]` -> `[..., n_outputs]`. NaN in the unselected branch of `where` reaches no gradient."""
    if inputs.shape[-1:] != (expression.n_inputs,):
        raise ValueError(f"inputs must have shape [..., {expression.n_inputs}], got {list(inputs.shape)}")
    if not expression.outputs:
        return inputs[..., :0]
    guards: list[Tensor] = []
    # Under torch.func, `inputs.requires_grad` does not show whether an outer transform differentiates.
    if len(expression.guards) > 1 and torch.is_grad_enabled():
        guards = _evaluate_guards(expression, _evaluate_nodes(expression, inputs.detach(), []))
    values = _evaluate_nodes(expression, inputs, guards)
    return torch.stack([values[index].expand(inputs.shape[:-1]) for index in expression.outputs], dim=-1)


def _evaluate_nodes(expression: Expression, inputs: Tensor, guards: Sequence[Tensor]) -> list[Tensor]:
    """The value of each node. With `guards`, a node passes no gradient to its operands where its guard is false."""
    values = list(inputs.unbind(-1))
    one = torch.ones((), dtype=inputs.dtype, device=inputs.device)
    for index in range(expression.n_inputs, len(expression.nodes)):
        operation, operands, constant = expression.nodes[index]
        guard = expression.guard_indices[index]
        arguments = []
        for operand in operands:
            value = values[operand]
            is_constant = expression.nodes[operand].operation == "constant"
            if guards and guard and guard != expression.guard_indices[operand] and not is_constant:
                value = torch.where(guards[guard], value, value.detach())
            arguments.append(value)
        values.append(one * constant if operation == "constant" else _FUNCTIONS[operation](*arguments))
    return values


def _evaluate_guards(expression: Expression, values: Sequence[Tensor]) -> list[Tensor]:
    always = torch.ones((), dtype=torch.bool, device=values[0].device)
    guards = [always]
    for terms in expression.guards[1:]:
        guard = ~always
        for parent, condition, polarity in terms:
            term = guards[parent]
            if condition >= 0:
                term = term & (values[condition] != 0 if polarity else values[condition] == 0)
            guard = guard | term
        guards.append(guard)
    return guards
