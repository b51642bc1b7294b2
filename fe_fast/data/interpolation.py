"""Uniform grids for uneven recordings, and states between the times at which they were measured."""

import torch
from torch import Tensor

from .trajectories import accumulate_times

GRID_TOLERANCE = 1e-3  # in steps


def interpolate_states(states: Tensor, times: Tensor, queries: Tensor) -> Tensor:
    """Interpolates `states` `[..., T, d]` linearly at `queries` `[..., P]`. Beyond its ends, they are constant."""
    upper = torch.searchsorted(times.contiguous(), queries.contiguous()).clamp(max=times.shape[-1] - 1)
    bounds = (upper - 1).clamp(min=0), upper
    start_times, end_times = (times.take_along_dim(rows, -1) for rows in bounds)
    fractions = ((queries - start_times) / (end_times - start_times)).nan_to_num(0).clamp(0, 1)
    start, end = (states.take_along_dim(rows[..., None], -2) for rows in bounds)
    return start.lerp(end, fractions[..., None])


def find_typical_step(dt: Tensor) -> float:
    """The median of `dt` `[N]` over time, not over rows, so that bursts of time stamps do not shorten it."""
    steps = dt.sort().values
    elapsed = accumulate_times(steps)[1:]
    return float(steps[torch.searchsorted(elapsed, elapsed[-1] / 2)])


def make_uniform_grid(times: Tensor, step: float) -> Tensor:
    """The multiples of `step` that lie within `times` `[T]`, which start at 0."""
    return step * torch.arange(int(times[-1] / step + GRID_TOLERANCE) + 1).to(times)
