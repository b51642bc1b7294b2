"""Models, training, shooting and `accelerate` on the GPU kernels, against the same calls in float64 on the CPU."""

from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch

import fe_fast
from fe_fast.backends import selection

from .compare import Shape, assert_near
from .families import TIMES, build_small_model, simulate_oscillators, train
from .foreign import Basis, Stepper, stack_outputs
from .test_torch_features import assert_compiles, compute_loss


@contextmanager
def assert_runs_on_triton(*ops):
    with fe_fast.trace_dispatch() as calls:
        yield
    assert {(call.op, call.backend) for call in calls} == {(op, "triton") for op in ops}


@pytest.fixture
def small_batches(monkeypatch):
    """The interpreter takes a second for each few windows."""
    for name in "objective.MIN_WINDOW_COUNT", "calibration.WINDOW_COUNT", "calibration.PROBE_COUNT":
        monkeypatch.setattr(f"fe_fast.training.{name}", 2)
    monkeypatch.setattr("fe_fast.training.objective.BATCH_STEPS", 0)
    monkeypatch.setattr("fe_fast.training.objective.NOISY_WINDOW_STEPS", 2)
    monkeypatch.setattr("fe_fast.models.step_size.CANDIDATE_STEPS", [0.25])


def simulate_runs():
    with fe_fast.use_backend("torch"):
        return simulate_oscillators()[:, 0]


@pytest.mark.parametrize("mix", ["field", "step"])
@pytest.mark.slow_in_interpreter
def test_train_adapt_and_predict(triton_backend, mix, small_batches):
    def run_job(model):
        losses = train(model, states, TIMES[:4], steps=1, learning_rate=1e-3)
        coefficients = model.adapt(states[0], TIMES[:4])
        updated = model.online(coefficients).update(states[1, 0], states[1, 1], 0.1)
        return torch.tensor(losses), coefficients, updated, model.rollout(states[0, 0], TIMES[:3], coefficients)

    states = simulate_runs()[:2, :4]
    with fe_fast.use_backend("torch"):
        expected = run_job(build_small_model(mix=mix).double())
    with assert_runs_on_triton("sensitivities", "rollout"):
        actual = run_job(build_small_model(mix=mix).to(triton_backend.device))
    for value, reference in zip(actual, expected, strict=True):
        assert_near(value, reference, 1e-3)


@pytest.mark.slow_in_interpreter
def test_neural_ode_trains_by_adaptive_shooting(triton_backend, small_batches):
    states, model = simulate_runs()[0, :3], fe_fast.NeuralODE([2, 8, 2])
    with fe_fast.use_backend("torch"):
        expected = train(deepcopy(model), states, TIMES[:3], steps=1, group_size=3)
    with pytest.MonkeyPatch.context() as patch, assert_runs_on_triton("rollout", "sensitivities"):
        patch.setattr(fe_fast.NeuralODE, "double", lambda model: model)  # on the CPU, training turns to float64
        actual = train(model.to(triton_backend.device), states, TIMES[:3], steps=1, group_size=3)
    assert actual[0] == pytest.approx(expected[0], rel=1e-3)
    assert actual[-1] < actual[0]


def test_adaptive_multiple_shooting(triton_backend):
    def compute_loss_and_gradient(net, states):
        loss, _ = fe_fast.multiple_shoot(net, states, TIMES[:4].to(states.device), rtol=1e-5)
        return loss, *torch.autograd.grad(loss, net.weight)

    net, states = fe_fast.GroupedMLP([2, 16, 2], input_map=3), simulate_runs()[0, :4]
    with fe_fast.use_backend("torch"):
        expected = compute_loss_and_gradient(deepcopy(net).double(), states)
    with assert_runs_on_triton("rollout"):
        actual = compute_loss_and_gradient(net.to(triton_backend.device), states.to(triton_backend.device).float())
    for value, reference in zip(actual, expected, strict=True):
        assert_near(value, reference, 1e-4)


def take_midpoint_step(net, x, dt):
    return dt[..., None] * net(x + dt[..., None] / 2 * net(x))


def test_accelerate(triton_backend):
    model = Basis(Stepper([2, 16, 2], take_midpoint_step) for _ in range(4))
    reference_model, inputs = deepcopy(model).double(), (torch.randn(4, 50, 2), torch.rand(4, 50))
    expected = stack_outputs(reference_model.nets, tuple(tensor.double() for tensor in inputs))
    fe_fast.accelerate(model.to(triton_backend.device))
    with assert_runs_on_triton("increments"):
        actual = model(tuple(tensor.to(triton_backend.device) for tensor in inputs))
    assert_near(actual, expected, 1e-5)
    actual.square().sum().backward()
    expected.square().sum().backward()
    for parameter, reference in zip(model.parameters(), reference_model.parameters(), strict=True):
        assert_near(parameter.grad, reference.grad, 1e-4)


@pytest.mark.slow_in_interpreter
def test_compiled_graph_runs_on_torch_if_no_kernel_passes(triton_backend, monkeypatch):
    """A registered op learns only when it runs that the check has turned it down."""
    monkeypatch.setattr(selection, "_get_compiled_backend", lambda *_: selection.TRITON)
    net = Shape(k=2, hidden=(5,)).net().to(triton_backend.device)
    with fe_fast.use_backend("auto"), selection.TRITON.override_selector(lambda *_: "no kernel passed"):
        assert_compiles(compute_loss, net, triton_backend.device, backend="aot_eager")


@pytest.mark.slow_in_interpreter
def test_compiled_graph_runs_per_round(triton_backend, monkeypatch):
    from fe_fast.kernels.candidates import IntegrationCandidate

    def roll_out(net, x):
        return fe_fast.rollout(net, x, x.new_tensor([0, 0.3]), x[:1, None], method="midpoint").square().sum()

    net = Shape(k=2, hidden=(5,)).net().to(triton_backend.device)
    with selection.TRITON.override_selector(lambda *_: IntegrationCandidate("resident", 32, 2, per_round=True)):
        assert_compiles(roll_out, net, triton_backend.device, backend="aot_eager")
