"""Checks of plain Python arguments, and of the sizes that they imply."""

import os
from math import prod
from numbers import Real
from operator import index as as_index
from typing import Any

import torch
from torch import Tensor

_UNCHECKED_ELEMENTS = 2**24  # any device holds this many
_DEFAULT_MEMORY_BYTES = 2**38  # for a device that does not report its memory


def validate_integer(name: str, value: Any, minimum: int | None = 1) -> int:
    """`value` as an int. NumPy's and torch's integer scalars are accepted, and floats are not."""
    if type(value) is int and (minimum is None or value >= minimum):
        return value
    expected = {None: "an integer", 1: "a positive integer"}.get(minimum, f"an integer of at least {minimum}")
    if not isinstance(value, (int, torch.SymInt)):
        try:
            value = as_index(value)
        except TypeError:
            is_whole = isinstance(value, Real) and float(value).is_integer()
            remedy = f"pass {int(value)}" if is_whole else "pass an int"
            raise TypeError(f"{name} must be {expected}, got the {type(value).__name__} {value!r}; {remedy}") from None
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be {expected}, got {value}")
    return value


def validate_number(name: str, value: Any) -> float:
    """`value` as a float. NumPy's and torch's scalars are accepted, and strings are not."""
    if isinstance(value, (float, int)):
        return float(value)
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} must be a number, got a tensor that requires grad; pass {name}.item()")
    if not hasattr(value, "__float__") or prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} must be a number, got the {type(value).__name__} {value!r}; pass a float")
    return float(value)


def _get_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _DEFAULT_MEMORY_BYTES


def check_element_count(
    description: str, shape: tuple[int, ...], remedy: str, like: Tensor | None = None, dtype: torch.dtype | None = None
) -> None:
    """Refuses a tensor that exceeds its device's memory. It is like `like`, or else like torch's default tensor."""
    count = prod(shape)
    # Under tracing, a comparison would constrain symbolic sizes.
    if torch.compiler.is_compiling() or type(count) is not int or count <= _UNCHECKED_ELEMENTS:
        return
    like = torch.empty(0) if like is None else like
    size, limit = count * (dtype or like.dtype).itemsize, _get_memory_bytes(like.device)
    if size > (2**62 if like.is_meta else limit):
        raise ValueError(
            f"{description} would have shape {list(shape)} and take {size / 2**30:,.1f} GiB, and the limit is the "
            f"{limit / 2**30:,.1f} GiB of memory on {like.device}; {remedy}"
        )
