"""Detects and removes the jumps of wrapped angles."""

import numpy as np

RADIANS_PERIOD = 2 * np.pi
DEGREES_PERIOD = 360.0


def detect_wrap_period(values: np.ndarray) -> float | None:
    """Returns the period if `values` stay within one turn and are continuous only modulo that turn."""
    minimum, maximum = values.min(), values.max()
    for period in (RADIANS_PERIOD, DEGREES_PERIOD):
        margin = 0.01 * period
        is_within_turn = any(
            minimum >= start - margin and maximum <= start + period + margin for start in (0, -period / 2)
        )
        if not is_within_turn or maximum - minimum < 0.75 * period:
            continue
        steps = abs(np.diff(values))
        is_jump = steps > period / 2
        if is_jump.all() or not is_jump.any():
            continue
        # Modulo the period, a wrap is as short as the other steps. An impact or noise is not.
        ordinary_step = np.quantile(steps[~is_jump], 0.99, method="higher")
        if ordinary_step < period / 4 and np.median(abs(period - steps[is_jump])) <= 1.5 * ordinary_step:
            return period
    return None


def infer_angle_period(values: np.ndarray) -> float:
    """Returns the period of a known angle: that of degrees if it exceeds 2 pi and no wrap explains a long step."""
    if np.ptp(values) <= 1.02 * RADIANS_PERIOD:
        return RADIANS_PERIOD
    if detect_wrap_period(values) == DEGREES_PERIOD:
        return DEGREES_PERIOD
    steps = np.diff(values)
    turns = steps[abs(steps) > np.pi] / RADIANS_PERIOD
    return RADIANS_PERIOD if (abs(turns - turns.round()) < 0.1).all() else DEGREES_PERIOD


def unwrap_angle(values: np.ndarray, period: float) -> np.ndarray:
    """Adds whole periods. Unlike `np.unwrap`, it accumulates no rounding error."""
    turns = np.rint(np.diff(values, prepend=values[0]) / period).cumsum()
    return values - period * turns
