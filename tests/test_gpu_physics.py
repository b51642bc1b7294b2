"""Known physics inside each GPU layout, against the reference with the same function in plain PyTorch."""

from functools import partial

import pytest
import torch

import fe_fast
from fe_fast.core.expression import OPERATIONS
from fe_fast.core.expression_builder import ExpressionBuilder
from fe_fast.kernels.candidates import MAX_PHYSICS_NODES

from . import reference
from .backends import pin_candidate, record_signatures
from .compare import ROLLOUT_GRAD_INPUTS, Shape, assert_matches, assert_near, check_sensitivities, make_rollout_inputs
from .test_gpu_kernels import PER_ROUND, REGISTER, RESIDENT, STREAMED, get_batch, parametrize_candidates

SHAPE = Shape(d=3, m=1, k=3, hidden=(9,), time_input="absolute", input_map=(1, "ignore", "sincos", 1, 1))


def compute_physics(inputs, gain=0.3):
    """Undefined where u is 0, as in a tile's padding. The square root is undefined where it is not selected."""
    t, x, y, z, u = inputs.unbind(-1)
    root = torch.where(u > -1, u + 1, 0).sqrt()
    return torch.stack(
        [
            root * x + gain * torch.atan2(y, 2 + z * z),
            (2 + t.sin()) ** z.tanh() - u.abs().log() * y.cos() / 8,
            (-x * x).exp() / (2 + y * y) + (u.floor() == 0) * z - (u <= 0.2) * x,
        ],
        -1,
    )


def build_physics(gain=0.3):
    builder = ExpressionBuilder(5)
    (t, x, y, z, u), apply = builder.inputs, builder.apply
    root = apply("where", u > -1, apply("sqrt", u + 1), 0)
    return builder.build(
        [
            root * x + gain * apply("atan2", y, 2 + z * z),
            (2 + apply("sin", t)) ** apply("tanh", z) - apply("log", abs(u)) * apply("cos", y) / 8,
            apply("exp", -x * x) / (2 + y * y) + apply("equal", apply("floor", u), 0) * z - (u <= 0.2) * x,
        ]
    )


def check_physics_rollout(shape, inputs, backend, physics, reference_physics, reference_options=None, **options):
    def op(weight, **arguments):
        return fe_fast.rollout(shape.net(weight), **arguments, **options, time_input=shape.time_input, physics=physics)

    def reference_op(weight, **arguments):
        arguments |= (reference_options or options) | {"physics": reference_physics}
        return reference.rollout(shape.reference_nets(weight), **arguments, time_input=shape.time_input)

    assert_matches(op, reference_op, inputs, ROLLOUT_GRAD_INPUTS, backend, torch.float32)


def test_physics_has_every_operation():
    assert {node.operation for node in build_physics().nodes} == set(OPERATIONS)


@parametrize_candidates([REGISTER, RESIDENT, STREAMED, PER_ROUND], quick=[REGISTER])
def test_values_and_gradients(triton_backend, candidate):
    inputs = make_rollout_inputs(SHAPE, (1,) if candidate == REGISTER else get_batch(candidate), 1)
    with pin_candidate(triton_backend, candidate):
        check_physics_rollout(SHAPE, inputs, triton_backend, build_physics(), compute_physics, method="midpoint")


@parametrize_candidates([REGISTER, RESIDENT, STREAMED, PER_ROUND], quick=[REGISTER])
def test_tangents(triton_backend, candidate):
    options = {"physics": build_physics(), "reference_options": {"physics": compute_physics, "method": "midpoint"}}
    with pin_candidate(triton_backend, candidate):
        check_sensitivities(SHAPE, (1,), triton_backend, torch.float32, n=2, method="midpoint", **options)


@pytest.mark.sanitized
@parametrize_candidates([REGISTER, RESIDENT, PER_ROUND], quick=[])
def test_adaptive_steps(triton_backend, candidate):
    """The interval is long, so some attempts are rejected. The backward pass reads their inputs as zeros."""
    inputs = make_rollout_inputs(SHAPE, (1,), 1) | {"times": torch.tensor([0, 1.0])}
    options = {"method": "tsit5", "rtol": 1e-5, "atol": 1e-5}
    with pin_candidate(triton_backend, candidate):
        check_physics_rollout(
            SHAPE, inputs, triton_backend, build_physics(), compute_physics, {"substeps": 32}, **options
        )
        options |= {"physics": build_physics(), "reference_options": {"physics": compute_physics, "substeps": 16}}
        check_sensitivities(SHAPE, (1,), triton_backend, torch.float32, n=1, steps=1, **options)


@pytest.mark.slow_in_interpreter
def test_one_kernel_serves_all_parameters(triton_backend):
    inputs = make_rollout_inputs(SHAPE, (1,), 1)
    arguments = {name: value for name, value in inputs.items() if name != "weight"} | {"time_input": "absolute"}
    first, second = (
        record_signatures(partial(fe_fast.rollout, SHAPE.net(), **arguments, physics=build_physics(gain)))
        for gain in (0.3, -7.0)
    )
    assert len(first) == 1 and first == second
    with pin_candidate(triton_backend, REGISTER):
        for gain in (0.3, -7.0):
            physics = build_physics(gain), partial(compute_physics, gain=gain)
            check_physics_rollout(SHAPE, inputs, triton_backend, *physics, method="euler")


@parametrize_candidates([REGISTER, RESIDENT], quick=[RESIDENT])
def test_physics_without_parameters_and_nan_isolation(triton_backend, candidate):
    """The outputs are an input, a constant and a square root, which is undefined in the second sample."""
    builder = ExpressionBuilder(3)
    physics = builder.build([builder.inputs[1], -1.0, builder.apply("sqrt", builder.inputs[2])])
    net = fe_fast.GroupedMLP([3, 3]).to(triton_backend.device).requires_grad_(False)
    net.weight.zero_()
    x0 = torch.tensor([[0, 2, 4], [0, 2, -4.0]], device=triton_backend.device)
    with pin_candidate(triton_backend, candidate):
        states = fe_fast.rollout(net, x0, [0, 0.5], method="euler", physics=physics, final_only=True)
    assert_near(states[0], torch.tensor([1, 1.5, 5]), 1e-6)
    assert states[1].isnan().tolist() == [False, False, True]


def test_physics_beyond_the_limit_is_refused(triton_backend):
    builder = ExpressionBuilder(1)
    value = builder.inputs[0]
    for _ in range(MAX_PHYSICS_NODES):
        value = builder.apply("sin", value)
    net = fe_fast.GroupedMLP([1, 1]).to(triton_backend.device)
    with pytest.raises(RuntimeError, match=f"up to {MAX_PHYSICS_NODES} nodes"):
        fe_fast.rollout(net, torch.ones(1, device=triton_backend.device), [0, 1], physics=builder.build([value]))
