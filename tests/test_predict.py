"""The standard deviations of `predict`, against closed forms and the float64 reference."""

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.testing import assert_close

import fe_fast
from fe_fast.models.calibration import IntervalFit, Noise
from fe_fast.models.uncertainty import compute_system_factors
from fe_fast.training.intervals import MIN_PERSISTENT_SHARE, _fit_system_terms, _raise_persistent_weights

from . import model_reference
from .model_reference import KINDS, UNICYCLE, build_model, compute_kinematics, draw_coefficients, randomize_units


@pytest.mark.parametrize("times", [[0, 0.1, 0.2, 0.3, 0.5, 1.0], [5, 7], [3]])
def test_linear_system_matches_closed_form(times):
    model = randomize_units(build_model("NeuralODE", d=1, m=0, physics=lambda x: -3 * x))
    model.net.weight.data.zero_()
    model.calibration.max_step = 0.01
    mean, std = model.predict([2.0], times)
    decay = torch.exp(-3 * (torch.tensor(times) - times[0]).double())[:, None]
    variance = model.measurement_noise**2 * (1 + decay**2) + model.process_noise**2 * (1 - decay**2) / 6
    assert_close(mean, 2 * decay, atol=1e-4, rtol=0)
    assert_close(std, variance.sqrt(), atol=0, rtol=2e-3)


@pytest.mark.slow_in_interpreter
@pytest.mark.parametrize(("kind", "options"), [*((kind, {}) for kind in KINDS), ("FunctionEncoder", {"per_dim": True})])
def test_matches_reference_jacobians(backend, kind, options):
    model = randomize_units(build_model(kind, physics=compute_kinematics, **UNICYCLE, **options))
    x0, controls, coefficients = torch.randn(4).double(), torch.randn(5, 2).double(), draw_coefficients(model)
    roots = [0.3 * torch.randn(*part.shape, part.shape[-1]).double() for part in coefficients]
    dt, process, measurement = 0.07, model.process_noise.double() ** 2, model.measurement_noise.double() ** 2

    def roll_out(x0, disturbances, *coefficients):
        """Half of each step's noise enters before it, and half after it."""
        field, states = model_reference.build_field(model, *coefficients, physics=compute_kinematics), [x0]
        for control, (before, after) in zip(controls, disturbances, strict=True):
            states.append(model_reference.take_step(field, states[-1] + before, control[None], dt, 1) + after)
        return torch.stack(states)

    inputs = x0, torch.zeros(5, 2, 4).double(), *(part.double() for part in coefficients)
    by_start, by_disturbances, *by_coefficients = jacobian(roll_out, inputs, vectorize=True)
    variance = by_start.square() @ measurement + measurement + by_disturbances.square().sum((2, 3)) @ process * dt / 2
    for by_coefficient, root in zip(by_coefficients, roots, strict=True):
        variance = variance + torch.einsum("tdqk,qkn->tdqn", by_coefficient, root).square().sum((2, 3))
    expected = roll_out(*inputs), variance.sqrt()

    covariance = [root @ root.mT for root in roots]
    actual = model.to(backend.device).predict(x0, dt * torch.arange(6).double(), *coefficients, controls, *covariance)
    assert_close(actual, expected, atol=1e-5, rtol=1e-4, check_device=False)


@pytest.mark.parametrize("control_history", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_batch_matches_single_samples_and_rollout(kind, control_history):
    model = randomize_units(build_model(kind, control_history=control_history))
    x0, controls, coefficients = torch.randn(2, 3, 4), torch.randn(2, 1, 4, 2), draw_coefficients(model, 1, 3)
    times, past = [0, 0.1, 0.15, 0.4, 0.5], torch.randn(2, 2) if control_history else None
    covariance = [torch.rand(2, 3, *part.shape[-2:]).diag_embed() for part in coefficients]
    mean, std = model.predict(x0, times, *coefficients, controls, *covariance, past_controls=past)
    assert_close(mean, model.rollout(x0, times, *coefficients, controls, past_controls=past), atol=0, rtol=0)
    arguments = *(part[0, 2] for part in coefficients), controls[1, 0], *(part[1, 2] for part in covariance)
    assert_close(model.predict(x0[1, 2], times, *arguments, past_controls=past), (mean[1, 2], std[1, 2]))


@pytest.mark.parametrize("kind", KINDS)
def test_empty_batch_and_single_time(kind):
    model = randomize_units(build_model(kind))
    coefficients = draw_coefficients(model)
    assert model.predict(torch.randn(0, 4), [0, 1], *coefficients, torch.randn(1, 2))[1].shape == (0, 2, 4)
    assert model.predict(torch.randn(3, 4), [0], *coefficients, torch.randn(0, 2))[1].shape == (3, 1, 4)


def test_nan_sample_isolation():
    model = randomize_units(build_model("FunctionEncoder", m=0))
    x0, (coefficients,) = torch.randn(2, 4), draw_coefficients(model)
    x0[0, 1] = torch.nan
    _, std = model.predict(x0, [0, 0.1, 0.2], coefficients)
    assert std[0, 1:].isnan().all()
    assert_close(std[1], model.predict(x0[1], [0, 0.1, 0.2], coefficients)[1])


def test_std_gradient_matches_finite_differences():
    model = randomize_units(build_model("FunctionEncoder", d=2, m=1)).double()
    model.calibration.set_noise(Noise(torch.ones(2), torch.zeros(2)))  # the first standard deviation is then 0
    (coefficients,), covariance = draw_coefficients(model), torch.eye(3)[None]

    def compute_std(controls):
        return model.predict([0.3, -0.2], [0, 0.05, 0.1], coefficients, controls, covariance)[1]

    assert torch.autograd.gradcheck(compute_std, torch.randn(2, 1).double().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        (torch.eye(3), r"covariance must have shape \[..., 1, 3, 3\]"),
        (torch.eye(3).expand(5, 1, 3, 3), r"covariance \[5\]"),
        (torch.full((1, 3, 3), torch.nan), "must be finite, got 9"),
        (-torch.eye(3)[None], "positive semidefinite"),
        (torch.ones(1, 3, 3).tril(), "symmetric"),
    ],
)
def test_invalid_covariance_is_refused(covariance, message):
    model = randomize_units(build_model("FunctionEncoder", m=0))
    with pytest.raises(ValueError, match=message):
        model.predict(torch.randn(2, 4), [0, 1], *draw_coefficients(model), covariance=covariance)


