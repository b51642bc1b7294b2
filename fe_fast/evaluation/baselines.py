"""The predictors that a learned model has to beat: no change, and linear ARX."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

ARX_ORDER = 3
ARX_RIDGE = 1e-6  # relative to the mean square of a standardised regressor


def predict_no_change(x0: Tensor, horizon: int) -> Tensor:
    """Repeats the states `[..., d]` as `[..., horizon + 1, d]`."""
    return x0[..., None, :].expand(*x0.shape[:-1], horizon + 1, -1)


@dataclass(frozen=True)
class LinearARX:
    """x[t + 1] = x[t] + an affine function of the `order` latest states and controls, at one fixed time step."""

    order: int
    regressor_mean: Tensor  # [order * (d + m)]
    weight: Tensor  # [order * (d + m), d]
    mean_increment: Tensor  # [d]

    def predict(self, history: Tensor, horizon: int, controls: Tensor | None = None) -> Tensor:
        """Returns float64 states `[..., horizon + 1, d]`. As in `rollout`, the first is the initial state.

        `history` is `[..., order, d]` and ends with the initial state. `controls` is aligned with the start of
        `history`, so it is `[..., order - 1 + horizon, m]`. Further rows are ignored.
        """
        state_dim = self.weight.shape[1]
        control_dim = len(self.weight) // self.order - state_dim
        if history.shape[-2:] != (self.order, state_dim):
            raise ValueError(f"history must be [..., {self.order}, {state_dim}], got {list(history.shape)}")
        step_count = self.order - 1 + horizon
        history = history.to(self.weight)
        controls = _prepare_controls(controls, history, step_count)
        if controls.shape[-1] != control_dim:
            raise ValueError(f"controls must have {control_dim} columns, got {controls.shape[-1]}")

        states = list(history.unbind(-2))
        for step in range(horizon):
            past_states = torch.stack(states[step:], dim=-2)
            regressors = _build_regressors(past_states, controls[..., step : step + self.order, :])
            increment = (regressors - self.regressor_mean) @ self.weight + self.mean_increment
            states.append(states[-1] + increment)
        return torch.stack(states[self.order - 1 :], dim=-2)


def fit_arx(
    states: Sequence[Tensor],
    controls: Sequence[Tensor | None] | None = None,
    order: int = ARX_ORDER,
    ridge: float = ARX_RIDGE,
) -> LinearARX:
    """Fits one model to segments that share a uniform time step, by ridge regression on standardised regressors.

    Each segment has states `[T, d]` and controls `[T, m]` or `[T - 1, m]`. Segments with T <= `order` are skipped.
    """
    if order < 1 or not ridge > 0:
        raise ValueError(f"expected order >= 1 and ridge > 0, got order={order} and ridge={ridge}")
    regressor_blocks = []
    increment_blocks = []
    for segment, segment_controls in zip(states, [None] * len(states) if controls is None else controls, strict=True):
        if len(segment) <= order:
            continue
        segment = segment.to("cpu", torch.float64)
        segment_controls = _prepare_controls(segment_controls, segment, len(segment) - 1)
        past_states = segment[:-1].unfold(0, order, 1).mT
        past_controls = segment_controls.unfold(0, order, 1).mT
        regressor_blocks.append(_build_regressors(past_states, past_controls))
        increment_blocks.append(segment.diff(dim=0)[order - 1 :])
    if not regressor_blocks:
        raise ValueError(f"ARX of order {order} needs a segment of at least {order + 1} points")
    regressors = torch.cat(regressor_blocks)
    increments = torch.cat(increment_blocks)
    if not (regressors.isfinite().all() and increments.isfinite().all()):
        raise ValueError("states and controls must be finite, got NaN or inf values")

    regressor_mean = regressors.mean(0)
    mean_increment = increments.mean(0)
    # A constant regressor gets an infinite scale, and therefore a weight of 0.
    is_constant = (regressors == regressors[0]).all(0)
    scale = regressors.std(0, correction=0).masked_fill(is_constant, torch.inf)
    standardised = (regressors - regressor_mean) / scale
    gram = standardised.T @ standardised
    gram.diagonal().add_(ridge * len(standardised))
    weight = torch.linalg.solve(gram, standardised.T @ (increments - mean_increment))
    return LinearARX(order, regressor_mean, weight / scale[:, None], mean_increment)


def _prepare_controls(controls: Tensor | None, states: Tensor, step_count: int) -> Tensor:
    """Returns `[..., step_count, m]` with the leading axes, dtype and device of `states`. None gives m = 0."""
    if controls is None:
        return states.new_zeros(*states.shape[:-2], step_count, 0)
    if controls.ndim < 2 or controls.shape[-2] < step_count:
        raise ValueError(f"controls must be [..., {step_count} or more, m], got {list(controls.shape)}")
    return controls[..., :step_count, :].to(states).expand(*states.shape[:-2], -1, -1)


def _build_regressors(past_states: Tensor, past_controls: Tensor) -> Tensor:
    return torch.cat([past_states, past_controls], dim=-1).flatten(-2)
