"""Delayed copies of held controls. Delays are times, not rows, so they mean the same at any sampling rate."""

import torch
from torch import Tensor

from .trajectories import accumulate_times


def average_controls(controls: Tensor, times: Tensor, lower: Tensor, upper: Tensor, first_rows: Tensor | int) -> Tensor:
    """The mean of `controls` `[..., N, m]`, held between `times` `[..., N + 1]`, from `lower` to `upper` `[..., P]`.

    The control of `first_rows` is taken to have been held before its time. All arguments have the same leading axes,
    where those of the times may have size 1.
    """
    wide_controls = controls.to(times.dtype)
    areas = wide_controls * times.diff()[..., None]
    integrals = areas.cumsum(-2) - areas

    def evaluate_integral(query: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.searchsorted(times, query.contiguous(), right=True) - 1
        rows = rows.clamp(min=first_rows).clamp(max=controls.shape[-2] - 1)  # type: ignore[arg-type]
        # take_along_dim would broadcast, but it cannot be traced with a size that depends on the times.
        indices = rows[..., None].expand(*integrals.shape[:-2], -1, integrals.shape[-1])
        values = wide_controls.expand_as(integrals).gather(-2, indices)
        elapsed = query - times.gather(-1, rows)
        return integrals.gather(-2, indices) + elapsed[..., None] * values, values

    (start, values), (end, _) = evaluate_integral(lower), evaluate_integral(upper)
    spans = (upper - lower)[..., None]
    return torch.where(spans > 0, (end - start) / torch.where(spans > 0, spans, 1), values).to(controls.dtype)


def average_past_controls(
    controls: Tensor, times: Tensor, ends: Tensor, count: int, interval: float, first_rows: Tensor | int
) -> Tensor:
    """`[..., P, count, m]`: `average_controls` for the `count` intervals before each of `ends` `[..., P]`."""
    bounds = ends[..., None] + interval * torch.arange(-count, 1).to(ends)
    means = average_controls(controls, times, bounds[..., :-1].flatten(-2), bounds[..., 1:].flatten(-2), first_rows)
    return means.unflatten(-2, (-1, count))


def append_history(controls: Tensor, dt: Tensor, count: int, interval: float, first_rows: Tensor | int = 0) -> Tensor:
    """`[..., N, (count + 1) m]`: each step's control, then its mean over the step when delayed by each interval."""
    times = accumulate_times(dt)
    delays = [interval * (index + 1) for index in range(count)]
    delayed = [
        average_controls(controls, times, times[..., :-1] - delay, times[..., 1:] - delay, first_rows)
        for delay in delays
    ]
    return torch.cat([controls.expand_as(delayed[0]), *delayed], dim=-1)
