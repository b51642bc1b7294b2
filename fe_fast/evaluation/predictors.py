"""Predicts windows of one system's recording, with a model, with its forecaster and with linear ARX."""

from math import ceil, nan, tau
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.history import average_controls, average_past_controls
from ..data.interpolation import GRID_TOLERANCE, find_typical_step, interpolate_states, make_uniform_grid
from ..data.trajectories import Segments, Trajectories, accumulate_times, list_runs
from ..forecasting.fit import fit_adapted_forecaster
from ..models.dynamics import Dynamics
from ..models.inference import roll_out
from ..models.loading import Model
from ..models.uncertainty import predict
from .baselines import ARX_ORDER, fit_arx

INTERVAL_PROBABILITY, INTERVAL_HALF_WIDTH = 0.95, 1.959964  # the latter in standard deviations


class Fit(NamedTuple):
    """What `adapt` found for one system. A `NeuralODE` has no covariance."""

    coefficients: Tensor  # [q, k]
    covariance: Tensor | None  # [q, k, k]


def has_noise_levels(model: Dynamics) -> bool:
    """False for a `NeuralODE` from version 0.1."""
    return bool(model.calibration.get_noise().get_variance(1).any())


def predict_states(model: Model, fit: Fit, x0: Tensor, times: Any, controls: Any, past_controls: Any) -> Any:
    """Returns the mean and the standard deviation, which is NaN for a model without noise levels."""
    if has_noise_levels(model):
        return predict(model, x0, times, fit.coefficients, controls, fit.covariance, past_controls)
    mean = roll_out(model, x0, times, fit.coefficients, controls, past_controls)
    return mean, torch.full_like(mean, nan)


def gather_past_controls(model: Model, system: Trajectories, starts: Tensor) -> Tensor | None:
    """Returns `[N, control_history, m]`: the mean control in each of the model's sample intervals before `starts`."""
    count = model.structure.control_history
    if not count or system.controls is None:
        return None
    times, first_rows = accumulate_times(system.dt), system.get_segment_bounds()[0][starts].repeat_interleave(count)
    return average_past_controls(system.controls, times, times[starts], count, model.sample_interval, first_rows)


def predict_with_forecaster(
    model: Model, fit: Fit, system: Trajectories, adaptation: Trajectories, starts: Tensor, horizon: int
) -> Tensor:
    """Fits a forecaster to `adaptation`, and returns `[N, horizon + 1, d]` for the windows of `system` at `starts`."""
    try:
        forecaster = fit_adapted_forecaster(model, adaptation, fit.coefficients)
    except FloatingPointError:  # scored as a divergence
        return system.states.new_full((len(starts), horizon + 1, model.state_dim), nan)
    windows, past_count = _gather_windows_with_history(system, starts, horizon, forecaster.history_duration)
    return forecaster.rollout(windows.states[:, : past_count + 1], accumulate_times(windows.dt), windows.controls)


def predict_arx(
    system: Trajectories, adaptation: Trajectories, starts: Tensor, horizon: int, angles: list[int]
) -> Tensor:
    """Fits ARX to `adaptation`, and returns `[N, horizon + 1, d]` for the windows of `system` at `starts`.

    ARX needs a uniform step, so it runs at the typical one. Uneven data is interpolated linearly to and from that grid.
    """
    system = _unwrap_segments(system, angles, adaptation.states[:, angles])
    runs = list_runs(adaptation._replace(states=system.states[: len(adaptation.dt)]))
    step = find_typical_step(adaptation.dt)
    grid_states, grid_controls = [], []
    for index, (states, times) in enumerate(zip(runs.states, runs.times, strict=True)):
        grid = make_uniform_grid(times, step)
        grid_states.append(interpolate_states(states, times, grid))
        if runs.controls is not None:
            grid_controls.append(average_controls(runs.controls[index][:-1], times, grid[:-1], grid[1:], 0))
    arx = fit_arx(grid_states, grid_controls or None)

    windows, past_count = _gather_windows_with_history(system, starts, horizon, (ARX_ORDER - 1) * step)
    times = accumulate_times(windows.dt)
    times = times - times[:, past_count, None]
    grid_count = max(ceil(float(times.max()) / step - GRID_TOLERANCE), 1)
    grid = step * torch.arange(1 - ARX_ORDER, grid_count + 1).to(times).expand(len(starts), -1)
    past = slice(past_count + 1)
    history = interpolate_states(windows.states[:, past], times[:, past], grid[:, :ARX_ORDER])
    controls = None
    if windows.controls is not None:
        controls = average_controls(windows.controls, times, grid[:, :-1], grid[:, 1:], 0)
    predictions = arx.predict(history, grid_count, controls).to(history)
    return interpolate_states(predictions, grid[:, ARX_ORDER - 1 :], times[:, past_count:])


def _gather_windows_with_history(
    system: Trajectories, starts: Tensor, horizon: int, duration: float
) -> tuple[Segments, int]:
    """Windows that begin `duration` or more before `starts`, and the number of rows that this adds.

    Rows before a window's segment repeat the segment's first.
    """
    times, first_rows = accumulate_times(system.dt), system.get_segment_bounds()[0][starts]
    earliest_rows = torch.searchsorted(times, times[starts] - (1 - GRID_TOLERANCE) * duration, right=True) - 1
    past_count = int((starts - earliest_rows.maximum(first_rows)).max())
    rows = starts[:, None] + torch.arange(-past_count, horizon + 1, device=starts.device)
    return system.gather_rows(rows.maximum(first_rows[:, None])), past_count


def _unwrap_segments(system: Trajectories, angles: list[int], reference: Tensor) -> Trajectories:
    """Makes angles continuous, with each segment starting within pi of the circular mean of `reference`."""
    center = torch.atan2(reference.sin().sum(0), reference.cos().sum(0))
    values, first_rows = system.states[:, angles], system.get_segment_bounds()[0]
    turns = (values.diff(dim=0, prepend=values[:1]) / tau).round().cumsum(0)
    turns += ((values[first_rows] - center) / tau).round() - turns[first_rows]
    states = system.states.clone()
    states[:, angles] = values - tau * turns
    return system._replace(states=states)
