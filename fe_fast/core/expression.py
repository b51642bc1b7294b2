"""A scalar expression graph as plain data: the form in which known physics is stored and reaches the kernels."""

import json
import reprlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

# The operand count of each operation. All follow C's functions and operators, with these additions:
#   less, less_equal, equal   1.0 or 0.0; 0.0 if an operand is NaN
#   where(c, a, b)            a if c != 0, else b
OPERATIONS = {
    "input": 0,
    "constant": 0,
    "add": 2,
    "sub": 2,
    "mul": 2,
    "div": 2,
    "pow": 2,
    "atan2": 2,
    "abs": 1,
    "floor": 1,
    "sqrt": 1,
    "exp": 1,
    "log": 1,
    "sin": 1,
    "cos": 1,
    "tanh": 1,
    "less": 2,
    "less_equal": 2,
    "equal": 2,
    "where": 3,
}
COMPARISONS = ("less", "less_equal", "equal")
PIECEWISE_CONSTANT = (*COMPARISONS, "floor")

MAX_NODE_COUNT = 2**13  # of a traced function, and of a graph in a file
MAX_DERIVED_NODE_COUNT = 2**18  # of any graph, such as the Jacobian of a traced function


class Node(NamedTuple):
    operation: str
    operands: tuple[int, ...] = ()  # indices of earlier nodes
    constant: float = 0.0  # finite; 0.0 unless the operation is "constant"


class GuardTerm(NamedTuple):
    """Holds if guard `parent` holds and `(nodes[condition] != 0) == polarity`. A `condition` of -1 is omitted."""

    parent: int
    condition: int
    polarity: bool


