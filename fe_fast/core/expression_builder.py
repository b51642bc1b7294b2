"""Builds an `Expression`, with constant folding and the elimination of common subexpressions and dead code."""

import math
import operator
from collections.abc import Callable, Sequence

from fe_fast.core.expression import COMPARISONS, MAX_DERIVED_NODE_COUNT, Expression, Node

_SCALAR_FUNCTIONS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "abs": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    **{name: getattr(math, name) for name in ("pow", "atan2", "floor", "sqrt", "exp", "log", "sin", "cos", "tanh")},
}
_COMMUTATIVE = ("add", "mul", "equal")
_MAX_EXPANDED_EXPONENT = 16


class Scalar:
    """One node of a builder's graph. Arithmetic, `<`, `<=`, `>` and `>=` add nodes; `==` is identity."""

    def __init__(self, builder: "ExpressionBuilder", index: int, node: Node) -> None:
        self.builder = builder
        self.index = index
        self.node = node
        self.constant = node.constant if node.operation == "constant" else None

    def __add__(self, other: "Operand") -> "Scalar":
        return self.builder.apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Scalar":
        return self.builder.apply("sub", self, other)

    def __rsub__(self, other: float) -> "Scalar":
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Scalar":
        return self.builder.apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Scalar":
        return self.builder.apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Scalar":
        return self.builder.apply("div", other, self)

    def __pow__(self, other: "Operand") -> "Scalar":
        return self.builder.apply("pow", self, other)

    def __neg__(self) -> "Scalar":
        return self * -1.0

    def __abs__(self) -> "Scalar":
        return self.builder.apply("abs", self)

    def __lt__(self, other: "Operand") -> "Scalar":
        return self.builder.apply("less", self, other)

    def __le__(self, other: "Operand") -> "Scalar":
        return self.builder.apply("less_equal", self, other)

    def __gt__(self, other: "Operand") -> "Scalar":
        return self.builder.apply("less", other, self)

    def __ge__(self, other: "Operand") -> "Scalar":
        return self.builder.apply("less_equal", other, self)

    def __bool__(self) -> bool:
        raise TypeError("a Scalar has no truth value: use the operation 'where'")

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Scalar | float


