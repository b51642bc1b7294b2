"""The fit of coefficients: its C++ kernel against its definition in torch, and both against a converged fit."""

from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fe_fast
from fe_fast.models import estimation
from fe_fast.models.estimation import StoppingRule, estimate_coefficients

from .backends import CPP
from .compare import assert_near
from .families import FIXTURES, build_small_model

pytestmark = pytest.mark.filterwarnings("ignore::fe_fast.GapWarning")

MODEL_BUILDERS = {
    "plain": build_small_model,
    "per_dim": lambda: build_small_model(control_dim=1, per_dim=True, control_history=2),
    "step": lambda: build_small_model(mix="step", control_dim=2),
    "angles": lambda: build_small_model(
        angles=(0,), learned=(1,), physics=lambda x, u: x.flip(-1) * x.new_tensor([9, 0])
    ),
    "context": lambda: fe_fast.ContextODE(2, 1, hidden=(16,)),
}


def build_model(kind):
    torch.manual_seed(0)
    model = MODEL_BUILDERS[kind]().double().requires_grad_(False)
    model.prior.fit_samples(model.prior.mean + 0.5 * torch.randn(20, *model.prior.mean.shape), 0.1)
    model.scaling.gain.copy_(torch.tensor([0.7, 1.6]))
    model.calibration.process_variance.fill_(1e-6)
    model.calibration.time_scale, model.calibration.max_step, model.calibration.is_trained = 0.9, 0.06, True
    return model


def simulate_run(model, coefficients, point_count, mean_dt, measurement_noise, process_noise):
    """With uneven steps, a gap in a long run, and an outlier."""
    times = (mean_dt * (0.5 + torch.rand(point_count).double())).cumsum(0)
    controls = torch.randn(point_count, model.control_dim).double() if model.control_dim else None
    states = model.rollout(torch.randn(2).double(), times, coefficients, controls)
    states += measurement_noise * torch.randn_like(states) + process_noise * torch.randn_like(states).cumsum(0)
    if point_count > 30:
        times[20:] += 5
        states[25] += 0.3
    return model.scaling.wrap_angles(states), times, controls


def simulate_data(model, systems, mean_dt):
    """Each of `systems` is its runs' point counts, its measurement noise and its process noise."""
    runs = []
    for point_counts, *noises in systems:
        coefficients = model.prior.apply_offsets(model.prior.mean, torch.randn(model.prior.mean.numel()).double())
        runs.append([simulate_run(model, coefficients, count, mean_dt, *noises) for count in point_counts])
    states, times, controls = ([[run[index] for run in system] for system in runs] for index in range(3))
    return model.scale_trajectories(model.read_trajectories(states, times, controls if model.control_dim else None))


def estimate_in_torch(*arguments):
    with mock.patch.object(estimation, "run_estimation_kernel", return_value=None):
        return estimate_coefficients(*arguments)


def assert_kernel_matches_torch(model, data, is_precise=True):
    expected = estimate_in_torch(model, data, is_precise)
    for backend in CPP:
        with backend.active(), fe_fast.trace_dispatch() as calls:
            actual = estimate_coefficients(model, data, is_precise)
        assert len(calls) == 1
        for actual_field, expected_field in zip(actual, expected, strict=True):
            assert_near(actual_field, expected_field, 1e-7)


SYSTEMS = st.tuples(
    st.lists(st.integers(2, 60), min_size=1, max_size=2), st.sampled_from([0, 0.02]), st.sampled_from([0, 0.01])
)


@pytest.mark.parametrize("kind", MODEL_BUILDERS)
@settings(max_examples=3)
@given(st.lists(SYSTEMS, min_size=1, max_size=3), st.sampled_from([0.004, 0.03, 0.2]), st.booleans())
@example([([50, 3], 0.02, 0), ([40], 0, 0.01), ([12], 0, 0)], 0.04, True)
def test_cpp_kernel_matches_torch(kind, systems, mean_dt, is_precise):
    model = build_model(kind)
    assert_kernel_matches_torch(model, simulate_data(model, systems, mean_dt), is_precise)


def test_cpp_kernel_matches_torch_for_system_without_steps():
    model = build_model("plain")
    data = simulate_data(model, [([20], 0.01, 0)] * 3, 0.05)
    assert_kernel_matches_torch(model, data.keep_steps(data.get_system_indices() != 1))


def test_cpp_kernel_matches_torch_for_rejected_steps():
    model = build_model("context")
    model.net.weight.mul_(8)
    data = simulate_data(model, [([20], 0.05, 0.05)] * 4, 0.1)
    model.prior.root.mul_(10)  # the candidates are now far from the systems
    model.prior.mean.add_(3)
    assert_kernel_matches_torch(model, data)
    with mock.patch.object(estimation, "DAMPING", 0.6):
        other_offsets = estimate_coefficients(model, data).offsets
    assert not torch.equal(other_offsets, estimate_coefficients(model, data).offsets)


def test_cpp_kernel_groups_are_independent(set_thread_count):
    set_thread_count(2)
    model = build_model("plain")
    data = simulate_data(model, [([60], 0.02, 0), ([45], 0, 0.01), ([3], 0, 0)], 0.04)
    repeated = data._replace(
        states=data.states.repeat(200, 1), dt=data.dt.repeat(200), system_sizes=data.system_sizes * 200
    )
    expected = estimate_coefficients(model, data).offsets.repeat(200, 1)
    assert_near(estimate_coefficients(model, repeated).offsets, expected, 1e-7)


@pytest.mark.parametrize("noise", [0, 0.02])
def test_stopping_rule_ends_near_converged_fit(noise, monkeypatch):
    """The distance is in standard deviations of the posterior, averaged over the directions."""
    model = fe_fast.FunctionEncoder.load(FIXTURES / "van_der_pol_2.safetensors").double().requires_grad_(False)
    times = 0.05 * torch.arange(100).double()
    field = fe_fast.demos.systems.van_der_pol(torch.linspace(0.3, 3, 12).double())
    states = fe_fast.demos.systems.simulate(field, 4 * torch.rand(12, 2).double() - 2, times)
    data = model.scale_trajectories(model.read_trajectories(states + noise * torch.randn_like(states), times, None))
    estimate = estimate_coefficients(model, data)
    monkeypatch.setattr(estimation, "LONG_RULE", StoppingRule(1e-9, 1e3))
    monkeypatch.setattr(estimation, "MAX_ITERATIONS", 50)
    converged = estimate_coefficients(model, data)
    distances = (
        ((estimate.offsets - converged.offsets)[:, None] @ converged.precision_root).square().mean((1, 2)).sqrt()
    )
    assert distances.max() < 0.5
