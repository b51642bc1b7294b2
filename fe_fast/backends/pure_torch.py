"""The `torch` backend: the definition of each op, and the fallback for any device, dtype or transform."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..core.architecture import ACTIVATIONS
from ..core.operands import Operands
from ..core.problem import (
    RIDGE_GROWTH,
    RIDGE_RETRIES,
    SINGULAR_TOLERANCE,
    Problem,
    Regression,
    ShootingLoss,
    VectorField,
)
from ..core.tableaus import Tableau
from .backward_precision import keep_backward_precision
from .interface import Backend
from .pure_torch_expression import evaluate_expression

# Maps [k, ..., inputs], or [1, ..., inputs] when the nets share their input, to [k, ..., outputs].
Basis = Callable[[Tensor], Tensor]
Nets = VectorField | Basis


def get_widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def as_basis(nets: Nets, activation: Callable[[Tensor], Tensor] | None = None) -> Basis:
    """`activation` replaces the architecture's own."""
    if not isinstance(nets, VectorField):
        return nets
    architecture = nets.architecture
    layers = [(matrix.mT, bias if bias is None else bias[:, None]) for matrix, bias in architecture.split(nets.weight)]
    activate, k = activation or ACTIVATIONS[architecture.activation].function, nets.weight.shape[0]

    def basis(inputs: Tensor) -> Tensor:
        values = architecture.map_inputs(inputs).unsqueeze(1).flatten(1, -2).expand(k, -1, -1)
        for index, (matrix, bias) in enumerate(layers):
            if index > 0:
                values = activate(values)
            values = torch.bmm(values, matrix) if bias is None else torch.baddbmm(bias, values, matrix)
            keep_backward_precision(values)
        return values.reshape(k, *inputs.shape[1:-1], architecture.n_outputs)

    return basis


def mix_nets(values: Tensor, coefficients: Tensor | None) -> Tensor:
    """`[k, ..., d]` and `[..., q, k]` to `[1, ..., d]`."""
    return values if coefficients is None else (values.movedim(0, -1) * coefficients).sum(-1)[None]


def get_physics(problem: Problem) -> Basis | None:
    return None if problem.physics is None else partial(evaluate_expression, problem.physics)


def evaluate_mixed_field(
    basis: Basis, mix: Callable[[Tensor], Tensor], physics: Basis | None, inputs: Tensor
) -> Tensor:
    derivative = mix(basis(inputs))
    return derivative if physics is None else derivative + physics(inputs)


def compute_weighted_sum(weights: Sequence[float], derivatives: Sequence[Tensor]) -> Tensor:
    terms = [weight * derivative for weight, derivative in zip(weights, derivatives, strict=True) if weight] or [
        0 * derivatives[0]
    ]
    return sum(terms[1:], terms[0])


def compute_stage_derivatives(
    field: Basis, tableau: Tableau, x: Tensor, dt: Tensor, start: Tensor | None, control: Tensor | None
) -> list[Tensor]:
    """The field at each stage of one step from `x` `[1, ..., d]`. `dt` and `start` are `[..., 1]`."""
    derivatives: list[Tensor] = []
    for row, node in zip(tableau.a, tableau.c, strict=True):
        state = x + dt * compute_weighted_sum(row, derivatives) if row else x
        time = None if start is None else start + node * dt
        parts = [part.expand(*state.shape[:-1], -1) for part in (time, state, control) if part is not None]
        derivatives.append(field(torch.cat(parts, dim=-1) if len(parts) > 1 else state))
    return derivatives


def compute_increment(
    field: Basis, tableau: Tableau, x: Tensor, dt: Tensor, start: Tensor | None, control: Tensor | None
) -> Tensor:
    return dt * compute_weighted_sum(tableau.b, compute_stage_derivatives(field, tableau, x, dt, start, control))


def unbind_steps(problem: Problem, operands: Operands) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
    """(dt, start, control) for each step. Unbinding, unlike indexing, keeps the backward pass linear in the steps."""
    _, dt, start, controls, _ = operands
    assert dt is not None
    missing = [None] * problem.steps
    starts = missing if start is None else start[..., None].unbind(-2)
    return list(
        zip(dt[..., None].unbind(-2), starts, missing if controls is None else controls.unbind(-2), strict=True)
    )


def integrate(nets: Nets, problem: Problem, operands: Operands) -> Tensor:
    """An evaluation, the increments or a rollout, with fixed steps."""
    basis = as_basis(nets)
    x, dt, start, controls, _ = operands
    x = x.expand(1, *problem.batch, -1)
    if dt is None:
        return basis(x).movedim(0, -1).contiguous()
    if problem.mix == "none":
        start = None if start is None else start[..., None]
        return compute_increment(basis, problem.tableau, x, dt[..., None], start, controls).movedim(0, -1).contiguous()
    return roll_out(basis, partial(compute_increment, basis, problem.tableau), problem, operands)


def roll_out(
    basis: Basis,
    compute_net_increments: Callable[..., Tensor],
    problem: Problem,
    operands: Operands,
    mix: Callable[[Tensor], Tensor] | None = None,
    physics: Basis | None = None,
) -> Tensor:
    """`compute_net_increments(x, dt, start, control)` gives each net's increment, `[k, ..., d]`.

    `mix` and `physics` replace those that the operands and the problem define.
    """
    x = operands.x.expand(1, *problem.batch, -1)
    if mix is None:
        mix = partial(mix_nets, coefficients=operands.coefficients)
    field = partial(evaluate_mixed_field, basis, mix, get_physics(problem) if physics is None else physics)
    states = [x[0]]
    for index, step in enumerate(unbind_steps(problem, operands)):
        if problem.mix == "field":
            x = x + compute_increment(field, problem.tableau, x, *step)
        else:
            x = x + mix(compute_net_increments(x, *step))
        if (index + 1) % problem.save_every == 0:
            states.append(x[0])
    return torch.stack(states, dim=-2)


