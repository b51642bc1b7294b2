"""Converts users' arrays to tensors without losing precision."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.pure_torch import get_widest_float
from ..ops.validation import make_shape_error


def as_tensor(name: str, value: Any) -> Tensor:
    """Floats of any width become float64 and integers int64, unless they are a tensor already."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError(f"{name} must hold real numbers, got {value.dtype}")
        return value
    try:
        array = np.asanyarray(value)
        if array.dtype.kind not in "biufO":
            remedy = "; convert it to seconds" if array.dtype.kind in "mM" else ""
            raise TypeError(f"its dtype is {array.dtype}{remedy}")
        if isinstance(array, np.ma.MaskedArray):
            array = np.ma.filled(array.astype(np.float64), np.nan)
        dtype = np.int64 if array.dtype.kind in "iu" else np.float64
        return torch.from_numpy(np.array(array, dtype=dtype))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None


def to_widest_float(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, get_widest_float(device))


def as_vectors(name: str, value: Any, size: int, device: torch.device) -> Tensor:
    """`value` as a tensor `[..., size]` on `device`, in its widest float dtype."""
    tensor = as_tensor(name, value)
    if tensor.shape[-1:] != (size,):
        raise make_shape_error(name, f"[..., {size}]", tensor)
    return to_widest_float(tensor, device)


def get_elapsed_times(times: Tensor) -> Tensor:
    """Time since the first entry. Integer timestamps in nanoseconds do not fit a float64, but their differences do."""
    times = times.to(get_widest_float(times.device) if times.is_floating_point() else torch.int64)
    return times - times[..., :1] if times.ndim else times


def check_controls_presence(name: str, controls: Any, control_dim: int) -> None:
    if (controls is None) != (control_dim == 0):
        given = "none were given" if controls is None else "some were given"
        raise ValueError(f"{name}: the model has control_dim={control_dim}, and {given}")
