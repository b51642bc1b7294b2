"""`control_history`: delays are times, and every entry point sees the same ones."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_fast
from fe_fast.data.history import append_history

from .compare import assert_near
from .families import build_small_model, train

DT, DELAY_STEPS = 0.1, 2
TIMES = DT * torch.arange(200).double()


def simulate_delayed_lags(rates):
    decay = (-torch.tensor(rates).double()[:, None] * DT).exp()
    controls = torch.randn(len(rates), len(TIMES), 1).double()
    states = [0 * decay]
    for index in range(len(TIMES) - 1):
        control = controls[:, max(index - DELAY_STEPS, 0)]
        states.append(control + decay * (states[-1] - control))
    return torch.stack(states, dim=1), TIMES, controls


@pytest.fixture(scope="module", params=["FunctionEncoder", "ContextODE"])
def model(request):
    torch.manual_seed(0)
    sizes = {"n_basis": 2} if request.param == "FunctionEncoder" else {"context_dim": 1}
    model = getattr(fe_fast, request.param)(1, 1, hidden=(16,), control_history=3, **sizes)
    train(model, *simulate_delayed_lags([1, 1.5, 2, 2.5, 3, 4]), steps=300, learning_rate=0.04)
    return model.requires_grad_(False)


@settings(max_examples=20)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 20))
def test_history_matches_reference(step_ticks, delay_ticks):
    controls = torch.randn(len(step_ticks), 2).double()
    signal = np.repeat(controls.numpy(), step_ticks, axis=0)
    expected = [
        np.concatenate(
            [signal[np.arange(end - size, end).clip(lag) - lag].mean(0) for lag in delay_ticks * np.arange(3)]
        )
        for size, end in zip(step_ticks, np.cumsum(step_ticks), strict=True)
    ]
    actual = append_history(controls, 0.01 * torch.tensor(step_ticks).double(), 2, 0.01 * delay_ticks)
    assert_near(actual, torch.tensor(np.array(expected)), 1e-9)


def test_delay_is_learned_in_every_entry_point(model, tmp_path):
    states, _, controls = simulate_delayed_lags([2.2])
    states, controls = states[0], controls[0]
    model.save(tmp_path / "model")
    estimator = type(model).load(tmp_path / "model").online()
    for index in range(100):
        estimator.update(states[index], states[index + 1], DT, controls[index])
    fits = model.adapt(states[:100], TIMES[:100], controls[:100])
    assert_near(model.adapt_pairs(states[:99], states[1:100], DT, controls[:99]), fits, 1e-4)
    for coefficients in fits, estimator.coefficients:
        prediction = model.rollout(
            states[150], TIMES[:50], coefficients, controls[150:], past_controls=controls[147:150]
        )
        assert_near(prediction, states[150:], 0.05)


def test_rollout_is_independent_of_output_grid(model):
    controls, past_controls = torch.randn(4, 3, 1), torch.randn(4, 3, 1)

    def roll_out(points_per_control):
        times = torch.linspace(0, 1.5, 3 * points_per_control + 1, dtype=torch.float64)
        held = controls.repeat_interleave(points_per_control, dim=1)
        return model.rollout([0.3], times, model.prior.mean, held, past_controls=past_controls)[:, ::points_per_control]

    assert_near(roll_out(1), roll_out(5), 1e-5)
    assert_near(roll_out(20), roll_out(5), 1e-3)


def test_invalid_arguments(model):
    x, controls = torch.randn(30, 1) / 4, torch.randn(30, 1)
    with pytest.raises(ValueError, match="needs the controls before each transition"):
        model.adapt_pairs(x, 0.9 * x, DT, controls)
    with pytest.raises(ValueError, match=r"past_controls must have shape \[..., 3, 1\], got \[2, 1\]"):
        model.rollout([0], TIMES[:30], model.prior.mean, controls, past_controls=controls[:2])
    with pytest.raises(ValueError, match="times must not decrease"):
        model.rollout([0], -TIMES[:30], model.prior.mean, controls)
    with pytest.raises(ValueError, match="0 without controls"):
        build_small_model(control_history=1)
