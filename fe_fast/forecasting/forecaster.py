"""Continues a run: each of the model's steps gets the residual that the residual model predicts for it."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from ..data.arrays import as_tensor, as_vectors, check_controls_presence
from ..data.interpolation import GRID_TOLERANCE, interpolate_states
from ..models.inference import read_times
from ..ops.rollout import validate_controls
from ..ops.validation import broadcast, make_shape_error
from .residual_model import LAG_COUNT, ResidualModel
from .system import GridControls, Run, System

MAX_STEP_COUNT = 100_000


class Forecaster:
    """From `fit_forecaster`. It has its own copy of the model, so later training does not affect it."""

    def __init__(self, system: System, residual_model: ResidualModel) -> None:
        self.system, self.residual_model = system, residual_model

    @property
    def coefficients(self) -> Tensor:
        """The system's, `[q, k]`."""
        return self.system.coefficients

    @property
    def sample_interval(self) -> float:
        """The step of the residual model, in the data's time unit."""
        return self.system.sample_interval

    @property
    def history_duration(self) -> float:
        """How much of the time before the last measurement `rollout` uses."""
        model = self.system.model
        return LAG_COUNT * self.sample_interval + model.structure.control_history * model.sample_interval

    def rollout(self, states: Any, times: Any, controls: Any = None) -> Tensor:
        """Continues a run, and returns its states from the last measurement on, `[..., T - P + 1, d]`.

        Args:
            states: `[..., P, d]`, measured at the first P times.
            times: `[..., T]`, past and future. They must not decrease.
            controls: `[..., T - 1, m]` or `[..., T, m]`, past and future.
        """
        system, states = self.system, as_tensor("states", states)
        dtype = torch.float64 if states.dtype is torch.float64 else system.model.net.weight.dtype
        run, batch = self._read_run(states, times, controls)
        last_row = run.states.shape[-2] - 1
        x0, future_times = run.states[..., -1, :].expand(*batch, -1), run.times[..., last_row:]
        step_count = 0 if 0 in batch else self._count_steps(float(future_times.max()))
        if step_count == 0:
            return x0[..., None, :].expand(*batch, future_times.shape[-1], -1).to(dtype, copy=True)

        grid = self.sample_interval * torch.arange(step_count + 1).to(future_times)
        batch_grid = grid.expand(*future_times.shape[:-1], -1)
        grid_controls = system.average_controls(run, batch_grid)
        past_grid = self.sample_interval * torch.arange(-LAG_COUNT, 1).to(grid).expand(*future_times.shape[:-1], -1)
        corrected = self._take_steps(x0, system.compute_residuals(run, past_grid), grid, grid_controls)
        tolerance = GRID_TOLERANCE * self.sample_interval
        if future_times.shape[-1] == len(grid) and (future_times - grid).abs().max() <= tolerance:
            return corrected.to(dtype)

        # Only the correction is interpolated. The model itself runs at the caller's times, with the caller's controls.
        past_controls = None if grid_controls.past is None else grid_controls.past[..., 0, :, :]
        corrections = corrected - system.roll_out(x0, grid, grid_controls.values, past_controls)
        future_controls = None if run.controls is None else run.controls[..., last_row:, :]
        uncorrected = system.roll_out(x0, future_times, future_controls, past_controls)
        return (uncorrected + interpolate_states(corrections, batch_grid, future_times)).to(dtype)

    def _read_run(self, states: Tensor, times: Any, controls: Any) -> tuple[Run, tuple[int, ...]]:
        """The rows that `rollout` uses, with time 0 at the last measurement, and the batch shape."""
        model = self.system.model
        device = model.net.weight.device
        check_controls_presence("controls", controls, model.control_dim)
        states, times = as_vectors("states", states, model.state_dim, device), read_times(model, times)
        point_count = times.shape[-1]
        if states.ndim < 2 or not 1 <= states.shape[-2] <= point_count:
            expected = f"[..., P, {model.state_dim}] with P from 1 to the {point_count} time points"
            raise make_shape_error("states", expected, states)
        if controls is not None:
            controls = as_vectors("controls", controls, model.control_dim, device)
            controls = validate_controls(controls, states, point_count - 1)
        dt = times.diff()
        for *_, row in (~dt.isfinite() | (dt < 0)).nonzero()[:1].tolist():
            raise ValueError(f"times: row {row + 1} is earlier than row {row}, or one of them is NaN or infinite")
        batch, _ = broadcast(("states", "times", "controls"), (states, times, controls), (2, 1, 2))

        times = times - times[..., states.shape[-2] - 1, None]
        is_before_history = times <= GRID_TOLERANCE * self.sample_interval - self.history_duration
        first_row = max(int(is_before_history.reshape(-1, point_count)[:, : states.shape[-2]].all(0).sum()) - 1, 0)

        def add_batch_axes(tensor: Tensor, core_ndim: int) -> Tensor:
            return tensor[(None,) * (len(batch) + core_ndim - tensor.ndim)]

        controls = None if controls is None else add_batch_axes(controls[..., first_row:, :], 2)
        states, times = add_batch_axes(states[..., first_row:, :], 2), add_batch_axes(times[..., first_row:], 1)
        return Run(states, times, controls), batch

    def _count_steps(self, duration: float) -> int:
        step_count = max(ceil(duration / self.sample_interval - GRID_TOLERANCE), int(duration > 0))
        if step_count > MAX_STEP_COUNT:
            raise ValueError(
                f"times span {step_count:,} of the forecaster's steps, and the limit is {MAX_STEP_COUNT:,}; "
                "they are probably in another unit than in training, such as ms instead of s"
            )
        return step_count

    def _take_steps(self, x0: Tensor, residuals: Tensor, grid: Tensor, controls: GridControls) -> Tensor:
        """The corrected states at the times of `grid` `[G + 1]`."""
        system, states, step_times = self.system, [x0], grid[:2]
        earlier_residuals = list(residuals.expand(*x0.shape[:-1], -1, -1).unbind(-2))
        absent = [None] * (len(grid) - 1)
        step_values = absent if controls.values is None else controls.values.unbind(-2)
        step_pasts = absent if controls.past is None else controls.past.unbind(-3)
        for values, past, regressors in zip(step_values, step_pasts, controls.regressors.unbind(-2), strict=True):
            x = states[-1]
            residual = self.residual_model.predict_residuals(system.build_inputs(x, regressors), earlier_residuals)
            states.append(system.take_step(x, step_times, values, past) + residual)
            earlier_residuals = [*earlier_residuals[1:], residual]
        return torch.stack(states, dim=-2)
