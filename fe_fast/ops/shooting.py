"""Multiple shooting, with the meaning that DiffEqFlux gives it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import is_
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from ..core._compat import get_cuda_stream_handle, is_traced, is_transformed
from ..core.arguments import validate_integer, validate_number
from ..core.problem import ShootingLoss, VectorField
from ..core.tableaus import Tableau
from .fields import Field
from .grouped_mlp import GroupedMLP
from .plan_cache import find_plan, get_rollout_key, store_plan
from .rollout import validate_coefficients, validate_controls, validate_rollout
from .rollout_plans import plan_rollout
from .shooting_loss import integrate_with_loss
from .shooting_run import ShootingRun
from .validation import broadcast, make_shape_error, validate_floating, validate_times, validate_weights

Loss = Callable[[Tensor, Tensor], Tensor]


def group_ranges(n_points: int, group_size: int) -> list[range]:
    """Groups of consecutive points, each starting at the last point of the one before. The last may be short."""
    n_points, group_size = validate_integer("n_points", n_points, 0), validate_integer("group_size", group_size, None)
    if not 2 <= group_size <= n_points:
        raise ValueError(f"group_size must be between 2 and the number of points, {n_points}, got {group_size}")
    return [range(first, min(first + group_size, n_points)) for first in range(0, n_points - 1, group_size - 1)]


class _Groups(NamedTuple):
    """All groups at full size: the short last one repeats its final point, with steps of length 0."""

    points: Tensor  # [groups, size]
    point_mask: Tensor  # [groups, size, 1]
    boundary_mask: Tensor  # [groups, size, 1]: the last point of each group that another follows
    last_size: int


def _make_groups(n_points: int, size: int, device: torch.device, dtype: torch.dtype) -> _Groups:
    ranges = group_ranges(n_points, size)
    with torch.inference_mode(False):  # these are cached, and a later call may need gradients
        offsets = torch.arange(size, device=device)
        points = torch.arange(len(ranges), device=device)[:, None] * (size - 1) + offsets
        point_mask = (points < n_points)[..., None].to(dtype)
        boundary_mask = ((offsets == size - 1) & (points < n_points - 1))[..., None].to(dtype)
        return _Groups(points.clamp(max=n_points - 1), point_mask, boundary_mask, len(ranges[-1]))


@lru_cache(maxsize=32)
def _get_cached_groups(n_points: int, size: int, device: torch.device, dtype: torch.dtype, stream: Any) -> _Groups:
    """`stream` is only part of the key: another CUDA stream could read the tensors before they are written."""
    return _make_groups(n_points, size, device, dtype)


def _get_groups(n_points: int, size: int, like: Tensor) -> _Groups:
    """A trace or a CUDA graph must not refer to cached tensors."""
    if not (is_traced() or is_transformed()):
        if like.is_cpu:
            return _get_cached_groups(n_points, size, like.device, like.dtype, None)
        if like.is_cuda and not torch.cuda.is_current_stream_capturing():
            stream = get_cuda_stream_handle(like.device.index)
            return _get_cached_groups(n_points, size, like.device, like.dtype, stream)
    return _make_groups(n_points, size, like.device, like.dtype)


class Predictions(Sequence[Tensor]):
    """One tensor `[..., points, d]` for each group. They are views, made on demand, of `padded`."""

    def __init__(self, padded: Tensor, last_size: int) -> None:
        self.padded, self.last_size = padded, last_size

    def __len__(self) -> int:
        return self.padded.shape[-3]

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[group] for group in selected]
        point_count = self.last_size if selected == len(self) - 1 else None
        return self.padded[..., selected, :point_count, :]


def multiple_shoot(
    net: Field,
    states: Tensor,
    times: Tensor,
    group_size: int = 3,
    continuity_term: float = 100,
    loss: Loss | None = None,
    continuity_loss: Loss | None = None,
    method: str | Tableau = "tsit5",
    coefficients: Tensor | None = None,
    controls: Tensor | None = None,
    weights: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Predictions]:
    """Solves each group of points from its first datum, all in one rollout, and scores the solutions.

    Args:
        net, method, coefficients, controls, options: As for `rollout`.
        states: `[..., T, d]`.
        times: `[..., T]`.
        group_size: From 2 to T, which is single shooting.
        loss: `loss(data, prediction)` for one group, each `[..., points, d]`. By default the summed squared error.
        continuity_loss: `continuity_loss(end, start)` for one group's last prediction and the next group's first
            datum, each `[..., d]`. By default the summed absolute gap.
        weights: `[..., T]`, for the default losses. A point of weight 0 is ignored whatever it holds, and so is the
            rest of its group. Use it to pad runs to one length.

    Returns:
        The groups' losses plus `continuity_term` times their continuity losses, or infinity if a solve failed;
        and each group's prediction.
    """
    continuity_term = validate_number("continuity_term", continuity_term)
    has_optional_tensors = coefficients is not None or controls is not None or weights is not None
    key, original_inputs = None, (states, times)
    if type(net) is GroupedMLP and not has_optional_tensors and loss is None and continuity_loss is None:
        weight = net.weight
        key_options = {"group_size": group_size, "method": method, **options}
        key = get_rollout_key(("multiple_shoot", net.architecture.key), key_options, weight, states, times)
        cached = find_plan(key)
        if cached is not None:
            run, last_size = cached
            value, padded = run.compute_loss(weight, states, times, continuity_term)
            return value, Predictions(padded, last_size)

    states = validate_floating("states", states)
    if states.ndim < 2:
        raise make_shape_error("states", "[..., T, d]", states)
    if "final_only" in options:
        raise TypeError("multiple_shoot scores every point, so it takes no final_only")
    n_points, times = states.shape[-2], validate_times("times", times, states)
    if times.shape[-1:] != (n_points,):
        raise make_shape_error("times", f"[..., {n_points}]", times)
    groups = _get_groups(n_points, validate_integer("group_size", group_size, None), states)
    if states.ndim > 2 or times.ndim > 1 or has_optional_tensors:
        states, times, coefficients, controls, weights = _align_batch_axes(
            states, times, coefficients, controls, weights
        )

    points, fit_weights, gap_weights = groups.points, groups.point_mask, groups.boundary_mask
    data, group_times = _gather_groups(states, times, points)
    if controls is not None:
        controls = controls[..., points[:, :-1].clamp(max=n_points - 2), :]
    if weights is not None:
        if loss or continuity_loss:
            raise ValueError("weights apply to the default losses; with a loss of your own, pass each run alone")
        data, group_times, controls, weights = _mask_padding(data, group_times, controls, weights[..., points])
        # A group's last point is a boundary only if the run continues from there.
        continues = weights[..., 1:2, :].roll(-1, dims=-3) != 0
        fit_weights, gap_weights = fit_weights * weights, gap_weights * weights * continues
    coefficients = None if coefficients is None else coefficients.unsqueeze(-3)
    x0 = data.select(-2, 0)
    call = plan_rollout(validate_rollout, net, x0, group_times, coefficients, controls, method=method, **options)
    nets, _, operands, plan = call
    # A cached run reads the caller's tensors as they are, so they must need no cast and no leading axes.
    if key is not None and plan is not None and states.ndim == 2 and all(map(is_, original_inputs, (states, times))):
        assert isinstance(nets, VectorField)
        if states.dtype is times.dtype is nets.weight.dtype and ShootingRun.supports_call(operands, plan):
            store_plan(key, (ShootingRun(nets, operands, plan, points, fit_weights, gap_weights), groups.last_size))

    # A loss of the caller's own replaces its term of the default loss.
    if loss is not None:
        fit_weights = torch.zeros_like(fit_weights)
    if continuity_loss is not None:
        gap_weights = torch.zeros_like(gap_weights)
    value, padded = integrate_with_loss(*call, ShootingLoss(data, fit_weights, gap_weights, continuity_term))
    predictions = Predictions(padded, groups.last_size)
    if loss is None and continuity_loss is None:
        return value, predictions

    targets = Predictions(data.expand_as(padded), groups.last_size)
    if loss is not None:
        value = value + sum(map(loss, targets, predictions))
    if continuity_loss is not None:
        ends, next_starts = padded[..., :-1, -1, :], targets.padded[..., 1:, 0, :]
        value = value + continuity_term * sum(map(continuity_loss, ends.unbind(-2), next_starts.unbind(-2)))
    return torch.where(padded.isfinite().all(), value, torch.inf), predictions


def _gather_groups(states: Tensor, times: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    if states.ndim == 2:  # the same, without the cost of general indexing
        return torch.embedding(states, points), times.take(points)
    return states[..., points, :], times[..., points]


def _align_batch_axes(states: Tensor, times: Tensor, coefficients: Any, controls: Any, weights: Any) -> list[Any]:
    """Checks the arguments, and gives each all the leading axes, so that an axis of groups can follow those."""
    n_points = states.shape[-2]
    if coefficients is not None:
        coefficients = validate_coefficients(coefficients, states[..., 0, :], None)
    if controls is not None:
        controls = validate_controls(controls, states, n_points - 1)
    if weights is not None:
        weights = validate_weights(weights, n_points, states, "the states")
    names, core_ndims = ("states", "times", "coefficients", "controls", "weights"), (2, 1, 2, 2, 1)
    batch, tensors = broadcast(names, (states, times, coefficients, controls, weights), core_ndims)
    return [
        tensor if tensor is None else tensor[(None,) * (len(batch) + core_ndim - tensor.ndim)]
        for tensor, core_ndim in zip(tensors, core_ndims, strict=True)
    ]


def _mask_padding(
    data: Tensor, times: Tensor, controls: Tensor | None, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Ends each group at its first point of weight 0: later steps get length 0, and no net sees their values."""
    is_valid = (weights != 0).cumprod(-1).bool()
    last_index = (is_valid.sum(-1, keepdim=True) - 1).clamp(min=0)
    times, is_valid = torch.broadcast_tensors(times, is_valid)
    final_times = torch.where(is_valid[..., :1], times.gather(-1, last_index.expand(*times.shape[:-1], 1)), 0)
    if controls is not None:
        controls = torch.where(is_valid[..., 1:, None], controls, 0)
    return (
        torch.where(is_valid[..., None], data, 0),
        torch.where(is_valid, times, final_times),
        controls,
        (weights * is_valid)[..., None],
    )
