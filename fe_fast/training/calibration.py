"""Completes a model from its weights: its time scales, safe step, noise and prior."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.gaps import is_gap
from ..data.interpolation import find_typical_step
from ..data.trajectories import Trajectories
from ..models.calibration import Noise
from ..models.dynamics import Dynamics
from ..models.family import Family
from ..models.prediction_error import compute_errors, estimate_noise, limit_errors
from ..models.step_size import find_max_step
from .rate_groups import find_rate_groups
from .sampler import Sampler

WINDOW_COUNT, WINDOW_STEPS, PROBE_COUNT = 256, 4, 32
# The time scale is at least this many sample intervals, so that jitter makes no gaps in coarse data.
MIN_INTERVALS = 2.5
# The safe step is at least a sample interval, or the time scale, divided by these. Given ever shorter steps, the nets
# grow stiffer than the data can tell, and generalise worse.
MAX_SUBSTEPS, MAX_STEPS_PER_TIME_SCALE = 3, 30


class FitQuality(NamedTuple):
    relative_error: Tensor  # of short predictions, against predicting no change
    variance: Tensor  # [d], of their errors


@torch.no_grad()
def set_time_scales(model: Dynamics, data: Trajectories, is_rescaled: bool) -> None:
    """From a model's first training data, in the data's units. They are rounded as the scaled steps are."""
    calibration, scaling = model.calibration, model.scaling
    steps = (data.dt[data.dt > 0] / scaling.time).to(scaling.gain.dtype)
    time_scale = 1 if is_rescaled else scaling.measure_time_scale(data) / float(scaling.time)
    time_scale = max(min(time_scale, float(steps.sum())), MIN_INTERVALS * float(steps.median()))
    calibration.sample_interval = find_typical_step(steps[~is_gap(steps, time_scale)])
    calibration.time_scale = max(time_scale, MIN_INTERVALS * calibration.sample_interval)
    calibration.max_step = 1.5 * calibration.sample_interval


@torch.no_grad()
def calibrate_model(model: Dynamics, sampler: Sampler, coefficients: Tensor) -> FitQuality:
    """`coefficients` are those of the training systems, `[S, q, k]`."""
    calibration, batch = model.calibration, sampler.draw_batch(0, WINDOW_COUNT, WINDOW_STEPS)
    squared_errors = limit_errors(sampler.compute_errors(model, batch, coefficients)).square()
    squared_changes = compute_errors(model, batch.windows.states[:, :1], batch.windows).square()
    error, change = (squares.mean((1, 2)).sqrt().mean() for squares in (squared_errors, squared_changes))
    relative_error = (error / change).nan_to_num(1).clamp(max=1)

    if model.mix == "step":  # a discrete model, which is right for the step that it was trained with
        steps = sampler.data.dt[sampler.data.dt > 0]
        longest_step = float(steps.kthvalue(int(0.95 * len(steps)) + 1).values)
        calibration.max_step = min(longest_step, 1.5 * find_typical_step(steps))
    else:
        probes = slice(None, None, WINDOW_COUNT // PROBE_COUNT)
        states, _, controls = batch.windows
        controls = None if controls is None else controls[probes, 0]
        probe_coefficients = coefficients[batch.systems[probes]]
        max_step = find_max_step(model, states[probes, 0], controls, probe_coefficients, float(relative_error))
        min_step = min(sampler.step_size / MAX_SUBSTEPS, calibration.time_scale / MAX_STEPS_PER_TIME_SCALE)
        calibration.max_step = max(max_step, min_step)
    noise = estimate_noise(model, sampler.data, coefficients)
    calibration.interval_fit = None  # it was for other weights
    calibration.set_noise(Noise(noise.process[0], noise.measurement[0]))
    if isinstance(model, Family):
        groups = find_rate_groups(model, float(relative_error), len(coefficients))
        model.prior.fit_samples(coefficients, float(relative_error), groups and groups.compute_covariance(coefficients))
    return FitQuality(relative_error.cpu(), squared_errors.mean(1).sqrt().mean(0).square().cpu())
