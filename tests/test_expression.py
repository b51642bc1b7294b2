"""Expression graphs: storage, simplification, derivatives, scaling and evaluation in torch."""

import copy
import json
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fe_fast.backends.pure_torch_expression import evaluate_expression
from fe_fast.core.expression import MAX_NODE_COUNT, OPERATIONS, Expression, Node
from fe_fast.core.expression_builder import ExpressionBuilder, append_inputs
from fe_fast.core.expression_derivatives import build_jacobian, build_jvp, build_vjp
from fe_fast.core.expression_scaling import scale_expression


def build_expression(n_inputs, function):
    builder = ExpressionBuilder(n_inputs)
    return builder.build(function(builder.apply, *builder.inputs))


def build_guarded_expression():
    def compute_outputs(apply, x, y):
        root = apply("sqrt", x * y)
        nested = apply("where", y <= 1.0, apply("where", x <= 0.0, y, root * apply("log", x)), x)
        return [apply("where", x > 0.0, root, 2.0 * x), nested, 3.0]

    return build_expression(2, compute_outputs)


def compute_jacobians(expression, x):
    """The `[n_outputs, n_inputs]` Jacobian at one point by each method."""
    n_inputs, n_outputs = expression.n_inputs, expression.n_outputs
    sparse = build_jacobian(expression)
    dense = x.new_zeros(n_outputs, n_inputs)
    for entry, value in zip(sparse.entries, evaluate_expression(sparse.expression, x), strict=True):
        dense[entry] = value
    tangents = torch.cat([x.expand(n_inputs, -1), torch.eye(n_inputs)], -1)
    gradients = torch.cat([x.expand(n_outputs, -1), torch.eye(n_outputs)], -1)
    return [
        dense,
        evaluate_expression(build_jvp(expression), tangents).T,
        evaluate_expression(build_vjp(expression), gradients),
        torch.func.jacrev(lambda x: evaluate_expression(expression, x))(x),
    ]


@st.composite
def draw_graphs(draw):
    """Unsimplified graphs of 3 inputs. Operands are mapped into each operation's domain."""
    nodes = [Node("input")] * 3 + [Node("constant", (), value) for value in (0.0, 1.0, -1.0, 2.0, 0.37)]
    for _ in range(draw(st.integers(1, 12))):
        operation = draw(st.sampled_from(list(OPERATIONS)[2:]))
        operands = [len(nodes) - 1 - draw(st.integers(0, len(nodes) - 1)) for _ in range(OPERATIONS[operation])]
        if operation in ("div", "pow", "sqrt", "log", "atan2", "exp"):
            position = -1 if operation == "div" else 0
            nodes += [Node("sin", (operands[position],)), Node("add", (len(nodes), 6))]
            operands[position] = len(nodes) - 1
        nodes.append(Node(operation, tuple(operands)))
    return Expression(3, nodes, [len(nodes) - 1, len(nodes) - 2, draw(st.integers(0, len(nodes) - 1))])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(draw_graphs())
def test_transformations_match_unsimplified_graph(expression):
    x = torch.tensor([0.7312, -1.2193, 0.3471], dtype=torch.float64)
    expected = evaluate_expression(expression, x)
    assert_close(evaluate_expression(append_inputs(expression, 3), x.repeat(2)), expected)
    assert_close(evaluate_expression(build_jacobian(expression, include_values=True).expression, x)[:3], expected)
    expected_jacobian = torch.func.jacfwd(lambda x: evaluate_expression(expression, x))(x)
    for jacobian in compute_jacobians(expression, x):
        assert_close(jacobian, expected_jacobian)
    offsets, scales = x.new_tensor([[1.5, -8.0, 0.0], [2.0, 0.25, -1.0]])
    scaled = scale_expression(expression, offsets, scales, scales, offsets)
    assert_close(evaluate_expression(scaled, (x - offsets) / scales), offsets + scales * expected)


def test_unselected_branch_does_not_leak_nan():
    x = torch.tensor([-1.0, 0.5], dtype=torch.float64)
    expression = build_guarded_expression()
    for jacobian in compute_jacobians(expression, x):
        assert jacobian.tolist() == [[2, 0], [0, 1], [0, 0]]
    hessian = torch.func.jacrev(torch.func.jacrev(lambda x: evaluate_expression(expression, x)))(x)
    assert not hessian.any()


