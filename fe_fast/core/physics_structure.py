"""Separates an expression's structure, for which a GPU kernel is compiled and checked, from its parameters.

The parameters are its constants other than 0, 1 and -1, in the order of their nodes. Those three mostly stand for
an absent term, a truth value or a negation. A structure is an expression whose parameters all equal `_PLACEHOLDER`.
"""

from collections.abc import Sequence
from functools import lru_cache

from .expression import Expression
from .expression_builder import ExpressionBuilder

_PLACEHOLDER = 2.0


def find_parameters(expression: Expression) -> list[int]:
    """The indices of the nodes that are parameters."""
    return [index for index, node in enumerate(expression.nodes) if node.constant not in (0, 1, -1)]


def replace_parameters(expression: Expression, values: Sequence[float]) -> Expression:
    nodes = list(expression.nodes)
    for index, value in zip(find_parameters(expression), values, strict=True):
        nodes[index] = nodes[index]._replace(constant=value)
    return Expression(expression.n_inputs, nodes, expression.outputs)


@lru_cache(maxsize=256)
def split_parameters(expression: Expression) -> tuple[Expression, tuple[float, ...]]:
    """The structure and the parameters."""
    values = tuple(expression.nodes[index].constant for index in find_parameters(expression))
    return replace_parameters(expression, [_PLACEHOLDER] * len(values)), values


def lift_parameters(structure: Expression) -> Expression:
    """The same function, with its parameters as further inputs."""
    indices = find_parameters(structure)
    builder = ExpressionBuilder(structure.n_inputs + len(indices))
    parameters = dict(zip(indices, builder.inputs[structure.n_inputs :], strict=True))
    values = list(builder.inputs[: structure.n_inputs])
    for index in range(structure.n_inputs, len(structure.nodes)):
        operation, operands, constant = structure.nodes[index]
        if operation == "constant":
            values.append(builder.to_scalar(parameters.get(index, constant)))
        else:
            values.append(builder.apply(operation, *(values[operand] for operand in operands)))
    return builder.build([values[index] for index in structure.outputs])
