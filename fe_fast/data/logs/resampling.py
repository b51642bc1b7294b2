"""Resamples signals without dropouts. Positions are sample times in units of the output step, from its first point."""

from collections.abc import Sequence

import numpy as np

FILTER_RADIUS = 4  # output steps on each side of a point
KAISER_BETA = 6.0
MAX_UNFILTERED_RATIO = 1.05  # of the input rate to the output rate
EDGE_FIT_LENGTH = 1.5  # output steps
CHUNK_SIZE = 2**13  # points, so that temporaries stay in cache


def compute_positions(times: np.ndarray, start: float, dt: float, tolerance: float) -> np.ndarray:
    """A stamp within `tolerance` seconds of a grid point is moved onto it, which keeps its value exact."""
    positions = times - start
    positions /= dt
    for first in range(0, len(positions), CHUNK_SIZE):
        chunk = positions[first : first + CHUNK_SIZE]
        nearest = np.rint(chunk)
        np.copyto(chunk, nearest, where=abs(chunk - nearest) <= tolerance / dt)
    return positions


def resample_states(positions: np.ndarray, columns: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """Writes each column at positions 0, 1, ... to its output. It is low-pass filtered only if the rate falls."""
    point_count = len(outputs[0])
    rate_ratio = (len(positions) - 1) / (positions[-1] - positions[0])
    if rate_ratio <= MAX_UNFILTERED_RATIO:
        _interpolate_cubic(positions, columns, 1, outputs)
        return
    factor = max(2, int(np.ceil(rate_ratio - 0.05)))
    fine_columns = [np.empty((point_count - 1) * factor + 1) for _ in columns]
    _interpolate_cubic(positions, columns, factor, fine_columns)
    for output in outputs:
        output[:] = _decimate(fine_columns.pop(0), factor)


def average_controls(positions: np.ndarray, columns: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """Writes the mean of each held column over every step: its initial value, plus its weighted changes."""
    point_count = len(outputs[0])
    for first in range(0, point_count, CHUNK_SIZE):
        count = min(CHUNK_SIZE, point_count - first)
        low, high = np.searchsorted(positions, [first, first + count], "right")
        rows = slice(max(low - 1, 0), max(high, 1))
        change_positions = positions[rows][1:] - first
        next_points = np.ceil(change_positions)
        remaining_fractions = next_points - change_positions
        next_indices = next_points.astype(np.intp)
        initial_rows = np.bincount(next_indices, minlength=count)[:count].cumsum()
        for values, output in zip(columns, outputs, strict=True):
            changes = np.bincount(next_indices, np.diff(values[rows]) * remaining_fractions, count + 1)
            output[first : first + count] = values[rows][initial_rows] + changes[1:]


def _interpolate_cubic(
    positions: np.ndarray, columns: Sequence[np.ndarray], factor: int, outputs: Sequence[np.ndarray]
) -> None:
    """Writes `factor` points per step by cubic Hermite interpolation.

    The slope at a sample is the secant between its neighbours, so close stamps amplify no noise.
    """
    tiny = np.finfo(np.float64).tiny  # snapping can give neighbours one position
    point_count = len(outputs[0])
    for first in range(0, point_count, CHUNK_SIZE):
        stop = min(first + CHUNK_SIZE, point_count)
        queries = np.arange(first, stop, dtype=np.float64) / factor
        low, high = np.searchsorted(positions, queries[[0, -1]], "right")
        if low > 0 and np.array_equal(positions[low - 1 : high], queries):
            for values, output in zip(columns, outputs, strict=True):
                output[first:stop] = values[low - 1 : high]
            continue

        # Indices beyond either end are clipped, which makes the slope there one-sided.
        rows = np.arange(low - 2, high + 2).clip(0, len(positions) - 1)
        knots = positions[rows]
        left = np.searchsorted(positions[low:high], queries, "right")
        left_positions = knots[1:][left]
        width = knots[2:][left] - left_positions
        fraction = np.minimum(np.maximum(queries - left_positions, 0), width) / (width + tiny)
        spans = knots[2:] - knots[:-2] + tiny
        slope_weight = width * fraction * (1 - fraction)
        right_slope_weight = slope_weight * fraction
        left_slope_weight = (slope_weight - right_slope_weight) / spans[left]
        right_slope_weight /= spans[1:][left]
        right_weight = fraction * fraction * (3 - 2 * fraction)
        for values, output in zip(columns, outputs, strict=True):
            samples = values[rows]
            left_values = samples[1:][left]
            right_values = samples[2:][left]
            increment = right_weight * (right_values - left_values)
            increment += left_slope_weight * (right_values - samples[left])
            increment -= right_slope_weight * (samples[3:][left] - left_values)
            np.add(left_values, increment, out=output[first:stop])


def _decimate(values: np.ndarray, factor: int) -> np.ndarray:
    """Keeps every `factor`th value after a symmetric, windowed sinc filter with its cutoff at the Nyquist frequency."""
    radius = FILTER_RADIUS * factor
    kernel = np.sinc(np.arange(-radius, radius + 1) / factor) * np.kaiser(2 * radius + 1, KAISER_BETA)
    # Point reflection continues the trend. Its centre is a fitted value, since the end sample itself is unfiltered.
    padded = np.pad(values, radius, mode="reflect", reflect_type="odd")
    padded[:radius] += 2 * (_fit_first_value(values, factor) - values[0])
    padded[-radius:] += 2 * (_fit_first_value(values[::-1], factor) - values[-1])
    windows = np.lib.stride_tricks.sliding_window_view(padded, len(kernel))[::factor]
    return np.einsum("ij,j->i", windows, kernel / kernel.sum())


def _fit_first_value(values: np.ndarray, factor: int) -> float:
    edge = values[: int(EDGE_FIT_LENGTH * factor) + 1]
    return np.polynomial.polynomial.polyfit(np.linspace(0, 1, len(edge)), edge, 2)[0]