@pytest.mark.parametrize("operation", ["pow", "atan2", "abs"])
@pytest.mark.parametrize("point", [(0.0, 0.0), (0.0, 2.0), (0.0, 1.0), (2.0, 0.0)])
def test_derivative_at_zero_matches_torch(operation, point):
    x = torch.tensor(point[: OPERATIONS[operation]], dtype=torch.float64)
    expression = build_expression(len(x), lambda apply, *inputs: [apply(operation, *inputs)])
    expected = torch.func.grad(lambda x: getattr(torch, operation)(*x))(x)
    for jacobian in compute_jacobians(expression, x):
        assert_close(jacobian[0], expected)


def test_builder_simplification():
    def compute_outputs(apply, x, y, z):
        apply("exp", z)
        return [x * y + 0.0 * z, y * x * apply("cos", 0.0), apply("where", 0.0, z, y**1.0)]

    expression = build_expression(3, compute_outputs)
    assert expression.nodes[3:] == (Node("mul", (0, 1)),)
    assert expression.outputs == (3, 3, 1)
    assert expression.find_dependencies() == ({0, 1}, {0, 1}, {1})


def test_nonfinite_constants():
    expression = build_expression(1, lambda apply, x: [math.inf, -math.inf, math.nan, apply("log", -1.0), 1e300])
    expected = torch.tensor([math.inf, -math.inf, math.nan, math.nan, math.inf])
    assert_close(evaluate_expression(expression, torch.ones(1)), expected, equal_nan=True)


def test_scaling_keeps_float32_precision_with_large_offsets():
    def compute_outputs(apply, x, y):
        limit = 5.4e6 + 0.3
        penetration = x - apply("where", x > limit, limit, x)
        return [(x - y) ** 2.0, 3.0 * x - 3.0 * limit, apply("sin", x), penetration, x - 2.0 * apply("floor", x / 2.0)]

    expression = build_expression(2, compute_outputs)
    z = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
    offsets = torch.tensor([5.4e6 + 0.1, 5.4e6 - 0.7], dtype=torch.float64)
    actual = evaluate_expression(scale_expression(expression, offsets, [0.5, 0.5], [1.0] * 5), z)
    assert_close(actual, evaluate_expression(expression, offsets + 0.5 * z.double()).float())


def test_storage_round_trip():
    expression = build_guarded_expression()
    text = json.dumps(expression.to_json(), allow_nan=False)
    copies = [Expression.from_json(json.loads(text)), pickle.loads(pickle.dumps(expression)), copy.deepcopy(expression)]
    assert {expression, Expression.from_key(expression.key), *copies} == {expression}
    assert expression != append_inputs(expression, 1)
    with pytest.raises(AttributeError):
        expression.outputs = ()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"node": ["eval", [0], 0]}, "expected an operation"),
        ({"node": [["sin"], [0], 0]}, "expected an operation"),
        ({"node": ["sin", [1], 0]}, "earlier nodes"),
        ({"node": ["sin", [-1], 0]}, "earlier nodes"),
        ({"node": ["sin", [0.0], 0]}, "earlier nodes"),
        ({"node": ["add", [0], 0]}, "2 operands"),
        ({"node": ["input", [], 0]}, "first n_inputs"),
        ({"node": ["constant", [], "1"]}, "finite number"),
        ({"node": ["constant", [], math.nan]}, "finite number"),
        ({"node": ["constant", [], 10**400]}, "finite number"),
        ({"node": None}, "operation, operands, constant"),
        ({"outputs": [2]}, "node indices"),
        ({"outputs": 1}, "must be a list"),
        ({"n_inputs": 10**12}, "n_inputs"),
        ({"nodes": [None] * (MAX_NODE_COUNT + 1)}, f"limit is {MAX_NODE_COUNT}"),
        ({"code": ""}, "keys"),
    ],
)
def test_invalid_graph_is_refused(change, message):
    data = {"n_inputs": 1, "nodes": [["input", [], 0], change.get("node", ["sin", [0], 0])], "outputs": [1]} | change
    data.pop("node", None)
    with pytest.raises(ValueError, match=message):
        Expression.from_json(data)


@pytest.mark.parametrize("transform", ["vmap", pytest.param("compile", marks=pytest.mark.slow)])
def test_evaluation_under_transform(transform):
    expression = build_guarded_expression()
    x = torch.tensor([[-1.0, 0.5], [2.0, 0.5], [1.0, 3.0]], requires_grad=True)

    def evaluate(x):
        return evaluate_expression(expression, x)

    options = {"fullgraph": True, "backend": "aot_eager"} if transform == "compile" else {}
    actual, expected = getattr(torch, transform)(evaluate, **options)(x), evaluate(x)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))
