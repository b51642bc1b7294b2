"""Draws windows of a scaled recording at random, and predicts them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.history import average_controls
from ..data.interpolation import find_typical_step
from ..data.trajectories import Segments, Trajectories, accumulate_times
from ..models.dynamics import Dynamics
from ..models.prediction_error import compute_errors, filter_states, get_filter_noise

# In units of the time scale. Consecutive steps are merged up to this length, so that training costs the same and sees
# the same durations at any higher sampling rate. A merged step has the mean of its controls.
MERGED_STEP = 1 / 32
MIN_MERGED_FRACTION = 0.25  # a step that is still shorter, as within a burst of time stamps, joins the next one
# Each step adds this fraction of the mean distance to the arc length, so that a constant state is still sampled.
MIN_DISTANCE_FRACTION = 0.1
# No earlier window covers the start of a segment, so it is drawn this many times as often.
SEGMENT_START_WEIGHT = 2


class Batch(NamedTuple):
    starts: Tensor  # [B]
    systems: Tensor  # [B]
    windows: Segments


def draw_uniforms(seeds: Sequence[int], shape: tuple[int, ...], low: float, high: float, dtype: torch.dtype) -> Tensor:
    """`[seeds, *shape]` on the CPU. Each entry of the first axis depends on its own seed alone."""
    generator, uniforms = torch.Generator(), torch.empty(len(seeds), *shape, dtype=dtype)
    for seed, entry in zip(seeds, uniforms, strict=True):
        entry.uniform_(low, high, generator=generator.manual_seed(seed))
    return uniforms


class Sampler:
    """Starts are uniform in arc length, so that a state at rest is sampled less, or in rows if `is_uniform`."""

    def __init__(self, model: Dynamics, data: Trajectories, is_uniform: bool = False) -> None:
        self.data, self.systems = data, data.get_system_indices()
        self.first_rows, last_rows = data.get_segment_bounds()
        times, is_step = accumulate_times(data.dt), data.dt > 0
        rows = torch.arange(len(data.dt), device=data.dt.device)

        merged_step = MERGED_STEP * model.calibration.time_scale if model.mix == "field" else 0
        next_rows = torch.searchsorted(times, times[:-1] + merged_step, right=True) - 1
        min_next_rows = torch.searchsorted(times, times[:-1] + MIN_MERGED_FRACTION * merged_step).maximum(rows + 1)
        self.next_rows = next_rows.maximum(min_next_rows).minimum(last_rows)
        is_merged = self.next_rows > rows + 1
        dt, controls = torch.where(is_merged, times[self.next_rows] - times[:-1], data.dt).to(data.dt), data.controls
        if controls is not None and is_merged.any():
            means = average_controls(controls, times, times[:-1], times[self.next_rows], 0)
            controls = torch.where(is_merged[:, None], means, controls)
        self.merged = data._replace(dt=dt, controls=controls)
        self.step_size, self.max_step_size = find_typical_step(dt[is_step]), float(dt.max())

        changes = model.scaling.wrap_angles(data.states[self.next_rows] - data.states)
        distances = (changes.norm(dim=-1) / (self.next_rows - rows).clamp(min=1)).cpu().double()
        is_step, is_start = is_step.cpu(), (rows == self.first_rows).cpu()
        weights = (distances + MIN_DISTANCE_FRACTION * distances[is_step].mean() + 1e-12) * is_step
        weights = is_step.double() if is_uniform else torch.where(is_start, SEGMENT_START_WEIGHT * weights, weights)
        self.arc_lengths = weights.cumsum(0)

    def draw_batch(self, seed: int, window_count: int, step_count: int) -> Batch:
        """`window_count` stratified windows."""
        return self.draw_batches([seed], window_count, step_count)

    def draw_batches(
        self, seeds: Sequence[int], window_count: int, step_count: int, shard: slice = slice(None)
    ) -> Batch:
        """The `shard` of each seed's batch, concatenated."""
        uniforms = draw_uniforms(seeds, (window_count,), 0, 1, torch.float64)
        positions = (torch.arange(window_count) + uniforms)[:, shard].flatten() * (self.arc_lengths[-1] / window_count)
        rows = [torch.searchsorted(self.arc_lengths, positions).to(self.next_rows.device)]
        for _ in range(step_count):
            rows.append(self.next_rows[rows[-1]])
        return Batch(rows[0], self.systems[rows[0]], self.merged.gather_rows(torch.stack(rows, dim=1)))

    @torch.no_grad()
    def filter_starts(self, model: Dynamics, batch: Batch, coefficients: Tensor) -> Tensor:
        """Estimates the state at each window's start, `[B, d]`, with each window's coefficients `[B, q, k]`."""
        noise = get_filter_noise(model.calibration.get_noise(), model.calibration.sample_interval)
        return filter_states(model, self.data, batch.starts, self.first_rows[batch.starts], coefficients, noise)

    def compute_errors(self, model: Dynamics, batch: Batch, coefficients: Tensor) -> Tensor:
        """`[B, steps, d]`, for the coefficients `[S, q, k]` of all systems."""
        coefficients, windows = coefficients[batch.systems], batch.windows
        x0 = self.filter_starts(model, batch, coefficients)
        return compute_errors(model, model.integrate(x0, windows.dt, coefficients, windows.controls), windows)
