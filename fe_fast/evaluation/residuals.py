"""Compares the errors that remain after fitting a system with those of training, and looks for swapped columns."""

from collections.abc import Sequence
from itertools import combinations
from math import nan
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.trajectories import Trajectories
from ..models.dynamics import Dynamics
from ..models.estimation import estimate_coefficients
from ..models.family import Family
from ..models.prediction_error import compute_errors, estimate_variance, limit_errors
from .predictors import has_noise_levels
from .split import keep_first_steps, select_evenly

MAX_RATIO = 2.0  # a system with a larger residual is flagged
WINDOW_COUNT, MAX_WINDOW_STEPS, WINDOW_DURATION = 1024, 8, 0.25  # the duration is in the model's time scales
# On clean data the training errors are tiny, and a new member of the family exceeds them many times over. So an error
# of this fraction of the states' typical motion is also expected.
MOTION_TOLERANCE = 0.02
# Swaps are tried among at most this many states, or controls, on the first steps of a system.
MAX_SWAP_COLUMNS, MAX_SWAP_STEPS, SCREENING_WINDOW_COUNT = 12, 4096, 128
# A swap has to raise the log-likelihood by these amounts: for one window, and over all windows that do not overlap.
MIN_SWAP_GAIN, MIN_SWAP_EVIDENCE = 0.15, 10


class Residual(NamedTuple):
    ratio: float  # near or below 1 for a system like those of training; NaN if the model has no noise levels
    state_index: int  # of the state with the largest ratio, which is the one above
    swapped_columns: tuple[int, int] | None  # indices among the states and then the controls

    @property
    def is_flagged(self) -> bool:
        return self.ratio > MAX_RATIO or self.swapped_columns is not None

    def describe_cause(self, column_names: Sequence[str]) -> str:
        """The predicate of a sentence about a flagged system."""
        if self.swapped_columns is not None:
            first, second = (column_names[index] for index in self.swapped_columns)
            return f"fits better with {first} and {second} exchanged, so these columns are probably swapped"
        return (
            f"has a residual {self.ratio:.3g} times that of training, in {column_names[self.state_index]}: it is "
            "outside the family, or noisier, or its columns are swapped or in other units"
        )


@torch.no_grad()
def measure_residual(model: Dynamics, system: Trajectories, coefficients: Tensor) -> Residual:
    """`system` is in the data's units, without steps that are gaps, and `coefficients` `[q, k]` are fitted to it."""
    ratios = _measure_ratios(model, model.scale_trajectories(system), coefficients, WINDOW_COUNT)
    ratio, state_index = ratios.amax(0).max(0)
    return Residual(float(ratio) if has_noise_levels(model) else nan, int(state_index), _find_swap(model, system))


def _measure_ratios(model: Dynamics, data: Trajectories, coefficients: Tensor, window_count: int) -> Tensor:
    """`[steps, d]`: the RMS error of short predictions on scaled data, over the one that training leads to expect.

    One step shows excess noise. Several steps show wrong dynamics under measurement noise, which does not accumulate.
    """
    calibration = model.calibration
    starts = select_evenly((data.dt > 0).nonzero()[:, 0], window_count)
    step_count = round(WINDOW_DURATION * calibration.time_scale / float(data.dt[starts].median()))
    step_count = min(max(step_count, 1), MAX_WINDOW_STEPS)
    windows = data.gather_windows(starts, (starts + step_count).minimum(data.get_segment_bounds()[1][starts]))
    predictions = model.integrate(windows.states[:, 0], windows.dt, coefficients[None], windows.controls)
    errors = limit_errors(compute_errors(model, predictions, windows))

    # The model's own error has the same sign throughout a window, so it may grow in proportion to the time.
    elapsed = windows.dt.cumsum(-1)[..., None]
    interval_counts = (elapsed / calibration.sample_interval).clamp(min=1)
    variance = calibration.get_noise().get_variance(elapsed * interval_counts) + (MOTION_TOLERANCE * elapsed).square()

    is_step = windows.dt > 0
    step_indices, group_count = is_step.nonzero()[:, 1], is_step.shape[1]
    min_variance = errors.new_full((group_count, 1), torch.finfo(errors.dtype).eps)
    return estimate_variance((errors / variance.sqrt())[is_step], step_indices, group_count, min_variance).sqrt()


def _find_swap(model: Dynamics, system: Trajectories) -> tuple[int, int] | None:
    """Adapting can hide a swap in the noise. So this tries each with the mean coefficients, then adapts to the best."""
    d, m = model.state_dim, model.control_dim
    groups = [group for group in (range(d), range(d, d + m)) if len(group) <= MAX_SWAP_COLUMNS]
    pairs = [pair for group in groups for pair in combinations(group, 2)]
    step_count = min(int((system.dt > 0).sum()), MAX_SWAP_STEPS)
    system = keep_first_steps(system, step_count)

    def measure_errors(pair: tuple[int, int] | None, is_adapted: bool) -> Tensor:
        """`[steps]`: the negative log-likelihood of a window's error, up to a constant."""
        data = model.scale_trajectories(system if pair is None else _swap_columns(system, *pair))
        coefficients = model.get_mean_coefficients()
        if is_adapted and isinstance(model, Family):
            coefficients = estimate_coefficients(model, data).coefficients[0]
        window_count = WINDOW_COUNT if is_adapted else SCREENING_WINDOW_COUNT
        return _measure_ratios(model, data, coefficients, window_count).log().sum(-1)

    best_pair = min([None, *pairs], key=lambda pair: float(measure_errors(pair, is_adapted=False)[-1]))
    if best_pair is None:
        return None
    gains = measure_errors(None, is_adapted=True) - measure_errors(best_pair, is_adapted=True)
    return best_pair if gains[-1] > max(MIN_SWAP_GAIN, MIN_SWAP_EVIDENCE * len(gains) / step_count) else None


def _swap_columns(system: Trajectories, first: int, second: int) -> Trajectories:
    d = system.states.shape[1]
    columns = torch.cat([system.states, *([] if system.controls is None else [system.controls])], dim=1)
    columns[:, [first, second]] = columns[:, [second, first]]
    return system._replace(states=columns[:, :d], controls=None if system.controls is None else columns[:, d:])
