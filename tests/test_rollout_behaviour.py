"""Rollout semantics: time grids, controls, empty batches, non-finite inputs and determinism."""

import pytest
import torch

import fe_fast

from .compare import Shape, assert_near, make_rollout_inputs

parametrize_mix = pytest.mark.parametrize("mix", ["field", "step"])


def make_problem(backend, batch, steps=3, **sizes):
    shape = Shape(**{"hidden": (9,), "k": 2} | sizes)
    inputs = {name: value for name, value in make_rollout_inputs(shape, batch, steps).items() if value is not None}
    inputs = {name: value.detach().to(backend.device) for name, value in inputs.items()}
    weight = inputs.pop("weight").requires_grad_()
    return shape.net(weight), inputs


@pytest.mark.parametrize(("start_time", "time_step"), [(1.7e9, 0.125), (1_700_000_000_000_000_000, 1)])
def test_unix_timestamps_with_float32_states(backend, start_time, time_step):
    net, inputs = make_problem(backend, (2,))
    time_dtype = torch.float64 if time_step < 1 else torch.int64
    relative_times = torch.tensor([0, 1, 3, 4], device=backend.device).to(time_dtype) * time_step
    expected = fe_fast.rollout(net, **inputs | {"times": relative_times})
    actual = fe_fast.rollout(net, **inputs | {"times": start_time + relative_times})
    assert torch.equal(actual, expected)


def test_time_reversal_round_trip(cpu_backend):
    net, inputs = make_problem(cpu_backend, (3,))
    states = fe_fast.rollout(net, **inputs | {"times": torch.tensor([0, 0.1, 0.1, 0])})
    assert torch.equal(states[:, 1], states[:, 2])
    assert_near(states[:, 3], inputs["x0"], 1e-6)


def test_zero_order_hold_ignores_extra_control_row(backend):
    net = fe_fast.GroupedMLP([2, 1], bias=False).to(backend.device)
    net.weight.data[0] = torch.tensor([0.0, 1.0])
    controls = torch.tensor([[1.0], [-3.0], [torch.nan]], device=backend.device)
    x0 = torch.zeros(1, device=backend.device)
    states = fe_fast.rollout(net, x0, [0, 1, 3], controls=controls)
    assert_near(states, torch.tensor([[0.0], [1.0], [-5.0]]), 1e-6)


@parametrize_mix
@pytest.mark.parametrize("substeps", [1, 2])
@pytest.mark.slow_in_interpreter
def test_final_only(backend, mix, substeps):
    net, inputs = make_problem(backend, (2,), steps=2)
    options = {"mix": mix, "substeps": substeps, "method": "midpoint"}
    expected = fe_fast.rollout(net, **inputs, **options)[:, -1]
    actual = fe_fast.rollout(net, **inputs, **options, final_only=True)
    (actual_grad,) = torch.autograd.grad(actual.sum(), net.weight)
    (expected_grad,) = torch.autograd.grad(expected.sum(), net.weight)
    assert_near(actual_grad, expected_grad, 1e-6)
    with torch.no_grad():
        assert torch.equal(fe_fast.rollout(net, **inputs, **options, final_only=True), expected)


@pytest.mark.parametrize("activation", ["tanh", "relu", "sigmoid", "silu", "gelu", "softplus"])
@pytest.mark.parametrize("batch", [3, 40])
def test_nan_sample_propagation_and_isolation(backend, monkeypatch, activation, batch):
    monkeypatch.setattr("fe_fast.kernels.candidates.MAX_REGISTER_BATCH", 4)
    net, inputs = make_problem(backend, (batch,), steps=1, activation=activation, m=1)

    def compute_outputs(controls):
        x0 = inputs["x0"].clone().requires_grad_()
        states = fe_fast.rollout(net, **inputs | {"x0": x0, "controls": controls}, method="midpoint")[:, -1]
        (grad_x0,) = torch.autograd.grad(states.sum(), x0)
        return torch.stack([states, grad_x0], dim=1)

    nan_controls = inputs["controls"].clone()
    nan_controls[1] = torch.nan
    expected = compute_outputs(inputs["controls"])
    actual = compute_outputs(nan_controls)
    finite_samples = torch.arange(batch) != 1
    assert actual[1, 0].isnan().all()
    assert torch.equal(actual[finite_samples], expected[finite_samples])


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, 3e38, 1e-42])
@pytest.mark.parametrize("batch", [1, 40])
def test_extreme_inputs_match_torch(backend, value, batch):
    net, x = fe_fast.GroupedMLP([3, 7, 2], 2), torch.randn(batch, 3)
    x[0, 1] = value
    expected = torch.stack([module(x) for module in net.to_modules()], -1)
    assert_near(net.to(backend.device)(x.to(backend.device)), expected, 1e-5)


@pytest.mark.parametrize("method", ["rk4", "tsit5"])
def test_empty_batches_and_single_time_points(backend, method):
    net, inputs = make_problem(backend, (0,))
    states = fe_fast.rollout(net, **inputs, method=method)
    assert states.shape == (0, 4, 2)
    assert not torch.autograd.grad(states.sum(), net.weight)[0].any()
    net, inputs = make_problem(backend, (2,), steps=0)
    assert torch.equal(fe_fast.rollout(net, **inputs, method=method), inputs["x0"][:, None])


@parametrize_mix
@pytest.mark.parametrize("batch", [1, 500])
def test_gradient_bitwise_determinism(cpu_backend, set_thread_count, mix, batch):
    set_thread_count(2)  # the default is 1 under xdist, which would skip the parallel reduction
    net, inputs = make_problem(cpu_backend, (batch,), steps=10, hidden=(64, 64), k=8)

    def compute_gradient():
        states = fe_fast.rollout(net, **inputs, mix=mix)
        return torch.autograd.grad(states.sum(), net.weight)[0]

    expected = compute_gradient()
    for _ in range(3):
        assert torch.equal(compute_gradient(), expected)
