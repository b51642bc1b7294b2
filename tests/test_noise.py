"""Process and measurement noise, on dx = -rate (x - u) dt + noise dW, whose answers are known exactly."""

from math import exp, log, sqrt

import pytest
import torch

import fe_fast

from .families import build_small_model, train

DT, RATE = 0.1, 3
NOISES = [(1, 0), (0, 0.3), (0.5, 0.2)]


def simulate_lags(rates, process_noise, measurement_noise, point_count=2000):
    """Measurements and controls `[systems, T, 1]`, and the times."""
    rates = torch.as_tensor(rates, dtype=torch.float64)[:, None]
    controls = torch.randn(len(rates), point_count // 20, 1).double().repeat_interleave(20, dim=1)
    decay, states = (-rates * DT).exp(), [0 * rates]
    for control in controls[:, :-1].unbind(1):
        disturbance = process_noise * ((1 - decay**2) / (2 * rates)).sqrt() * torch.randn_like(rates)
        states.append(control + decay * (states[-1] - control) + disturbance)
    states = torch.stack(states, dim=1)
    return states + measurement_noise * torch.randn_like(states), DT * torch.arange(point_count).double(), controls


def get_rate(model, coefficients):
    """From a regression of the decay of x - u over one step, on states like those of the data."""
    u, distances = torch.randn(2, 128, 1, generator=torch.Generator().manual_seed(0))
    x = u + 0.6 * distances
    x_next = model.rollout(x, [0, DT], coefficients, u[:, None], final_only=True)
    return -log(((x_next - u) * (x - u)).sum() / (x - u).square().sum()) / DT


@pytest.fixture(
    scope="module",
    params=[NOISES[2], *(pytest.param(noises, marks=pytest.mark.slow) for noises in NOISES[:2])],
    ids=str,
)
def trained(request):
    model = build_small_model(state_dim=1, control_dim=1, n_basis=2, hidden=(8,))
    train(model, *simulate_lags(torch.linspace(1, 5, 8), *request.param), steps=300, learning_rate=0.03)
    return model.requires_grad_(False), request.param


def test_noise_is_estimated(trained):
    model, (process_noise, measurement_noise) = trained
    assert model.process_noise.item() == pytest.approx(process_noise, abs=0.1 + measurement_noise / 2)
    assert model.measurement_noise.item() == pytest.approx(measurement_noise, abs=0.03 + process_noise / 20)


def test_adapt_is_unbiased_and_its_covariance_is_calibrated(trained):
    model, noises = trained
    coefficients, covariance = model.adapt(*simulate_lags([RATE] * 24, *noises, 1000), return_covariance=True)
    rates = torch.tensor([get_rate(model, row) for row in coefficients])
    assert rates.mean() == pytest.approx(RATE, rel=0.07)
    samples = torch.distributions.MultivariateNormal(coefficients[:, 0], covariance[:, 0]).sample((4,))
    predicted_spread = (torch.tensor([[get_rate(model, row[None]) for row in draw] for draw in samples]) - rates).std()
    assert 0.5 < predicted_spread / rates.std() < 3


@pytest.mark.slow
def test_online_estimator_is_unbiased(trained):
    model, noises = trained
    states, _, controls = simulate_lags([RATE] * 24, *noises, 1000)
    estimator = model.online(model.prior.mean.expand(24, -1, -1), forgetting=1)
    for index in range(999):
        estimator.update(states[:, index], states[:, index + 1], DT, controls[:, index])
    assert get_rate(model, estimator.coefficients.mean(0)) == pytest.approx(RATE, rel=0.1)


@pytest.mark.parametrize("noises", NOISES, ids=str)
@pytest.mark.slow
def test_neural_ode_defaults_find_the_rate(noises):
    node = fe_fast.NeuralODE([2, 16, 1])
    train(node, *simulate_lags([RATE], *noises, 6000), steps=None)
    x, u = torch.tensor([[-0.4], [0.4]]), torch.tensor([[0.3], [-0.3]])
    decay = ((node.rollout(x, [0, DT], u[:, None], final_only=True) - u) / (x - u)).mean()
    assert exp(-1.1 * RATE * DT) < decay < exp(-0.9 * RATE * DT)


@pytest.mark.slow
def test_default_training_does_not_overfit_a_small_log():
    model = fe_fast.FunctionEncoder(1, 1)
    losses = train(model, *simulate_lags([2.5, 3.5], 1, 0, 160), steps=None)
    assert len(losses) < 2500
    states, times, controls = (values[0] if values.ndim > 1 else values for values in simulate_lags([RATE], 1, 0))
    coefficients = model.adapt(states[:300], times[:300], controls[:300])
    predictions = model.rollout(states[:-1], [0, DT], coefficients, controls[:-1, None], final_only=True)
    optimal_error = sqrt((1 - exp(-2 * RATE * DT)) / (2 * RATE))
    assert (predictions - states[1:]).square().mean().sqrt() < 1.1 * optimal_error


def simulate_uneven_lags(rates, dt):
    """`simulate_lags` with a process noise of 1, for the steps `dt` `[T - 1]`."""
    rates, times = torch.as_tensor(rates, dtype=torch.float64)[:, None], torch.cat([dt[:1] * 0, dt.cumsum(0)])
    controls = torch.randn(len(rates), int(times[-1]) // 2 + 1, 1).double()[:, times.long() // 2]
    states = [0 * rates]
    for control, step in zip(controls[:, :-1].unbind(1), dt, strict=True):
        decay = (-rates * step).exp()
        disturbance = ((1 - decay**2) / (2 * rates)).sqrt() * torch.randn_like(rates)
        states.append(control + decay * (states[-1] - control) + disturbance)
    return torch.stack(states, dim=1), times, controls


UNEVEN_STEPS = {
    "bursts": torch.tensor([1e-5, 1e-5, DT]).double().repeat(1000),
    "two rates": torch.cat([torch.full((2000,), 0.001), torch.full((1000,), DT)]).double(),
}


@pytest.fixture(scope="module", params=["bursts", pytest.param("two rates", marks=pytest.mark.slow)])
def unevenly_trained(request):
    model, dt = build_small_model(state_dim=1, control_dim=1, n_basis=2, hidden=(8,)), UNEVEN_STEPS[request.param]
    train(model, *simulate_uneven_lags(torch.linspace(1, 5, 8), dt), steps=200, learning_rate=0.03)
    return model.requires_grad_(False), dt


def test_training_on_mostly_tiny_steps(unevenly_trained):
    model, dt = unevenly_trained
    assert model.sample_interval == pytest.approx(DT)
    assert model.process_noise.item() == pytest.approx(1, abs=0.25)
    coefficients = model.adapt(*simulate_uneven_lags([RATE] * 16, dt))
    assert get_rate(model, coefficients.mean(0)) == pytest.approx(RATE, rel=0.1)


def test_occasional_tiny_steps_do_not_disturb_online_estimator(unevenly_trained):
    model, dt = unevenly_trained[0], torch.where(torch.arange(400) % 23 == 22, 1e-5, DT).double()
    states, _, controls = simulate_uneven_lags([RATE] * 16, dt)
    estimator = model.online(model.prior.mean.expand(16, -1, -1))
    for index, step in enumerate(dt):
        estimator.update(states[:, index], states[:, index + 1], step, controls[:, index])
    rates = torch.tensor([get_rate(model, row) for row in estimator.coefficients])
    assert (rates - RATE).square().mean().sqrt() < 0.8
