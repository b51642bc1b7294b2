"""Tests `trace_physics` against the traced function itself, in float64."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from fe_fast import UnsupportedModel
from fe_fast.backends.pure_torch_expression import evaluate_expression
from fe_fast.core.expression_derivatives import build_vjp
from fe_fast.tracing.physics import trace_physics

GENERATOR = torch.Generator().manual_seed(0)
POINTS = torch.randn(20, 5, generator=GENERATOR, dtype=torch.float64)
INDICES = torch.tensor([2, 0])
MATRIX = torch.randn(3, 3, generator=GENERATOR, dtype=torch.float64)


def assert_trace_matches(function, points=POINTS, state_dim=3, check_jacobian=True, **tolerances):
    expression = trace_physics(function, state_dim, points.shape[1] - state_dim)
    inputs = points.clone().requires_grad_()
    expected = function(inputs[:, :state_dim].clone(), inputs[:, state_dim:]).double()
    assert_close(evaluate_expression(expression, points), expected, equal_nan=True, **tolerances)
    vjp = build_vjp(expression)
    for grad_output in torch.eye(state_dim, dtype=torch.float64) if check_jacobian else ():
        grad_outputs = grad_output.expand_as(expected)
        (expected_row,) = torch.autograd.grad(expected + 0 * inputs[:, :1], inputs, grad_outputs, retain_graph=True)
        assert_close(evaluate_expression(vjp, torch.cat([points, grad_outputs], -1)), expected_row, **tolerances)
    return expression


def compute_unicycle(x, u):
    heading = x[..., 2]
    return torch.stack([u[..., 0] * heading.cos(), u[..., 0] * torch.sin(heading), u[..., 1]], dim=-1)


def compute_with_assignments(x, u):
    result = x.new_zeros(x.shape)
    result[:, 0] = x[:, 1] * np.float32(0.5)
    view = result[:, 1:]
    view += u
    view[..., 0].mul_(3).sub_(np.float64(2) * x[..., 0], alpha=2)
    result[result > 1] = 1.0
    result[x[:, 0] < 0, 1] = 0.25
    result[:, [2, 0]] = result[:, :2] + 1
    x[:, 0] = 0
    return result + x


def compute_with_empty(x, u):
    result = torch.empty_like(x)
    result[..., :2] = u
    result[..., 2] = -9.81
    return result


def build_mass_matrix(x):
    return torch.diag_embed(2 + x.cos()) + x[..., :, None] * x[..., None, :]


class RigidBody(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inertia", MATRIX @ MATRIX.T + torch.eye(3))
        self.register_buffer("damping", torch.tensor(0.25))
        self.actuators = nn.Linear(2, 3).double().requires_grad_(False)

    def forward(self, x, u):
        torque = self.actuators(u) - torch.linalg.cross(x, x @ self.inertia) - math.sqrt(self.damping * 2) * x
        return torque @ self.inertia.inverse() if self.damping > 0 else torque


FUNCTIONS = {
    "unicycle": compute_unicycle,
    "assignments": compute_with_assignments,
    "empty": compute_with_empty,
    "module": RigidBody(),
    "constant": lambda x, u: torch.tensor([0.0, 1.0, -9.81]).expand_as(x),
    "identity": lambda x, u: x,
    "unbind": lambda x, u: torch.stack(x.unbind(-1)[::-1]).T + torch.cat(x.split([1, 2], -1)[::-1], -1),
    "reorder": lambda x, u: x.flip(-1) * x.roll(1, -1) + x[:, [0, 0, 2]] + u.repeat(1, 2)[:, 1:],
    "pad": lambda x, u: functional.pad(u, (1, 0)) + functional.pad(u, (0, 1), value=2),
    "matmul": lambda x, u: (MATRIX @ x.unsqueeze(-1)).squeeze(-1) + u @ MATRIX[:2] + (x @ MATRIX[0])[:, None],
    "einsum": lambda x, u: torch.einsum("...i,ij,...j,...k->...k", x, MATRIX, x, x),
    "reductions": lambda x, u: torch.stack([x.sum(-1) * u.mean(-1), x.prod(1), x.max(-1).values - u.amin(1)], -1),
    "norms": lambda x, u: x * x.norm(dim=-1, keepdim=True) + torch.linalg.norm(u, 1, -1)[:, None],
    "normalize": lambda x, u: functional.normalize(x, dim=-1) + x.softmax(-1) + x.cumsum(-1),
    "logic": lambda x, u: torch.where((x > 0) & ~(x >= 1) | (u[:, :1] < 0) ^ (x != 0), x, 2.0) + (x <= 0).double(),
    "any": lambda x, u: x * (u > 0).any(-1, keepdim=True) + torch.logical_and(x, (u > 0).all(-1, keepdim=True)),
    "casts": lambda x, u: x * (3 * x).long() + x.bool() + ((x > 0) + (x > 1)),
    "solve": lambda x, u: torch.linalg.solve(build_mass_matrix(x), x),
    "pivoting": lambda x, u: torch.linalg.solve(torch.diag_embed(x).flip(-1), x.sin()[..., None])[..., 0],
    "inverse": lambda x, u: torch.linalg.inv(MATRIX * x[:, None]).sum(-1) * torch.det(build_mass_matrix(x))[:, None],
    "cholesky": lambda x, u: torch.cholesky_solve(x[..., None], torch.linalg.cholesky(build_mass_matrix(x)))[..., 0],
    "triangular": lambda x, u: torch.linalg.solve_triangular(build_mass_matrix(x), x[..., None], upper=True)[..., 0],
    "unitriangular": lambda x, u: torch.linalg.solve_triangular(MATRIX, x, upper=False, left=False, unitriangular=True),
    "scatter": lambda x, u: x.scatter(1, INDICES.expand_as(u), u) + x.scatter(1, INDICES.expand_as(u), 2),
    "vmap": torch.vmap(lambda x, u: MATRIX @ x * u[0]),
    "gradient": torch.vmap(torch.func.grad(lambda x, u: (x.sigmoid() * x[0]).sum() * u[1])),
    "decomposed": lambda x, u: functional.silu(x) + torch.lerp(x, x.exp(), 0.3) + torch.addcmul(x, x, x).deg2rad(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    assert_trace_matches(FUNCTIONS[name])


UNARY = [
    *(getattr(torch, name) for name in ("sin", "cos", "tan", "atan", "tanh", "asinh", "abs", "sign", "sigmoid")),
    *(getattr(torch, name) for name in ("relu", "neg", "square", "floor", "ceil", "round", "trunc")),
    *(getattr(functional, name) for name in ("softplus", "elu", "leaky_relu", "hardtanh")),
    *(lambda x, op=op: op(0.9 * x.sin()) for op in (torch.asin, torch.acos, torch.atanh, torch.exp, torch.expm1)),
    *(lambda x, op=op: op(0.9 * x.sin()) for op in (torch.sinh, torch.cosh, torch.log1p, torch.exp2)),
    *(lambda x, op=op: op(2 + x * x) for op in (torch.log, torch.log2, torch.log10, torch.sqrt, torch.rsqrt)),
    *(lambda x, op=op: op(2 + x * x) for op in (torch.acosh, torch.reciprocal, lambda x: x**-2, lambda x: x**1.3)),
    lambda x: 1 - 2 ** x.cos() + x**3,
    lambda x: x.clamp(-0.5, 0.7) + x.clamp(min=0.1) + x.clamp_max(0.2) + x.clip(-math.inf, 1),
    lambda x: (x + math.pi) % (2 * math.pi) + x.fmod(0.7) + x.div(0.37, rounding_mode="floor"),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.minimum, torch.max),
    lambda a, b: a / (2 + b.sin()),
    lambda a, b: (2 + a.sin()) ** b.cos(),
    lambda a, b: torch.atan2(a, b - 0.123) + torch.hypot(a, 2 + b.sin()),
    lambda a, b: torch.where(a < 0.321, a, b) + a.clamp(b - 0.4, b + 0.3),
]


def test_every_elementwise_operation():
    for function in UNARY:
        assert_trace_matches(lambda x, u, function=function: function(x), 2 * POINTS[:, :1], state_dim=1)
    for function in BINARY:
        assert_trace_matches(function, 2 * POINTS[:, :2], state_dim=1)


RANDOM_FUNCTIONS = st.recursive(
    st.sampled_from([lambda x, u: x, lambda x, u: x.flip(-1), lambda x, u: u, lambda x, u: x @ MATRIX[:2, :2]]),
    lambda inner: (
        st.builds(lambda op, a: lambda x, u: op(a(x, u)), st.sampled_from(UNARY), inner)
        | st.builds(lambda op, a, b: lambda x, u: op(a(x, u), b(x, u)), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=6,
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(RANDOM_FUNCTIONS)
def test_random_function(function):
    assert_trace_matches(function, POINTS[:, :4], state_dim=2)


CONVENTIONS = {
    "abs": lambda x, u: x.abs(),
    "sign": lambda x, u: x.sign(),
    "relu": lambda x, u: x.relu(),
    "clamp": lambda x, u: x.clamp(0, 1),
    "clamp to tensor": lambda x, u: x.clamp(min=u),
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "where": lambda x, u: torch.where(x > u, x, 2 * u),
    "power": lambda x, u: x.abs() ** 1.5 + u**0,
    "sigmoid": lambda x, u: torch.sigmoid(1e4 * x),
    "norm": lambda x, u: torch.cat([x, u], -1).norm(dim=-1, keepdim=True),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_ties_and_nonfinite_values_follow_torch(name):
    values = torch.tensor([-1, 0, 1, math.nan, math.inf, -math.inf], dtype=torch.float64)
    assert_trace_matches(CONVENTIONS[name], torch.cartesian_prod(values[:3], values[:3]), state_dim=1)
    assert_trace_matches(CONVENTIONS[name], torch.cartesian_prod(values, values), state_dim=1, check_jacobian=False)


def test_expression_is_minimal_and_sparse():
    expression = assert_trace_matches(compute_unicycle)
    assert [node.operation for node in expression.nodes[5:]] == ["cos", "mul", "sin", "mul"]
    assert trace_physics(lambda x: x @ torch.eye(3).roll(1, 0), 3, 0).find_dependencies() == ({1}, {2}, {0})


def test_float32_constants_and_buffers():
    def compute_in_float32(x, u):
        result = torch.zeros(len(x), 3)
        result[:, [0, 1]] = u
        return result + x @ MATRIX.float() + x.float() @ MATRIX

    expected = functional.pad(POINTS[:, 3:], (0, 1)) + POINTS[:, :3] @ (MATRIX.float() + MATRIX)
    assert_close(evaluate_expression(trace_physics(compute_in_float32, 3, 2), POINTS), expected)


@pytest.mark.parametrize(
    "function", [torch.tanh, nn.Tanh(), lambda x: x.tanh(), lambda x, u: torch.cat([x, u], -1).tanh()]
)
def test_signatures_without_controls(function):
    with torch.inference_mode():
        expression = trace_physics(function, 5, 0)
    assert_close(evaluate_expression(expression, POINTS), POINTS.tanh())


PARAMETER = nn.Parameter(torch.ones(3))
UNTRACEABLE = [
    ("__bool__.*torch.where", lambda x, u: x if x[0, 0] > 0 else -x),
    ("__float__", lambda x, u: x * math.sin(x[0, 0])),
    ("item", lambda x, u: x * u[0, 0].item()),
    ("__array__", lambda x, u: np.sin(x)),
    ("numpy", lambda x, u: torch.from_numpy(x.detach().numpy())),
    ("torch.stack", lambda x, u: torch.tensor([[a, b, c] for a, b, c in x])),
    ("randn_like, which is random", lambda x, u: x + torch.randn_like(x)),
    ("is random", lambda x, u: functional.dropout(x)),
    ("random or has state", lambda x, u: x + 1e-9 * random.random()),
    ("another sample", lambda x, u: x - x.mean(0)),
    ("another sample", lambda x, u: x / x.norm()),
    ("treat all samples alike", lambda x, u: x / len(x)),
    ("trainable", lambda x, u: x * PARAMETER.exp()),
    ("trainable", lambda x, u: PARAMETER.expand_as(x)),
    (r"got \[7, 2\]", lambda x, u: u),
    (r"got \[3, 7\]", lambda x, u: torch.stack(x.unbind(-1))),
    ("got list", lambda x, u: [x[..., 0]] * 3),
    ("calls lgamma", lambda x, u: x.lgamma()),
    ("calls sort", lambda x, u: x.sort(-1).values),
    ("calls index with an index or a mask", lambda x, u: x[x > 0]),
    ("an index or a pivot", lambda x, u: x * x.max(-1, keepdim=True).indices),
    ("never assigned", lambda x, u: torch.empty_like(x)),
    ("fails on inputs of shapes", lambda x: x),
    ("the limit is", lambda x, u: (x.repeat(1, 200) @ torch.ones(600, 600))[:, :3]),
]


@pytest.mark.parametrize(("message", "function"), UNTRACEABLE)
def test_untraceable_function_names_cause(message, function):
    with pytest.raises(UnsupportedModel, match=message):
        trace_physics(function, 3, 2)
