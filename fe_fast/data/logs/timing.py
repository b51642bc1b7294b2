"""Estimates a stream's sample rate from sorted stamps that have jitter, bursts and dropouts."""

from typing import NamedTuple

import numpy as np

DROPOUT_FACTOR = 3.5  # a step of more than this many arrival intervals is a dropout
GRID_TOLERANCE = 1e-4  # in steps; a stamp this close to a grid point is on it
JITTERED_PERIOD_TOLERANCE = 0.035  # relative; how far the period of uneven stamps may be rounded
MAX_SAMPLE_SIZE = 100_000  # the number of steps from which quantiles are estimated


class Timing(NamedTuple):
    arrival_interval: float  # the time between samples, or between bursts, that 90% of them do not exceed
    mean_period: float  # the time per sample outside dropouts


def get_time_tolerance(times: np.ndarray, dt: float) -> float:
    """Returns the distance within which two of these sorted stamps are equal, given their rounding."""
    return float(GRID_TOLERANCE * dt + 3 * np.spacing(max(abs(times[0]), abs(times[-1]))))


def estimate_timing(steps: np.ndarray) -> Timing:
    """`steps` are the differences of the stamps. Both results are infinite if no step is positive."""
    steps = _sample_steps(steps)
    if not steps.any():
        return Timing(np.inf, np.inf)
    interval = np.quantile(steps[steps > 0], 0.9, method="lower")
    long_steps = steps[steps > DROPOUT_FACTOR * interval]
    if len(long_steps) >= 10 and np.median(long_steps) * len(long_steps) > 10 * interval * len(steps):
        # The short steps cover almost no time, so they lie within bursts of more than 10 samples.
        interval = np.quantile(long_steps, 0.9, method="lower")
    return Timing(float(interval), float(steps[steps <= DROPOUT_FACTOR * interval].mean()))


def estimate_nominal_period(times: np.ndarray) -> float:
    """Returns the period at which distinct stamps were meant to be taken: a round period or rate, if one fits."""
    steps = np.diff(times)
    timing = estimate_timing(steps)
    sample = np.sort(_sample_steps(steps))
    sample = sample[sample <= DROPOUT_FACTOR * timing.arrival_interval]
    elapsed = sample.cumsum()
    median_step = sample[np.searchsorted(elapsed, elapsed[-1] / 2)]  # weighted by duration
    lower, upper = 0.55 * median_step, 1.45 * median_step
    if sample[(sample > lower) & (sample < upper)].sum() < 0.8 * elapsed[-1]:
        period = timing.mean_period
        if np.isclose(sample[0], np.quantile(sample, 0.5), rtol=1e-3, atol=0) and sample[0] > period / 3:
            period = float(np.median(sample))  # a uniform grid that lacks many rows
        return _round_period(period, JITTERED_PERIOD_TOLERANCE * period)

    regular_steps = steps[(steps > lower) & (steps < upper)]
    period = float(regular_steps.mean())
    tolerance = get_time_tolerance(times, period)
    if np.ptp(regular_steps) > 2 * tolerance:
        return _round_period(period, JITTERED_PERIOD_TOLERANCE * period)
    # Rounding errors of the stamps cancel in the mean, except at the ends of each range of regular steps.
    range_count = len(steps) - len(regular_steps) + 1
    return _round_period(period, tolerance * range_count / len(regular_steps))


def _round_period(period: float, tolerance: float) -> float:
    for digit_count in range(1, 16):
        for candidate in (float(f"{period:.{digit_count}g}"), 1 / float(f"{1 / period:.{digit_count}g}")):
            if abs(candidate - period) <= tolerance:
                return candidate
    return period


def _sample_steps(steps: np.ndarray) -> np.ndarray:
    """The sample is random, with a fixed seed, because a stride could be in phase with bursts."""
    if len(steps) <= MAX_SAMPLE_SIZE:
        return steps
    return steps[np.random.default_rng(0).integers(len(steps), size=MAX_SAMPLE_SIZE)]
