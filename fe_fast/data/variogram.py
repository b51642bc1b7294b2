"""How fast a recording moves, measured so that neither the sampling rate nor measurement noise matters.

The variogram V(lag) is the mean squared change of the state over a time lag. Measurement noise adds a constant to it,
which cancels in V(2 lag) - V(lag). The rates are read off at the first lag where that difference is substantial.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .trajectories import Trajectories, accumulate_times

# For states with a standard deviation of 1/2, where V tends to 1/2.
MIN_GROWTH, COARSE_VARIANCE = 0.045, 0.15
MIN_RATE_FRACTION = 0.05  # of V / lag², so that a dimension that is all noise has a rate too
MAX_SAMPLED_ROWS = 20_000
MIN_PAIR_FRACTION = 0.05  # of the sampled rows; a lag with fewer pairs is skipped


class Rates(NamedTuple):
    rates: Tensor  # [d], root mean squares
    is_resolved: bool  # False if the states change too little for the rates to describe more than noise or drift


class _Point(NamedTuple):
    squared_lag: Tensor
    variance: Tensor  # [d]


def measure_rates(data: Trajectories, dims: list[int]) -> Rates:
    """`data` has scaled states with unwrapped angles. The lag is chosen on `dims`."""
    points = _compute_variogram(data)
    first = points[0]
    rates = Rates((first.variance / first.squared_lag).sqrt(), bool(first.variance[dims].mean() > COARSE_VARIANCE))
    max_growth = 0.0
    for shorter, longer in pairwise(points):
        if rates.is_resolved:
            break
        growth = longer.variance - shorter.variance
        mean_growth = float(growth[dims].mean())
        if mean_growth > max_growth:
            max_growth = mean_growth
            squared_rates = torch.maximum(
                growth / (longer.squared_lag - shorter.squared_lag),
                MIN_RATE_FRACTION * longer.variance / longer.squared_lag,
            )
            rates = Rates(squared_rates.sqrt(), mean_growth > MIN_GROWTH)
    return rates


def _compute_variogram(data: Trajectories) -> list[_Point]:
    """At lags that double, from the median step up. There is at least one."""
    times, last_rows = accumulate_times(data.dt)[:-1], data.get_segment_bounds()[1]
    rows = (data.dt > 0).nonzero()[:, 0]
    rows = rows[:: (len(rows) // MAX_SAMPLED_ROWS) | 1]  # odd, so that it does not alias with pairs of rows
    max_lag = float((times[last_rows[rows]] - times[rows]).max())
    points: list[_Point] = []
    min_lag = 0.7 * float(data.dt[rows].median())
    while min_lag < max_lag:
        partners = torch.searchsorted(times, times[rows] + min_lag).clamp(max=len(times) - 1)
        lags = times[partners] - times[rows]
        is_pair = (partners <= last_rows[rows]) & (lags >= min_lag) & (lags < 2 * min_lag)
        if is_pair.sum() > (MIN_PAIR_FRACTION * len(rows) if points else 0):
            changes = data.states[partners[is_pair]] - data.states[rows[is_pair]]
            points.append(_Point(lags[is_pair].square().mean(), changes.square().mean(0)))
        min_lag *= 2
    return points
