"""The ops with `physics`, against the reference with the same function in plain PyTorch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_fast
from fe_fast.backends.pure_torch_expression import evaluate_expression
from fe_fast.core.expression_builder import ExpressionBuilder
from fe_fast.core.problem import VectorField
from fe_fast.ops.sensitivities import sensitivities

from . import backends, reference
from .compare import ROLLOUT_GRAD_INPUTS, Shape, assert_matches, assert_near, check_sensitivities, make_rollout_inputs
from .test_expression import draw_graphs

SHAPE = Shape(d=3, m=1, k=2, hidden=(9,), time_input="absolute", input_map=(1, "ignore", "ignore", "sincos", 1))
ADAPTIVE = {"method": "tsit5", "rtol": 1e-9, "atol": 1e-9}


@pytest.fixture(params=backends.CPU, ids=str)
def backend(request):
    with request.param.active():
        yield request.param


def compute_physics(inputs):
    t, x, y, heading, speed = inputs.unbind(-1)
    return torch.stack([speed * heading.cos(), speed * heading.sin() - x * y, (t - heading).tanh()], -1)


def build_physics():
    builder = ExpressionBuilder(5)
    t, x, y, heading, speed = builder.inputs
    apply = builder.apply
    return builder.build(
        [speed * apply("cos", heading), speed * apply("sin", heading) - x * y, apply("tanh", t - heading)]
    )


PHYSICS = build_physics()


@pytest.mark.parametrize("batch", [(), (53,)], ids=str)
@pytest.mark.parametrize("is_adaptive", [False, True])
def test_values_and_gradients(backend, batch, is_adaptive):
    options, substeps = (ADAPTIVE, 16) if is_adaptive else ({}, 1)

    def op(weight, **arguments):
        return fe_fast.rollout(SHAPE.net(weight), **arguments, **options, time_input="absolute", physics=PHYSICS)

    def reference_op(weight, **arguments):
        nets = SHAPE.reference_nets(weight)
        return reference.rollout(nets, **arguments, substeps=substeps, time_input="absolute", physics=compute_physics)

    inputs, scale = make_rollout_inputs(SHAPE, batch, 2), 1e4 if is_adaptive else 1
    for dtype in [torch.float64] if is_adaptive else backend.dtypes:
        assert_matches(op, reference_op, inputs, ROLLOUT_GRAD_INPUTS, backend, dtype, tolerance_scale=scale)


@pytest.mark.parametrize("batch", [(), (53,)], ids=str)
@pytest.mark.parametrize("seeded", [("x0", "coefficients", "controls"), ("coefficients",)], ids=str)
def test_tangents(backend, batch, seeded):
    options = {"seeded": seeded, "physics": PHYSICS, "reference_options": {"physics": compute_physics}}
    for dtype in backend.dtypes:
        check_sensitivities(SHAPE, batch, backend, dtype, **options)


@pytest.mark.slow
def test_adaptive_tangents(backend):
    options = {"physics": PHYSICS, "reference_options": {"physics": compute_physics, "substeps": 16}}
    check_sensitivities(SHAPE, (3,), backend, torch.float64, tolerance=1e-7, **options, **ADAPTIVE)


def test_multiple_shoot_with_max_step(backend):
    net, states, times, controls = SHAPE.net(), torch.randn(5, 3), torch.arange(5) / 4, torch.randn(4, 1)
    coefficients, options = torch.randn(1, 2), {"method": "rk4", "time_input": "absolute"}
    _, groups = fe_fast.multiple_shoot(
        net, states, times, coefficients=coefficients, controls=controls, physics=PHYSICS, max_step=0.1, **options
    )
    nets = SHAPE.reference_nets(net.weight)
    options |= {"substeps": 3, "physics": compute_physics}
    assert_near(groups[1], reference.rollout(nets, states[2], times[2:], coefficients, controls[2:], **options), 1e-5)


@pytest.mark.slow
def test_compile_fullgraph(backend):
    inputs, architecture = make_rollout_inputs(SHAPE, (3,), 2), SHAPE.net().architecture

    def op(weight, **arguments):
        return fe_fast.rollout(VectorField(architecture, weight), **arguments, time_input="absolute", physics=PHYSICS)

    def reference_op(weight, **arguments):
        nets = SHAPE.reference_nets(weight)
        return reference.rollout(nets, **arguments, time_input="absolute", physics=compute_physics)

    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, reference_op, inputs, ROLLOUT_GRAD_INPUTS, backend, torch.float32)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ('needs mix="field"', {"mix": "step"}),
        ("physics must be an Expression", {"physics": compute_physics}),
        ("physics must map 5 inputs .* got 2 inputs and 1 outputs", {"physics": ExpressionBuilder(2).build([1.0])}),
    ],
)
def test_invalid_physics(message, changes):
    inputs = make_rollout_inputs(SHAPE, (), 2)
    with pytest.raises((TypeError, ValueError), match=message):
        fe_fast.rollout(
            SHAPE.net(inputs.pop("weight")), **inputs, time_input="absolute", **{"physics": PHYSICS} | changes
        )


def step_physics(expression, x):
    """x + physics(x), and its Jacobian by tangents, from one Euler step with nets that are zero."""
    d = x.shape[-1]
    net = fe_fast.GroupedMLP([d, d], dtype=x.dtype)
    net.weight.data.zero_()
    options = {"method": "euler", "physics": expression, "final_only": True}
    _, jacobian = sensitivities(net, x, [0, 1], x0_tangents=torch.eye(d, dtype=x.dtype), **options)
    return fe_fast.rollout(net, x, [0, 1], **options), jacobian


@settings(max_examples=30)
@given(expression=draw_graphs(), batch=st.sampled_from([1, 33]))
def test_every_operation(backend, expression, batch):
    x = torch.randn(batch, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64).requires_grad_()

    def reference_op(x0):
        return x0 + evaluate_expression(expression, x0)

    states, jacobian = step_physics(expression, x)
    expected_states, expected_jacobian = reference.differentiate(reference_op, {"x0": x}, {"x0": torch.eye(3)})
    assert_near(states, expected_states, 1e-11)
    assert_near(jacobian, expected_jacobian, 1e-10)
    assert_near(torch.autograd.grad(states.sum(), x)[0], expected_jacobian.sum(-2), 1e-10)


def test_sine_and_cosine_of_any_argument(backend):
    builder = ExpressionBuilder(3)
    expression = builder.build([0.0, builder.apply("sin", builder.inputs[0]), builder.apply("cos", builder.inputs[0])])
    magnitudes = torch.cat([torch.logspace(-30, 30, 601), torch.arange(6000) * torch.pi / 2, torch.rand(999) * 8192])
    for dtype in backend.dtypes:
        angles = torch.cat([magnitudes, -magnitudes]).to(dtype)
        actual = step_physics(expression, torch.nn.functional.pad(angles[:, None], (0, 2)))[0][:, 1:]
        expected = torch.stack([angles.double().sin(), angles.double().cos()], -1)
        assert_near(actual, expected, torch.finfo(dtype).eps)