@dataclass(frozen=True, init=False, repr=False)
class Expression:
    """A function from `n_inputs` scalars to `n_outputs` scalars. Node i is input i for i < `n_inputs`.

    A node's guard holds where an output's derivative depends on the node, given the branches that `where` selects.
    Reverse-mode differentiation masks with it, because 0 * NaN from an unselected branch would be NaN.
    """

    n_inputs: int = field(compare=False)
    n_outputs: int = field(compare=False)
    nodes: tuple[Node, ...] = field(compare=False)
    outputs: tuple[int, ...] = field(compare=False)
    guards: tuple[tuple[GuardTerm, ...], ...] = field(compare=False)  # disjunctions; guard 0 always holds
    guard_indices: tuple[int, ...] = field(compare=False)  # for each node
    key: str  # registered ops can take a string, and caches can hash one quickly

    def __init__(self, n_inputs: int, nodes: Sequence[Node], outputs: Sequence[int]) -> None:
        _validate_graph(n_inputs, nodes, outputs)
        nodes = tuple(
            Node(operation, tuple(operands), float(constant) + 0.0) for operation, operands, constant in nodes
        )
        guards, guard_indices = _find_guards(nodes, outputs)
        vars(self).update(n_inputs=n_inputs, n_outputs=len(outputs), nodes=nodes, outputs=tuple(outputs))
        vars(self).update(guards=guards, guard_indices=guard_indices)
        vars(self).update(key=json.dumps(self.to_json(), separators=(",", ":")))

    def to_json(self) -> dict[str, Any]:
        """The graph as dictionaries, lists, strings and finite numbers."""
        nodes = [[operation, list(operands), constant] for operation, operands, constant in self.nodes]
        return {"n_inputs": self.n_inputs, "nodes": nodes, "outputs": list(self.outputs)}

    @staticmethod
    def from_json(data: Any, max_node_count: int = MAX_NODE_COUNT) -> "Expression":
        """The inverse of `to_json`. Raises ValueError for anything but a valid graph within `max_node_count`."""
        if not isinstance(data, dict) or data.keys() != {"n_inputs", "nodes", "outputs"}:
            raise ValueError(f"an expression must have the keys n_inputs, nodes and outputs, got {reprlib.repr(data)}")
        for name in ("nodes", "outputs"):
            _validate_length(name, data[name], max_node_count)
        return Expression(**data)

    @staticmethod
    @lru_cache(maxsize=256)
    def from_key(key: str) -> "Expression":
        return Expression.from_json(json.loads(key), MAX_DERIVED_NODE_COUNT)

    def find_dependencies(self) -> tuple[frozenset[int], ...]:
        """For each output, the indices of the inputs that its value depends on."""
        masks = [1 << index for index in range(self.n_inputs)]
        for node in self.nodes[self.n_inputs :]:
            mask = 0
            for operand in node.operands:
                mask |= masks[operand]
            masks.append(mask)
        inputs = range(self.n_inputs)
        return tuple(frozenset(index for index in inputs if masks[output] >> index & 1) for output in self.outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression.from_key, (self.key,)

    def __repr__(self) -> str:
        return f"Expression(n_inputs={self.n_inputs}, n_outputs={self.n_outputs}, node_count={len(self.nodes)})"


def _validate_length(name: str, values: Any, limit: int) -> None:
    if not isinstance(values, list | tuple):
        raise ValueError(f"expression {name} must be a list, got {reprlib.repr(values)}")
    if len(values) > limit:
        raise ValueError(f"expression has {len(values)} {name}, and the limit is {limit}")


def _is_index(value: Any, stop: int) -> bool:
    return type(value) is int and 0 <= value < stop


def _validate_graph(n_inputs: Any, nodes: Any, outputs: Any) -> None:
    _validate_length("nodes", nodes, MAX_DERIVED_NODE_COUNT)
    _validate_length("outputs", outputs, MAX_DERIVED_NODE_COUNT)
    if not _is_index(n_inputs, len(nodes) + 1):
        raise ValueError(f"expression n_inputs must be an integer in [0, {len(nodes)}], got {reprlib.repr(n_inputs)}")
    for index, node in enumerate(nodes):
        if reason := _get_invalid_node_reason(node, index, n_inputs):
            raise ValueError(f"expression node {index}: {reason}, got {reprlib.repr(node)}")
    for output in outputs:
        if not _is_index(output, len(nodes)):
            raise ValueError(f"expression outputs must be node indices below {len(nodes)}, got {reprlib.repr(output)}")


def _get_invalid_node_reason(node: Any, index: int, n_inputs: int) -> str | None:
    if not isinstance(node, list | tuple) or len(node) != 3:
        return "expected [operation, operands, constant]"
    operation, operands, constant = node
    if not isinstance(operation, str) or operation not in OPERATIONS:
        return f"expected an operation in {list(OPERATIONS)}"
    if (operation == "input") != (index < n_inputs):
        return f"expected the operation 'input' in exactly the first n_inputs={n_inputs} nodes"
    if not isinstance(operands, list | tuple) or len(operands) != OPERATIONS[operation]:
        return f"expected {OPERATIONS[operation]} operands"
    if not all(_is_index(operand, index) for operand in operands):
        return "expected operands that are indices of earlier nodes"
    if type(constant) not in (int, float) or not abs(constant) <= sys.float_info.max:
        return "expected a finite number as the constant"
    if constant and operation != "constant":
        return "expected the constant 0"
    return None


def _find_guards(
    nodes: Sequence[Node], outputs: Sequence[int]
) -> tuple[tuple[tuple[GuardTerm, ...], ...], tuple[int, ...]]:
    """`Expression.guards`, each after its parents, and `Expression.guard_indices`."""
    always = GuardTerm(0, -1, True)
    uses: list[set[GuardTerm]] = [set() for _ in nodes]
    for output in outputs:
        uses[output].add(always)
    guards: dict[tuple[GuardTerm, ...], int] = {(): 0}
    guard_indices = [0] * len(nodes)
    for index in reversed(range(len(nodes))):
        operation, operands, _ = nodes[index]
        terms = tuple(sorted(uses[index]))
        if not terms or not operands or operation in PIECEWISE_CONSTANT:
            continue
        if always in terms:
            guard = 0
        elif len(terms) == 1 and terms[0].condition < 0:
            guard = terms[0].parent
        else:
            guard = guards.setdefault(terms, len(guards))
        guard_indices[index] = guard
        if operation == "where":
            uses[operands[1]].add(GuardTerm(guard, operands[0], True))
            uses[operands[2]].add(GuardTerm(guard, operands[0], False))
        else:
            for operand in operands:
                uses[operand].add(GuardTerm(guard, -1, True))
    return tuple(guards), tuple(guard_indices)
