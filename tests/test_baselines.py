"""The no-change and linear ARX baselines."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from fe_fast.evaluation.baselines import fit_arx, predict_no_change


def simulate_arx(length, seed):
    """Two coupled third-order filters of one control, with an offset."""
    controls = np.random.default_rng(seed).standard_normal(length)
    first = lfilter([0, 0.5, -0.2, 0.3], [1, -0.9, 0.3, -0.1], controls)
    second = lfilter([0, 1.0], [1, -0.5, 0.2], first) + 4
    return torch.tensor(np.column_stack([first, second])), torch.tensor(controls[:, None])


@pytest.mark.parametrize("units", [(1.0, 1.0), (1e-6, 1e8)])
def test_arx_recovers_linear_system_in_any_units(units):
    units = torch.tensor(units, dtype=torch.float64)
    segments = [simulate_arx(length, seed) for seed, length in enumerate([60, 3, 40])]
    model = fit_arx([states * units for states, _ in segments], [controls[:-1] for _, controls in segments])
    states, controls = (values.unfold(0, 13, 5).mT for values in simulate_arx(50, seed=9))
    prediction = model.predict(states[:, :3] * units, 10, controls)
    torch.testing.assert_close(prediction / units, states[:, 2:], atol=1e-3, rtol=0)


def test_arx_without_controls_and_with_constant_state():
    phases = 0.3 * torch.arange(80.0)
    states = torch.stack([phases.sin(), torch.full_like(phases, 0.1)], dim=-1)
    prediction = fit_arx([states[:60]]).predict(states[60:63], 17)
    torch.testing.assert_close(prediction, states[62:].double(), atol=1e-3, rtol=0)


def test_arx_rejects_invalid_input():
    states, controls = simulate_arx(30, seed=0)
    with pytest.raises(ValueError, match="at least 4 points"):
        fit_arx([states[:3]])
    with pytest.raises(ValueError, match="finite"):
        fit_arx([states * torch.nan])
    model = fit_arx([states], [controls])
    with pytest.raises(ValueError, match="12 or more"):
        model.predict(states[:3], 10, controls[:10])
    with pytest.raises(ValueError, match="1 columns, got 0"):
        model.predict(states[:3], 10)


def test_no_change_repeats_initial_state():
    assert predict_no_change(torch.tensor([[1.0, 2.0]]), 2).tolist() == [[[1.0, 2.0]] * 3]