def test_model_without_noise_estimate_is_refused():
    with pytest.raises(ValueError, match=r"call fe_fast\.train"):
        fe_fast.NeuralODE([2, 4, 2]).predict([0, 0], [0, 1])


def simulate_decay(rates, noise_levels, point_count):
    """dx = -rate x dt + noise dW at 10 Hz by the exact transition density, `[S, T, 1]`."""
    decay, states = torch.exp(-0.1 * rates), [noise_levels / (2 * rates).sqrt() * torch.randn_like(rates)]
    for _ in range(point_count - 1):
        states.append(
            decay * states[-1] + noise_levels * ((1 - decay**2) / (2 * rates)).sqrt() * torch.randn_like(rates)
        )
    return torch.stack(states, dim=1)[..., None]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_trained_intervals_cover_unseen_system(kind):
    times, rates = 0.1 * torch.arange(600).double(), torch.linspace(1, 5, 8)
    rates = torch.full((8,), 3.0) if kind == "NeuralODE" else rates
    model = build_model(kind, d=1, m=0)
    fe_fast.train(model, simulate_decay(rates, 1, 600), times, progress=False, steps=1000, loss="integral")
    recording, runs = simulate_decay(torch.tensor([3.0]), 1, 300)[0], simulate_decay(torch.full((1500,), 3.0), 1, 21)
    arguments = {}
    if kind != "NeuralODE":
        estimate = model.adapt(recording, times[:300], return_covariance=True)
        arguments = dict(zip(["coefficients", "covariance"], estimate, strict=True))
    mean, std = model.predict(runs[:, 0], times[:21], **arguments)
    coverage = ((runs - mean).abs() <= 1.96 * std).double().mean((0, 2))[1:]
    assert coverage.min() >= 0.9 and coverage.max() <= 0.98


def test_persistent_weight_bounded_for_decaying_source():
    """In a stable system the rate's error vanishes at long horizons, which must not make its weight grow."""
    variances = torch.tensor([[[0, 1, 0.5, 0.25]], [[0, 1, 1, 1e-20]]]).double()
    weights = _raise_persistent_weights(torch.tensor([1, 1, 0, 0]).double(), variances, torch.tensor([0, 9]))
    assert_close(weights, torch.tensor([1, 1, MIN_PERSISTENT_SHARE, 4 * MIN_PERSISTENT_SHARE]).double())


def test_system_factors_follow_coefficients_only_if_predictive():
    coefficients, systems = torch.linspace(-1, 1, 9).double().view(9, 1, 1), torch.arange(9).repeat_interleave(20)
    levels = torch.stack([coefficients.flatten(), 0.5 * (-1.0) ** torch.arange(9)], dim=-1).exp()
    terms = _fit_system_terms(levels[systems], systems, coefficients.flatten(1))
    factors = compute_system_factors(terms, torch.tensor([-0.5, 1, 50]).double().view(3, 1, 1))
    assert_close(factors.log(), torch.tensor([[-0.5, 0], [1, 0], [1, 0]]).double(), atol=0.04, rtol=0)


@pytest.mark.parametrize("corrupt", [lambda state: state[:-1], lambda state: state.index_fill(0, torch.tensor(9), -1)])
def test_invalid_interval_fit_is_refused(corrupt):
    model = build_model("NeuralODE")
    model.calibration.interval_fit = IntervalFit.make_default(4)
    state = model.state_dict()
    model.load_state_dict(state)
    with pytest.raises(ValueError, match="interval_fit must"):
        model.load_state_dict(state | {"calibration._extra_state": corrupt(state["calibration._extra_state"])})
