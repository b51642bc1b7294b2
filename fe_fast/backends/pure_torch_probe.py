"""Error control for the derivatives of an adaptive solve.

At or near an equilibrium the state's error estimate is zero, whatever the step. So a solve that will be differentiated
also integrates a probe v' = transpose(J) v, with J the field's Jacobian, and its steps must be accurate for that too.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core._compat import is_transformed
from ..core.problem import StepControl
from ..core.tableaus import Tableau
from .pure_torch import Basis, compute_weighted_sum, get_widest_float


def _compute_rms(values: Tensor) -> Tensor:
    return values[0].to(get_widest_float(values.device)).square().mean(-1, keepdim=True).sqrt()


def _linearize(field: Basis, inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The field's value, and its vector-Jacobian product. Unlike torch.func, autograd takes every callable."""
    if is_transformed():
        value, pull_back = torch.func.vjp(field, inputs)[:2]
        return value, lambda vector: pull_back(vector)[0]
    source = inputs.detach().requires_grad_()
    with torch.enable_grad():
        value = field(source)
    if not value.requires_grad:
        return value, lambda _: torch.zeros_like(source)
    return value.detach(), lambda vector: torch.autograd.grad(value, source, vector, materialize_grads=True)[0]


class Probe:
    """Call `reset` for each interval. For each attempt, `evaluate_field` at every stage, then the other two methods."""

    def __init__(self, field: Basis, tableau: Tableau, control: StepControl, x: Tensor, has_time: bool) -> None:
        self._field, self._tableau, self._has_time = field, tableau, has_time
        self._tolerance = max(control.rtol, control.atol, 10 * torch.finfo(x.dtype).eps)
        # A direction that is orthogonal to no eigenvector that occurs in practice.
        self._initial = torch.cos(1 + 2.4 * torch.arange(x.shape[-1], dtype=x.dtype, device=x.device)).expand(x.shape)
        self._vector = self._next_vector = self._initial
        self._pull_backs: list[Callable[[Tensor], Tensor]] = []

    def reset(self) -> None:
        self._vector = self._initial

    def evaluate_field(self, inputs: Tensor) -> Tensor:
        value, pull_back = _linearize(self._field, inputs)
        self._pull_backs.append(pull_back)
        return value

    def compute_error(self, dt: Tensor, fraction: Tensor, state_error: Tensor) -> Tensor:
        """`[..., 1]`: the larger of `state_error` and the probe's error, both relative to their tolerances."""
        tableau, vector = self._tableau, self._vector
        derivatives: list[Tensor] = []
        for row, pull_back in zip(tableau.a, self._pull_backs, strict=True):
            stage_vector = vector + dt * compute_weighted_sum(row, derivatives) if row else vector
            derivatives.append(pull_back(stage_vector).narrow(-1, int(self._has_time), vector.shape[-1]))
        self._pull_backs.clear()
        next_vector = vector + dt * compute_weighted_sum(tableau.b, derivatives)
        scale = _compute_rms(next_vector).clamp(min=1)
        self._next_vector = next_vector / scale.to(vector.dtype)

        estimate = _compute_rms(dt * compute_weighted_sum(tableau.error, derivatives)) / scale
        # J jumps at a kink, where the estimate would ask for tiny steps. A smooth field's error is below this bound.
        bound = (dt.abs() * torch.stack(list(map(_compute_rms, derivatives))).amax(0)) ** tableau.order
        error = estimate.minimum(bound).nan_to_num(0, torch.inf)
        if self._has_time:  # a field that is zero along the solution can have derivatives that vary in time
            error = torch.where((state_error == 0) & (dt != 0), error.maximum(fraction**tableau.order), error)
        return state_error.maximum(error / self._tolerance)

    def advance(self, is_accepted: Tensor) -> None:
        self._vector = torch.where(is_accepted, self._next_vector, self._vector)
