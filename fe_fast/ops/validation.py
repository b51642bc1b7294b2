"""Checks of shapes, dtypes and devices. None of them reads a tensor's values, so none waits on a GPU."""

import reprlib
from typing import Any

import torch
from torch import Tensor

from ..core.problem import VectorField


def validate_tensor(name: str, value: Any, like: Tensor, owner: str) -> Tensor:
    """`value`, if it is a dense tensor with the dtype and device of `like`, which belongs to `owner`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if not (value.is_cpu and like.is_cpu) and value.device != like.device:
        raise ValueError(f"{name} must be on {like.device}, like {owner}, got {value.device}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
    if value.dtype is like.dtype:
        return value
    if is_autocast(value) and value.dtype is torch.get_autocast_dtype(value.device.type):
        return value.to(like.dtype)
    raise TypeError(f"{name} must have dtype {like.dtype}, like {owner}, got {value.dtype}")


def is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def validate_floating(name: str, value: Any) -> Tensor:
    """The tensor that sets a call's dtype. Under autocast, low-precision results of other layers count as float32."""
    value = validate_tensor(name, value, value, name)
    if value.dtype is torch.float32:
        return value
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {value.dtype}")
    return value.float() if value.dtype.itemsize < 4 and is_autocast(value) else value


def validate_times(name: str, value: Any, like: Tensor) -> Tensor:
    """Times keep their own dtype until their differences are taken."""
    if not isinstance(value, Tensor):
        dtype = like.dtype if like.device.type == "mps" else torch.float64
        try:
            return torch.as_tensor(value, dtype=dtype, device=like.device)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{name} must be a tensor, an array or numbers, got {reprlib.repr(value)}: {error}"
            ) from None
    if not (value.is_cpu and like.is_cpu) and value.device != like.device:
        if value.is_cpu and value.ndim == 0:  # as in torch's own ops
            return value.to(like.device)
        raise ValueError(f"{name} must be on {like.device}, like the states, got {value.device}")
    if not value.dtype.is_floating_point and (value.dtype.is_complex or not value.dtype.is_signed):
        raise TypeError(f"{name} must have a floating-point or signed integer dtype, got {value.dtype}")
    return value


def validate_weights(weights: Any, point_count: int, like: Tensor, owner: str) -> Tensor:
    """Weights of points, `[..., point_count]`. A boolean mask becomes zeros and ones."""
    if isinstance(weights, Tensor) and weights.dtype is torch.bool:
        weights = weights.to(like.dtype)
    weights = validate_tensor("weights", weights, like, owner)
    if weights.shape[-1:] != (point_count,):
        raise make_shape_error("weights", f"[..., {point_count}]", weights)
    return weights


def make_shape_error(name: str, expected: str, tensor: Tensor, remedy: str = "") -> ValueError:
    message = f"{name} must have shape {expected}, got {list(tensor.shape)}"
    return ValueError(f"{message}; {remedy}" if remedy else message)


def check_weight(nets: VectorField) -> None:
    shape, size = nets.weight.shape, nets.architecture.n_parameters
    if len(shape) != 2 or shape[0] == 0 or shape[1] != size:
        raise make_shape_error("the net's weight", f"[n_nets, {size}]", nets.weight)


def _get_batch_shape(tensor: Tensor | None, core_ndim: int) -> tuple[int, ...]:
    return () if tensor is None else tuple(tensor.shape)[: tensor.ndim - core_ndim]


def broadcast(
    names: tuple[str, ...], tensors: tuple[Tensor | None, ...], core_ndims: tuple[int, ...]
) -> tuple[tuple[int, ...], list[Any]]:
    """The batch shape, and the tensors with leading axes that equal it or hold one element.

    A tensor's last `core_ndim` axes belong to one sample. It has either no others or all of the batch's.
    """
    batch: tuple[int, ...] = ()
    needs_expansion = False
    for tensor, core_ndim in zip(tensors, core_ndims):  # noqa: B905 (the keyword costs as much as the loop)
        if tensor is None or tensor.ndim <= core_ndim:
            continue
        shape = _get_batch_shape(tensor, core_ndim)
        if not batch:
            batch = shape
        elif shape != batch:
            if len(shape) != len(batch) or any(a != b and a != 1 and b != 1 for a, b in zip(shape, batch, strict=True)):
                raise _make_broadcast_error(names, tensors, core_ndims)
            batch = tuple(b if a == 1 else a for a, b in zip(shape, batch, strict=True))
            needs_expansion = True
    if not needs_expansion:
        return batch, list(tensors)

    expanded = []
    for tensor, core_ndim in zip(tensors, core_ndims, strict=True):
        shape = _get_batch_shape(tensor, core_ndim)
        if tensor is not None and any(size != 1 for size in shape):
            tensor = tensor.expand(*batch, *tensor.shape[len(shape) :])
        expanded.append(tensor)
    return batch, expanded


def _make_broadcast_error(
    names: tuple[str, ...], tensors: tuple[Tensor | None, ...], core_ndims: tuple[int, ...]
) -> ValueError:
    shapes = zip(names, map(_get_batch_shape, tensors, core_ndims), strict=True)
    actual = ", ".join(f"{name} {list(shape)}" for name, shape in shapes if shape)
    return ValueError(
        "each argument must have no leading axes or all of them, with equal sizes or size 1, "
        f"got leading axes {actual}; add the missing ones with None, as in x[:, None]"
    )
