"""Reads scattered transitions (x, x_next, dt) as segments of two points."""

from typing import Any

import torch
from torch import Tensor

from ..ops.validation import make_shape_error
from .arrays import as_tensor, as_vectors, check_controls_presence, to_widest_float
from .trajectories import Segments, Trajectories


def read_transitions(x: Any, x_next: Any, dt: Any, controls: Any, d: int, m: int, device: torch.device) -> Segments:
    """`x` and `x_next` are `[..., d]`. Shapes are checked, and values are not."""
    check_controls_presence("controls", controls, m)
    x = as_vectors("x", x, d, device)
    x_next = as_vectors("x_next", x_next, d, device)
    dt = to_widest_float(as_tensor("dt", dt), device)
    if x_next.shape != x.shape:
        raise make_shape_error("x_next", f"{list(x.shape)}, like x", x_next)
    batch = x.shape[:-1]
    if dt.ndim and not _can_expand(dt.shape, batch):
        raise make_shape_error("dt", f"{list(batch)}, or be a number", dt)
    if controls is not None:
        controls = as_vectors("controls", controls, m, device)
        if controls.shape[:-1] != batch:
            raise make_shape_error("controls", str([*batch, m]), controls)
        controls = controls[..., None, :]
    return Segments(torch.stack([x, x_next], dim=-2), dt.expand(batch)[..., None], controls)


def _can_expand(shape: torch.Size, batch: torch.Size) -> bool:
    return len(shape) == len(batch) and all(size in (1, full) for size, full in zip(shape, batch, strict=True))


def is_finite(transitions: Segments) -> Tensor:
    """For each transition, whether all its values are finite."""
    parts = [transitions.states.flatten(-2), transitions.dt]
    if transitions.controls is not None:
        parts.append(transitions.controls[..., 0, :])
    return torch.cat(parts, dim=-1).isfinite().all(-1)


def chain_transitions(transitions: Segments) -> Trajectories:
    """Joins transitions `[N, ...]` or `[S, N, ...]` into runs wherever one starts at the end of the one before."""
    is_single_run = transitions.dt.ndim == 2
    states, dt, controls = (part[None] if is_single_run and part is not None else part for part in transitions)
    assert states is not None and dt is not None
    is_kept = torch.ones_like(states[..., 0], dtype=torch.bool)  # [S, N, 2]
    is_kept[:, :-1, 1] = (states[:, :-1, 1] != states[:, 1:, 0]).any(-1)
    dt = torch.nn.functional.pad(dt, (0, 1))[is_kept]
    if controls is not None:
        controls = torch.nn.functional.pad(controls, (0, 0, 0, 1))[is_kept]
    return Trajectories(states[is_kept], dt, controls, is_kept.sum((1, 2)).tolist(), is_single_run)
