"""Finds rows of finite data that no dynamics could have produced. Each function yields as a `RowCheck` does."""

from collections.abc import Iterator
from math import tau

import torch
from torch import Tensor

from .trajectories import Trajectories

BULK_QUANTILE = 0.05
MAX_JUMP = 50  # in units of the range of the bulk of a column
# A change of a full turn has to stand out by this factor from the changes before and after it.
MIN_WRAP_CONTRAST = 5
_OUTLIER_REMEDY = "if it marks a missing value, drop the row or mask it"

Fault = tuple[str, Tensor, str]


def find_spikes(name: str, values: Tensor, has_next: Tensor, is_used: Tensor) -> Iterator[Fault]:
    """Values far outside the bulk of their column that a run jumps to or from, such as -9999.

    `has_next` marks the rows that the next row continues.
    """
    used = values[is_used]
    tail_size = max(int(BULK_QUANTILE * len(used)), 1)
    if len(used) < 8:
        return
    lower = used.kthvalue(tail_size + 1, dim=0).values
    upper = used.kthvalue(len(used) - tail_size, dim=0).values
    limit = torch.where(upper > lower, MAX_JUMP * (upper - lower), torch.inf)
    is_jump = ((values.roll(-1, 0) - values).abs() > limit) & has_next[:, None]
    is_spike = ((values - values.clamp(lower, upper)).abs() > limit) & (is_jump | is_jump.roll(1, 0))
    for row, column in is_spike.nonzero()[:1].tolist():
        bulk = f"most of that column lies between {lower[column]:.4g} and {upper[column]:.4g}"
        message = f"row {{0}} holds {values[row, column]:.6g} in column {column}, and {bulk}; {_OUTLIER_REMEDY}"
        yield name, is_spike[:, column], message


def find_out_of_range(name: str, values: Tensor, is_outside: Tensor) -> Iterator[Fault]:
    """`is_outside` `[rows, columns]` marks the values that are far from all training data."""
    for row, column in is_outside.nonzero()[:1].tolist():
        is_whole_column = 2 * is_outside[:, column].sum() > len(values)
        remedy = "it is probably in another unit or frame than in training" if is_whole_column else _OUTLIER_REMEDY
        message = f"row {{0}} holds {values[row, column]:.6g} in column {column}, far from all training data; {remedy}"
        yield name, is_outside[:, column], message


def find_wrapped_angles(data: Trajectories, angles: list[int]) -> Iterator[Fault]:
    """States other than `angles` that jump by a full turn, and otherwise continue as before."""
    sizes = data.states.diff(dim=0).abs() * (data.dt[:-1, None] > 0)
    if sizes.max() < tau / 2:  # far from a full turn by the rules below
        return
    sizes[:, angles] = 0
    # A longer step than its neighbours, such as a dropout, may change the state by more in proportion.
    dt = data.dt[:-1, None]
    neighbours = _get_larger_neighbours(sizes).maximum(dt * _get_larger_neighbours(torch.where(dt > 0, sizes / dt, 0)))
    for turn, remedy in (tau, "pass"), (360, "convert it to radians, and pass"):
        is_near_turn = (sizes - turn).abs() < 2 * neighbours + 0.01 * turn
        is_wrap = is_near_turn & (sizes > MIN_WRAP_CONTRAST * neighbours) & (neighbours > 0)
        is_wrap &= data.states.abs().amax(0) <= 1.01 * turn
        for _, column in is_wrap.nonzero()[:1].tolist():
            message = (
                f"column {column} jumps by a full turn after row {{0}}, like a wrapped angle; "
                f"{remedy} angles={tuple(sorted([*angles, column]))} to the model"
            )
            yield "states", is_wrap[:, column], message


def _get_larger_neighbours(values: Tensor) -> Tensor:
    """For each row of nonnegative `values`, the maximum of the rows before and after it."""
    padded = torch.nn.functional.pad(values, (0, 0, 1, 1))
    return torch.maximum(padded[:-2], padded[2:])
