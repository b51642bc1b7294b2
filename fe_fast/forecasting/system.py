"""An adapted model's steps on a uniform grid, and their residuals. Everything is in the data's units."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.gaps import is_gap
from ..data.history import average_controls, average_past_controls
from ..data.interpolation import interpolate_states
from ..models.dynamics import Dynamics
from ..models.inference import roll_out
from ..models.scaling import STD_MULTIPLE


class Run(NamedTuple):
    """All fields have the same number of leading axes."""

    states: Tensor  # [..., P, d], measured at the first P times
    times: Tensor  # [..., T]
    controls: Tensor | None  # [..., T - 1, m]

    def get_measured_times(self) -> Tensor:
        return self.times[..., : self.states.shape[-2]]


class GridControls(NamedTuple):
    """A run's controls, averaged over each of G steps."""

    values: Tensor | None  # [..., G, m]
    past: Tensor | None  # [..., G, control_history, m]
    regressors: Tensor  # [..., G, 2 m]: the values, and their changes since the step before


class System(NamedTuple):
    """A model with one system's coefficients."""

    model: Dynamics
    coefficients: Tensor  # [q, k]
    sample_interval: float  # of the grid

    def roll_out(self, x0: Tensor, times: Tensor, controls: Tensor | None, past_controls: Any) -> Tensor:
        return roll_out(self.model, x0, times, self.coefficients, controls, past_controls)

    def take_step(self, x: Tensor, times: Tensor, controls: Tensor | None, past_controls: Any) -> Tensor:
        """From `times[..., 0]` to `times[..., 1]`, with `controls` `[..., m]`."""
        controls = None if controls is None else controls[..., None, :]
        return roll_out(self.model, x, times, self.coefficients, controls, past_controls, final_only=True)

    def average_controls(self, run: Run, grid: Tensor) -> GridControls:
        """`grid` `[..., G + 1]` has the leading axes of the run's times."""
        starts = grid[..., :-1]
        if run.controls is None:
            return GridControls(None, None, starts.new_empty(*starts.shape, 0))
        bounds = torch.cat([grid[..., :1] - self.sample_interval, grid], dim=-1)
        means = average_controls(run.controls, run.times, bounds[..., :-1], bounds[..., 1:], 0)
        values, past = means[..., 1:, :], self._average_past_controls(run, starts)
        return GridControls(values, past, torch.cat([values, means.diff(dim=-2)], dim=-1))

    def _average_past_controls(self, run: Run, starts: Tensor) -> Tensor | None:
        count = self.model.structure.control_history
        if not count or run.controls is None:
            return None
        return average_past_controls(run.controls, run.times, starts, count, self.model.sample_interval, 0)

    def compute_residuals(self, run: Run, grid: Tensor) -> Tensor:
        """`[..., G, d]`, for the steps of `grid`. They are 0 before the run, and up to the end of its last gap.

        The errors of the run's own steps are distributed over the grid. Interpolating the states would add errors.
        """
        times, x = run.get_measured_times(), run.states[..., :-1, :]
        if x.shape[-2] == 0:
            return x.new_zeros(*x.shape[:-2], grid.shape[-1] - 1, x.shape[-1])
        follows_last_gap = is_gap(times.diff(), self.model.time_scale).flip(-1).cumsum(-1).flip(-1) == 0
        step_times = pad(torch.where(follows_last_gap, times.diff(), 0)[..., None], (1, 0))
        controls = None if run.controls is None else run.controls[..., : x.shape[-2], :]
        x_next = self.take_step(x, step_times, controls, self._average_past_controls(run, times[..., :-1]))
        errors = self.model.scaling.wrap_angles(run.states[..., 1:, :] - x_next)
        sums = pad(torch.where(follows_last_gap[..., None], errors, 0).cumsum(-2), (0, 0, 1, 0))
        return interpolate_states(sums, times, grid).diff(dim=-2)

    def interpolate_inputs(self, run: Run, grid: Tensor) -> Tensor:
        """`build_inputs` for each step of `grid`."""
        states = self.model.scaling.unwrap_angles(run.states)
        x = interpolate_states(states, run.get_measured_times(), grid[..., :-1])
        return self.build_inputs(x, self.average_controls(run, grid).regressors)

    def build_inputs(self, x: Tensor, control_regressors: Tensor) -> Tensor:
        """The states that the nets see, with each angle as its sine and cosine, and then `control_regressors`."""
        plain_dims, angles = self._list_seen_dims()
        parts = [x if len(plain_dims) == x.shape[-1] else x[..., plain_dims]]
        if angles:
            parts += [x[..., angles].sin(), x[..., angles].cos()]
        return torch.cat([*parts, control_regressors.expand(*x.shape[:-1], -1)], dim=-1)

    def get_training_stds(self) -> Tensor:
        """Of the inputs, except the controls' changes."""
        (plain_dims, angles), stds = self._list_seen_dims(), self.model.scaling.scale / STD_MULTIPLE
        return stds[[*plain_dims, *angles, *angles, *range(self.model.state_dim, len(stds))]]

    def _list_seen_dims(self) -> tuple[list[int], list[int]]:
        """The states that are not angles, and the angles."""
        seen_dims = [dim for dim in range(self.model.state_dim) if dim not in self.model.structure.ignored]
        angles = self.model.scaling.angles
        return [dim for dim in seen_dims if dim not in angles], [dim for dim in seen_dims if dim in angles]
