"""Ranges of the arguments' columns. An integrator that slices x into a state and controls has a segment for each."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The position of `dim` among each op's arguments.
_DIM_POSITIONS = {
    "narrow": 1,
    "select": 1,
    "unbind": 1,
    "split": 2,
    "split_with_sizes": 2,
    "chunk": 2,
    "tensor_split": 2,
}
SLICING_OPS = {"getitem", *_DIM_POSITIONS}


class Segment(NamedTuple):
    argument: int
    start: int
    width: int  # 1 for an argument without a feature axis
    is_whole: bool

    def select(self, arguments: Sequence[Tensor]) -> Tensor:
        tensor = arguments[self.argument]
        return tensor if self.is_whole else tensor.narrow(-1, self.start, self.width)


class SplitRequest(BaseException):
    """The trace must be repeated with a segment split at `offsets`. A model's `except Exception` does not catch it."""

    def __init__(self, segment_index: int, offsets: list[int]) -> None:
        self.segment_index = segment_index
        self.offsets = offsets

    def apply(self, segments: Sequence[Segment]) -> list[Segment]:
        index = self.segment_index
        argument, start, width, _ = segments[index]
        ranges = pairwise([0, *self.offsets, width])
        parts = [Segment(argument, start + begin, end - begin, is_whole=False) for begin, end in ranges]
        return [*segments[:index], *parts, *segments[index + 1 :]]


def find_column_ranges(
    name: str, func: Any, args: Any, kwargs: Mapping[str, Any]
) -> list[list[tuple[int, int]]] | None:
    """For each result of one of `SLICING_OPS`, the (start, stop) of each run of consecutive columns that it holds.

    Returns None unless the op selects fixed columns of the last axis, and all of each other axis.
    """
    tensor, *options = args
    if name == "getitem":
        is_supported = _indexes_only_last_axis(options[0], tensor.ndim)
    else:
        position = _DIM_POSITIONS[name]
        dim = args[position] if position < len(args) else kwargs.get("dim", 0)
        has_tensor_option = any(isinstance(option, Tensor) for option in (*options, *kwargs.values()))
        is_supported = dim in (-1, tensor.ndim - 1) and not has_tensor_option
    if not is_supported:
        return None
    column_indices = torch.arange(tensor.shape[-1], device="cpu").view(*[1] * (tensor.ndim - 1), -1)
    results = func(column_indices, *options, **kwargs)
    return [_group_runs(result.flatten().tolist()) for result in ([results] if torch.is_tensor(results) else results)]


def _indexes_only_last_axis(index: Any, ndim: int) -> bool:
    *leading, last = [item for item in (index if isinstance(index, tuple) else (index,)) if item is not None]
    if not all(item is ... or (isinstance(item, slice) and item == slice(None)) for item in leading):
        return False
    if isinstance(last, slice):
        numbers = [last.start, last.stop, last.step]
    else:
        numbers = last if isinstance(last, list) else [last]
    is_last_axis = ... in leading or len(leading) == ndim - 1
    return is_last_axis and not any(isinstance(number, Tensor) for number in numbers)


def _group_runs(indices: list[int]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for index in indices:
        start = runs.pop()[0] if runs and runs[-1][1] == index else index
        runs.append((start, index + 1))
    return runs
