"""New systems whose states respond at other rates than those of all training systems."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fe_fast
from fe_fast.training.rate_groups import PRIOR_STD, find_rate_groups

from .families import build_small_model, train

DT = 0.1


def simulate_lags(rates, point_count):
    """dx = -rates (x - u) dt + 0.5 dW, exactly, for `rates` `[systems, d]`."""
    rates = torch.tensor(rates, dtype=torch.float64)
    controls = torch.randn(len(rates), point_count // 10, rates.shape[1]).double().repeat_interleave(10, dim=1)
    decay, states = (-rates * DT).exp(), [0 * rates]
    for control in controls[:, :-1].unbind(1):
        disturbance = 0.5 * ((1 - decay**2) / (2 * rates)).sqrt() * torch.randn_like(rates)
        states.append(control + decay * (states[-1] - control) + disturbance)
    return torch.stack(states, dim=1), DT * torch.arange(point_count).double(), controls


@pytest.mark.parametrize("per_dim", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_adapt_finds_rates_that_no_training_system_had(per_dim):
    model = build_small_model(state_dim=2, control_dim=2, n_basis=4, per_dim=per_dim)
    train(model, *simulate_lags([[2.5, 2.5], [3, 3], [3.5, 3.5]], 1500), steps=600)
    expected = [[1.0, 4.0], [4.0, 1.0]]
    coefficients = model.requires_grad_(False).adapt(*simulate_lags(expected, 1500))

    controls, distances = torch.randn(2, 1, 256, 2)
    x0 = (controls + 0.7 * distances).expand(2, -1, -1)
    x_next = model.rollout(x0, [0, DT], coefficients[:, None], controls[:, :, None], final_only=True)
    decay = ((x_next - controls) * (x0 - controls)).sum(1) / (x0 - controls).square().sum(1)
    torch.testing.assert_close(-decay.log() / DT, torch.tensor(expected), rtol=0.2, atol=0)


@given(st.sets(st.integers(0, 5), min_size=1), st.integers(1, 9))
def test_factors_leave_each_learned_state_nets_of_its_own(learned, net_count):
    model = fe_fast.FunctionEncoder(6, n_basis=net_count, hidden=(1,), learned=sorted(learned))
    factors = find_rate_groups(model, relative_error=1, system_count=1).draw_factors([0, 1], 8).flatten(0, 1)
    unaffected_counts = (factors == 1).all(0).sum(-1)
    assert (unaffected_counts[sorted(learned)] >= min(net_count, 2)).all()
    assert (factors != 1).any() == (len(learned) > 1 and net_count >= 4)


def test_covariance_is_that_of_randomly_scaled_groups():
    groups = find_rate_groups(fe_fast.FunctionEncoder(3, n_basis=7), relative_error=1, system_count=1)
    coefficients = torch.randn(4, 1, 7, dtype=torch.float64)
    changes = PRIOR_STD * torch.randn(20_000, 4, 3).double()[..., torch.arange(7) % 3] * coefficients[:, 0]
    torch.testing.assert_close(
        groups.compute_covariance(coefficients)[0], changes.flatten(0, 1).T.cov(), atol=0.02, rtol=0.05
    )


def test_clean_or_large_families_keep_their_own_directions():
    assert find_rate_groups(fe_fast.FunctionEncoder(2), relative_error=0.005, system_count=5) is None
    assert find_rate_groups(fe_fast.FunctionEncoder(2), relative_error=0.1, system_count=64) is None
