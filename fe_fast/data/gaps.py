"""The one rule for gaps: a step longer than the dynamics' time scale is a gap, and nothing is fitted across it."""

import warnings

from torch import Tensor

from .trajectories import Trajectories


class GapWarning(UserWarning):
    """Steps of a recording were too long to fit across. The message says how many."""


def is_gap(dt: Tensor, time_scale: float) -> Tensor:
    return dt > time_scale


def cut_gaps(data: Trajectories, time_scale: float) -> Trajectories:
    """Warns of what it drops, and raises if that is most of a system's steps."""
    is_dropped = is_gap(data.dt, time_scale)
    if not is_dropped.any():
        return data
    systems, system_count = data.get_system_indices(), len(data.system_sizes)
    gap_counts = systems[is_dropped].bincount(minlength=system_count)
    step_counts = systems[data.dt > 0].bincount(minlength=system_count)
    limit = f"longer than the dynamics' time scale of {time_scale:.3g}"
    for system in (2 * gap_counts > step_counts).nonzero()[:1, 0].tolist():
        median_step = data.dt[is_dropped & (systems == system)].median()
        raise ValueError(
            f"times of system {system}: {gap_counts[system]} of {step_counts[system]} steps are {limit}, typically "
            f"{median_step:.3g}; the times are probably in another unit than in training, such as ms instead of s"
        )
    warnings.warn(
        f"{gap_counts.sum()} of {step_counts.sum()} steps, covering {data.dt[is_dropped].sum():.4g} of "
        f"{data.dt.sum():.4g} time units, are {limit}; nothing is fitted across these gaps",
        GapWarning,
        stacklevel=3,
    )
    return data.keep_steps(~is_dropped)