class ExpressionBuilder:
    """Simplification keeps finite values, up to rounding in integer powers. It takes 0 * x as 0 even for NaN."""

    def __init__(self, n_inputs: int) -> None:
        self._scalars = [Scalar(self, index, Node("input")) for index in range(n_inputs)]
        self._scalars_by_node: dict[Node, Scalar] = {}
        self.inputs = tuple(self._scalars)

    def to_scalar(self, value: Operand) -> Scalar:
        if isinstance(value, Scalar):
            return value
        if math.isfinite(value):
            return self._add_node(Node("constant", (), float(value)))
        # Constants are finite, so infinities and NaN are quotients by 0.
        numerator = self.to_scalar(0.0 if math.isnan(value) else math.copysign(1.0, value))
        return self._add_node(Node("div", (numerator.index, self.to_scalar(0.0).index)))

    def apply(self, operation: str, *operands: Operand) -> Scalar:
        """The result of one of `OPERATIONS`."""
        scalars = [self.to_scalar(operand) for operand in operands]
        if operation in _COMMUTATIVE:
            scalars.sort(key=lambda scalar: (scalar.constant is not None, scalar.index))
        result = _fold_constants(operation, scalars)
        if result is None:
            result = self._simplify(operation, *scalars)
        if result is None:
            result = self._add_node(Node(operation, tuple(scalar.index for scalar in scalars)))
        return self.to_scalar(result)

    def inline(self, expression: Expression, inputs: Sequence[Operand]) -> list[Scalar]:
        """Copies `expression` with the given inputs, and returns the value of each of its nodes."""
        if len(inputs) != expression.n_inputs:
            raise ValueError(f"expected {expression.n_inputs} inputs, got {len(inputs)}")
        values = [self.to_scalar(value) for value in inputs]
        for operation, operands, constant in expression.nodes[expression.n_inputs :]:
            if operation == "constant":
                values.append(self.to_scalar(constant))
            else:
                values.append(self.apply(operation, *(values[index] for index in operands)))
        return values

    def build(self, outputs: Sequence[Operand]) -> Expression:
        """The graph of all inputs and of the nodes that `outputs` depend on."""
        output_indices = [self.to_scalar(output).index for output in outputs]
        live = {*range(len(self.inputs)), *output_indices}
        for scalar in reversed(self._scalars):
            if scalar.index in live:
                live.update(scalar.node.operands)
        new_indices = {index: new_index for new_index, index in enumerate(sorted(live))}
        nodes = []
        for index in new_indices:
            operation, operands, constant = self._scalars[index].node
            nodes.append(Node(operation, tuple(new_indices[operand] for operand in operands), constant))
        return Expression(len(self.inputs), nodes, [new_indices[index] for index in output_indices])

    def _add_node(self, node: Node) -> Scalar:
        if node not in self._scalars_by_node:
            if len(self._scalars) >= MAX_DERIVED_NODE_COUNT:
                raise ValueError(f"expression has more nodes than the limit of {MAX_DERIVED_NODE_COUNT}")
            self._scalars.append(Scalar(self, len(self._scalars), node))
            self._scalars_by_node[node] = self._scalars[-1]
        return self._scalars_by_node[node]

    def _is_boolean(self, scalar: Scalar) -> bool:
        """Whether `scalar` is a comparison, or a selection between comparisons, 0 and 1."""
        operation, operands, _ = scalar.node
        candidates = [self._scalars[index] for index in operands[1:]] if operation == "where" else [scalar]
        return all(value.node.operation in COMPARISONS or value.constant in (0, 1) for value in candidates)

    def _get_negated(self, scalar: Scalar) -> Scalar | None:
        """x if `scalar` is x * -1."""
        operation, operands, _ = scalar.node
        if operation == "mul" and self._scalars[operands[1]].constant == -1:
            return self._scalars[operands[0]]
        return None

    def _simplify(self, operation: str, *operands: Scalar) -> Operand | None:
        """A cheaper equivalent, if there is one. A commutative operation has its constant last."""
        first, last = operands[0], operands[-1]
        match operation, last.constant:
            case "where", _ if first.constant is not None:
                return operands[1] if first.constant else last
            case "where", _ if operands[1] is last:
                return last
            case "where", 0 if operands[1].constant == 1 and self._is_boolean(first):
                return first
            case ("add" | "sub", 0) | ("mul" | "div", 1):
                return first
            case "mul", 0:
                return 0.0
            case "mul", -1:
                return self._get_negated(first)
            case "add" | "sub", _ if (negated := self._get_negated(last)) is not None:
                return first - negated if operation == "add" else first + negated
            case "add", _ if (negated := self._get_negated(first)) is not None:
                return last - negated
            case "pow", 0.5:
                return self.apply("sqrt", first)
            case "pow", float(exponent) if exponent.is_integer() and abs(exponent) <= _MAX_EXPANDED_EXPONENT:
                return _expand_power(first, int(exponent))
        return None


def _fold_constants(operation: str, operands: Sequence[Scalar]) -> Operand | None:
    constants = [operand.constant for operand in operands]
    if None in constants or operation == "where":
        return None
    try:
        return float(_SCALAR_FUNCTIONS[operation](*constants))
    except (ArithmeticError, ValueError):
        return None  # the node evaluates to an infinity or NaN


def _expand_power(base: Scalar, exponent: int) -> Operand:
    if exponent < 0:
        return _expand_power(1.0 / base, -exponent)
    if exponent == 0:
        return 1.0
    root = _expand_power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def append_inputs(expression: Expression, count: int) -> Expression:
    """The same function with `count` more inputs, which it does not use."""
    builder = ExpressionBuilder(expression.n_inputs + count)
    values = builder.inline(expression, builder.inputs[: expression.n_inputs])
    return builder.build([values[index] for index in expression.outputs])
