"""The physics and its derivatives as instructions for `physics.py`. This module does not import Triton."""

from typing import NamedTuple

from fe_fast.core.expression import Expression
from fe_fast.core.expression_builder import ExpressionBuilder
from fe_fast.core.expression_derivatives import build_jvp, build_vjp
from fe_fast.core.physics_structure import lift_parameters


class Instruction(NamedTuple):
    operation: str  # one of `Expression`'s, "vector" or "parameter"
    operands: tuple[int, ...]  # indices of earlier instructions
    argument: float  # the column of an "input" or a "vector", the index of a "parameter", or a "constant"


class Graph(NamedTuple):
    instructions: tuple[Instruction, ...]
    instruction_count: int  # Triton 3.6 cannot take the length of a tuple that holds strings
    columns: tuple[int, ...]  # those of the result that are not 0
    outputs: tuple[int, ...]  # the instruction for each of them


class PhysicsGraphs(NamedTuple):
    value: Graph
    jvp: Graph  # the vector is the tangent of the inputs
    vjp: Graph  # the vector is the gradient of the value


def build_physics_graphs(structure: Expression, time_dim: int) -> PhysicsGraphs:
    """The physics takes a block's columns from 0, and its outputs land in the state's, from `time_dim`."""
    lifted = lift_parameters(structure)
    input_count, parameter_count = structure.n_inputs, lifted.n_inputs - structure.n_inputs
    inputs = [Instruction("input", (), column) for column in range(input_count)]
    inputs += [Instruction("parameter", (), index) for index in range(parameter_count)]
    tangents = [Instruction("vector", (), column) for column in range(input_count)]
    state_columns = range(time_dim, time_dim + structure.n_outputs)
    grad_outputs = [Instruction("vector", (), column) for column in state_columns]
    return PhysicsGraphs(
        _build_graph(lifted, inputs, state_columns),
        _build_graph(build_jvp(lifted), inputs + tangents, state_columns),
        _build_graph(build_vjp(lifted), inputs + grad_outputs, range(input_count)),
    )


def _build_graph(expression: Expression, inputs: list[Instruction], columns: range) -> Graph:
    """Inputs of `expression` beyond `inputs` are 0, and outputs beyond `columns` are dropped."""
    builder = ExpressionBuilder(len(inputs))
    values = builder.inline(expression, [*builder.inputs, *[0.0] * (expression.n_inputs - len(inputs))])
    outputs = {column: values[index] for column, index in zip(columns, expression.outputs, strict=False)}
    outputs = {column: value for column, value in outputs.items() if value.constant != 0}
    simplified = builder.build(list(outputs.values()))

    used_indices = {*simplified.outputs, *(operand for node in simplified.nodes for operand in node.operands)}
    positions = {index: position for position, index in enumerate(sorted(used_indices))}
    instructions = []
    for index in positions:
        operation, operands, constant = simplified.nodes[index]
        instruction = Instruction(operation, tuple(positions[operand] for operand in operands), constant)
        instructions.append(inputs[index] if operation == "input" else instruction)
    output_positions = tuple(positions[index] for index in simplified.outputs)
    return Graph(tuple(instructions), len(instructions), tuple(outputs), output_positions)
