"""Fits a forecaster to one system's recording."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ..data.gaps import cut_gaps
from ..data.interpolation import find_typical_step, make_uniform_grid
from ..data.trajectories import Trajectories, list_runs, nest_runs
from ..models.dynamics import Dynamics
from ..models.family import Family
from ..models.loading import Model, validate_trained_model
from ..ops.validation import make_shape_error
from .forecaster import Forecaster
from .residual_model import fit_residual_model
from .system import Run, System

STEPS_PER_TIME_SCALE = 16  # a recording with at least twice as many is fitted at a multiple of its step


@torch.no_grad()
def fit_forecaster(model: Model, states: Any, times: Any, controls: Any = None, coefficients: Any = None) -> Forecaster:
    """Adapts a trained model to one system's recording, and fits a linear model to the errors that remain.

    Args:
        states, times, controls: As for `adapt`: one run, or `[[run, run, ...]]` for several of the same system.
        coefficients: `[q, k]`, if the model has been adapted to the recording already.
    """
    validate_trained_model(model)
    data = cut_gaps(model.read_trajectories(states, times, controls), model.time_scale)
    if len(data.system_sizes) > 1:
        raise ValueError(
            f"states holds {len(data.system_sizes)} systems, and a forecaster is for one; "
            "pass several runs of one system as [[run, run]]"
        )
    if coefficients is None and isinstance(model, Family):
        coefficients = model.adapt(*nest_runs([data]))[0]
    coefficients = model.validate_coefficients(model.get_mean_coefficients() if coefficients is None else coefficients)
    if coefficients.ndim != 2:
        raise make_shape_error("coefficients", str(list(coefficients.shape[-2:])), coefficients)
    return fit_adapted_forecaster(deepcopy(model).requires_grad_(False), data, coefficients.clone())


def fit_adapted_forecaster(model: Dynamics, data: Trajectories, coefficients: Tensor) -> Forecaster:
    """`data` is one system's, in the data's units and without gaps. The forecaster refers to `model` itself."""
    runs = list_runs(data)
    max_duration = max(float(times[-1]) for times in runs.times)
    step = find_typical_step(data.dt)
    interval = step * max(int(min(model.time_scale / STEPS_PER_TIME_SCALE, max_duration) / step), 1)
    system, inputs, residuals = System(model, coefficients, interval), [], []
    for index, (states, times) in enumerate(zip(runs.states, runs.times, strict=True)):
        run = Run(states, times, None if runs.controls is None else runs.controls[index][:-1])
        grid = make_uniform_grid(times, interval)
        if len(grid) > 1:
            inputs.append(system.interpolate_inputs(run, grid))
            residuals.append(system.compute_residuals(run, grid))
    if not torch.cat(residuals).isfinite().all():
        raise FloatingPointError("the model diverges within one step of this recording; check the coefficients")
    return Forecaster(system, fit_residual_model(inputs, residuals, system.get_training_stds()))
