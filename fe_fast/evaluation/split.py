"""Splits a system's recording into a start to adapt on, and windows of the rest to score."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.trajectories import Trajectories
from .baselines import ARX_ORDER

MIN_ADAPTATION_STEPS = 2 * ARX_ORDER
TIME_TOLERANCE = 1e-6  # relative


class Split(NamedTuple):
    adaptation: Trajectories  # the first rows
    starts: Tensor  # the first row of each window that can be scored


def keep_first_steps(system: Trajectories, step_count: int) -> Trajectories:
    """Drops the rows after the first `step_count` steps."""
    row_count = int((system.dt > 0).nonzero()[step_count - 1]) + 2
    dt = torch.nn.functional.pad(system.dt[: row_count - 1], (0, 1))
    controls = None if system.controls is None else system.controls[:row_count]
    return Trajectories(system.states[:row_count], dt, controls, [row_count], system.is_single_run)


def count_steps_within(system: Trajectories, duration: float) -> int:
    """Counts the first steps whose total is at most `duration`. Gaps take no time."""
    return int((system.dt[system.dt > 0].cumsum(0) <= duration * (1 + TIME_TOLERANCE)).sum())


def split_system(system: Trajectories, name: str, horizon: int, fraction: float, duration: float | None) -> Split:
    """Adapts on `duration` if it is given, and otherwise on `fraction` of the steps."""
    total_count = int((system.dt > 0).sum())
    step_count = round(fraction * total_count) if duration is None else count_steps_within(system, duration)
    subject = f"system {name!r} is too short to evaluate: of its {total_count} steps"
    adaptation = keep_first_steps(system, max(step_count, 1))
    if step_count < MIN_ADAPTATION_STEPS or adaptation.get_segment_lengths().max() <= ARX_ORDER:
        raise ValueError(
            f"{subject}, {step_count} are for adapting, which needs at least {MIN_ADAPTATION_STEPS}, with {ARX_ORDER} "
            "in a row; adapt on more of it, or record more"
        )
    rows = torch.arange(len(system.dt), device=system.dt.device)
    first_rows, last_rows = system.get_segment_bounds()
    max_horizons = torch.where(rows - first_rows >= ARX_ORDER - 1, last_rows - rows, 0)
    max_horizons[: len(adaptation.dt) - 1] = 0
    if max_horizons.max() < horizon:
        raise ValueError(
            f"{subject}, {total_count - step_count} remain after adapting, and they allow a horizon of at most "
            f"{max_horizons.max()} without a gap, got horizon={horizon}; lower it, adapt on less, or record more"
        )
    return Split(adaptation, rows[max_horizons >= horizon])


def select_evenly(values: Tensor, max_count: int) -> Tensor:
    """Returns at most `max_count` evenly spaced entries."""
    count = min(len(values), max_count)
    return values[torch.arange(count, device=values.device) * len(values) // count]