def compute_weighted_rows(regression: Regression, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[G y] and W [G y], as `[..., q, rows, k + 1]`."""
    features, targets, weights, per_dim = regression
    rows = weighted = torch.cat([features, targets[..., None]], dim=-1).to(dtype)
    if weights is not None:
        weights = torch.where(weights < 0, torch.nan, weights).to(dtype)[..., None, None]
        rows = torch.where((weights == 0) & ~rows.isfinite(), 0, rows)
        weighted = weights * rows
    if per_dim:
        return rows.transpose(-3, -2), weighted.transpose(-3, -2)
    return rows.flatten(-3, -2).unsqueeze(-3), weighted.flatten(-3, -2).unsqueeze(-3)


def find_min_ridge(gram: Tensor, ridge: float) -> Tensor:
    """For each system, the first ridge at which no pivot is lost in rounding, or NaN. Never waits on the device."""
    k = gram.shape[-1]
    relative_tolerance = k * torch.finfo(gram.dtype).eps
    raised_ridge = relative_tolerance * gram.diagonal(dim1=-2, dim2=-1).amax(-1)
    retries = [(raised_ridge * RIDGE_GROWTH**retry).clamp(min=ridge) for retry in range(RIDGE_RETRIES if ridge else 0)]
    ridges = torch.stack([torch.full_like(raised_ridge, ridge), *retries])
    candidates = gram + torch.diag_embed(ridges[..., None].expand(*ridges.shape, k))
    if ridge == 0:
        candidates = candidates - torch.diag_embed(SINGULAR_TOLERANCE * relative_tolerance * gram.diagonal(0, -2, -1))
    factor, info = torch.linalg.cholesky_ex(candidates)
    pivots, diagonal = factor.diagonal(dim1=-2, dim2=-1).square(), candidates.diagonal(dim1=-2, dim2=-1)
    is_positive_definite = (info == 0) & (pivots > relative_tolerance * diagonal).all(-1)
    min_ridge = torch.where(is_positive_definite, ridges, torch.inf).amin(0)
    return torch.where(is_positive_definite.any(0), min_ridge, torch.nan)


def solve_normal_equations(gram: Tensor, moments: Tensor, ridge: float) -> Tensor:
    """`[..., k, k]` and `[..., k, 1]` to `[..., k, 1]`."""
    ridges = find_min_ridge(gram.detach(), ridge)[..., None, None]
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    # A failed system factors the identity. Its solution is then multiplied by NaN, so that its gradients are NaN too.
    factor = torch.linalg.cholesky_ex(torch.where(ridges.isnan(), identity, gram + ridges * identity)).L
    intermediate = torch.linalg.solve_triangular(factor, moments, upper=False)
    return torch.linalg.solve_triangular(factor.mT, intermediate, upper=True) * (1 + 0 * ridges)


def least_squares(regression: Regression, ridge: float) -> tuple[Tensor, Tensor]:
    """The coefficients, and the Gram matrices without the ridge."""
    features = regression.features
    rows, weighted = compute_weighted_rows(regression, get_widest_float(features.device))
    products = weighted[..., :-1].mT @ rows
    gram, moments = products[..., :-1], products[..., -1:]
    return solve_normal_equations(gram, moments, ridge)[..., 0].to(features.dtype), gram.to(features.dtype)


def compute_least_squares_tangents(
    regression: Regression, ridge: float, feature_tangents: Tensor, target_tangents: Tensor
) -> tuple[Tensor, Tensor]:
    """The tangents of both results of `least_squares`."""
    features = regression.features
    dtype = get_widest_float(features.device)
    rows, weighted = compute_weighted_rows(regression, dtype)
    tangent_rows, _ = compute_weighted_rows(
        regression._replace(features=feature_tangents, targets=target_tangents), dtype
    )
    products, half_tangents = (weighted.mT @ rows)[..., :-1, :], weighted.mT @ tangent_rows
    product_tangents = (half_tangents + half_tangents.mT)[..., :-1, :]
    gram, gram_tangents = products[..., :-1], product_tangents[..., :-1]
    solution = solve_normal_equations(gram, products[..., -1:], ridge)
    tangents = solve_normal_equations(gram, product_tangents[..., -1:] - gram_tangents @ solution, ridge)
    return tangents[..., 0].to(features.dtype), gram_tangents.to(features.dtype)


def compute_loss(predictions: Tensor, loss: ShootingLoss) -> tuple[Tensor, Tensor]:
    """The shooting loss, and its gradient with respect to `predictions`."""
    errors = predictions - loss.data
    weighted_errors = loss.fit_weights * errors
    factors = weighted_errors.addcmul(loss.gap_weights, errors.sign(), value=loss.term)
    return (factors * errors).sum().nan_to_num(torch.inf, torch.inf), factors + weighted_errors


class TorchBackend(Backend):
    """Autograd differentiates its ops, so it has no backward passes."""

    name = "torch"
    integrate = staticmethod(integrate)
    least_squares = staticmethod(least_squares)

    def get_status(self) -> str:
        return f"available (torch {torch.__version__})"
