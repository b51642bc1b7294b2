"""Batched ridge regression."""

from math import inf
from operator import is_
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..backends.interface import Route
from ..backends.selection import REGISTERED_OP, TORCH, TRANSFORM_RULES, get_backend_name, select_backend, select_route
from ..core._compat import enable_autograd_in_op, get_direct_apply, is_traced
from ..core.arguments import check_element_count, validate_number
from ..core.problem import Regression
from .autograd import disable_autocast, needs_torch_backward, requires_gradient, run_torch_backward
from .least_squares_rules import LeastSquaresRules, backpropagate_gram
from .plan_cache import find_plan, get_plan_key, store_plan
from .validation import broadcast, make_shape_error, validate_floating, validate_tensor, validate_weights

_SIZE_REMEDY = "check that features is [..., N, d, k], or pass fewer systems in one call"


@overload
def least_squares(
    features: Tensor,
    targets: Tensor,
    ridge: float = ...,
    per_dim: bool = ...,
    weights: Tensor | None = ...,
    return_gram: Literal[False] = ...,
) -> Tensor: ...
@overload
def least_squares(
    features: Tensor,
    targets: Tensor,
    ridge: float = ...,
    per_dim: bool = ...,
    weights: Tensor | None = ...,
    *,
    return_gram: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def least_squares(
    features: Tensor,
    targets: Tensor,
    ridge: float = 1e-6,
    per_dim: bool = False,
    weights: Tensor | None = None,
    return_gram: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Solves (G'WG + ridge I) c = G'Wy for each system, in float64. G'WG is a sum over the points, not a mean.

    Args:
        features: G, `[..., N, d, k]`.
        targets: y, `[..., N, d]`.
        ridge: With 0, a singular system gives NaN. If positive, it is raised for a system that needs more.
        per_dim: Whether each of the d dimensions gets coefficients of its own (q = d) or all share them (q = 1).
        weights: `[..., N]`. A point of weight 0 is ignored, whatever it holds. A negative weight gives NaN.
        return_gram: Whether to return G'WG as well, `[..., q, k, k]`, without the ridge.

    Returns:
        The coefficients, `[..., q, k]`.
    """
    if getattr(ridge, "requires_grad", False):
        raise TypeError("ridge must be a number, got a tensor that requires grad; to learn it, scale the features")
    ridge = validate_number("ridge", ridge)
    if not 0 <= ridge < inf:
        raise ValueError(f"ridge must be finite and at least 0, got {ridge}")

    regression = Regression(features, targets, weights, bool(per_dim))
    key = get_plan_key(("least_squares", regression.per_dim), features, targets, weights)
    route = find_plan(key)
    if route is None:
        regression = _validate_regression(*regression)
        fallback_reason = None
        if requires_gradient((regression.weights,)):
            fallback_reason = "gradients of weights need the torch backend"
        route = select_backend(regression, regression[:3], fallback_reason)
        # A cached route gets the caller's tensors as they are, so it must not be one that needs a cast or an expansion.
        # That includes the torch backend's route for half precision, which autocast would cast.
        if key is not None and route.backend is not TORCH and all(map(is_, regression, (features, targets, weights))):
            store_plan(key, route)

    if route.kernel is REGISTERED_OP:
        coefficients, gram, _ = least_squares_op(*regression, ridge, get_backend_name())
    elif route.kernel is TRANSFORM_RULES:
        coefficients, gram, _ = LeastSquaresRules(regression.per_dim, ridge, get_backend_name()).apply(*regression[:3])
    elif route.backend is not TORCH and requires_gradient(regression[:3]):
        coefficients, gram = _apply(*regression, ridge, route, return_gram)
    else:
        coefficients, gram, _ = _solve_on_route(route, regression, ridge, return_gram, False)
    return (coefficients, gram) if return_gram else coefficients


def _validate_regression(features: Tensor, targets: Tensor, weights: Tensor | None, per_dim: bool) -> Regression:
    features = validate_floating("features", features)
    targets = validate_tensor("targets", targets, features, "the features")
    shape = features.shape
    if len(shape) < 3 or shape[-1] == 0:
        raise make_shape_error("features", "[..., N, d, k] with k at least 1", features)
    points, dims, k = shape[-3:]
    if targets.shape[-2:] != (points, dims):
        raise make_shape_error("targets", f"[..., {points}, {dims}]", targets)
    if weights is not None:
        weights = validate_weights(weights, points, features, "the features")
    check_element_count("features", tuple(shape), _SIZE_REMEDY, features)
    check_element_count("a Gram matrix and its factor", (2, k, k), _SIZE_REMEDY, features, torch.float64)
    if targets.shape == shape[:-1] and (weights is None or weights.shape == shape[:-2]):
        return Regression(features, targets, weights, per_dim)
    batch, _ = broadcast(("features", "targets", "weights"), (features, targets, weights), (3, 2, 1))
    weights = None if weights is None else weights.expand(*batch, points)
    return Regression(features.expand(*batch, points, dims, k), targets.expand(*batch, points, dims), weights, per_dim)


def _allocate_outputs(regression: Regression, with_gram: bool, with_factors: bool) -> tuple[Tensor, Any, Any]:
    features, shape = regression.features, regression.get_solution_shape()
    k = shape[-1]
    if with_gram or with_factors:
        check_element_count("the Gram matrices", (*shape, k), _SIZE_REMEDY, features)
    return (
        features.new_empty(*shape),
        features.new_empty((*shape, k)) if with_gram else None,
        features.new_empty((*shape[:-1], k + 1, k), dtype=torch.float64) if with_factors else None,
    )


def _solve_on_route(
    route: Route, regression: Regression, ridge: float, with_gram: bool, with_factors: bool
) -> tuple[Tensor, Any, Any]:
    """The coefficients, the Gram matrices and, from a compiled backend, the factors."""
    backend: Any = route.backend
    if backend is TORCH:
        with disable_autocast(regression.features):
            coefficients, gram = TORCH.least_squares(regression, ridge)
        return coefficients, gram, None
    coefficients, gram, factors = _allocate_outputs(regression, with_gram, with_factors)
    backend.least_squares(route.kernel, regression, ridge, coefficients, factors, gram)
    return coefficients, gram, factors


def _run_backward(ctx: Any, grad_output: Tensor | None, grad_gram: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    """Of both `_LeastSquares`, whose route is a `Route`, and the registered op, whose route is a backend's name."""
    features, targets, weights, factors = ctx.saved_tensors
    per_dim, ridge, route = ctx.options
    regression = Regression(features, targets, weights, per_dim)
    needs_features, needs_targets = needs_grad = ctx.needs_input_grad[:2]
    grad_features = grad_targets = None
    if not needs_features:
        grad_gram = None
    if any(needs_torch_backward(gradient) for gradient in (grad_output, grad_gram) if gradient is not None):

        def solve_inputs(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return TORCH.least_squares(Regression(features, targets, weights, per_dim), ridge)

        grad_features, grad_targets = run_torch_backward(
            solve_inputs, (features, targets), needs_grad, (grad_output, grad_gram)
        )
    else:
        if grad_output is not None and (isinstance(route, str) or is_traced()):
            backend_name = route if isinstance(route, str) else route.backend.name
            gradients = least_squares_backward_op(grad_output, factors, *regression, ridge, backend_name)
            grad_features, grad_targets = (
                gradients[0] if needs_features else None,
                gradients[1] if needs_targets else None,
            )
        elif grad_output is not None:
            grad_features = features.new_empty(features.shape) if needs_features else None
            grad_targets = targets.new_empty(targets.shape) if needs_targets else None
            route.backend.least_squares_backward(
                route.kernel, regression, factors, grad_output, grad_features, grad_targets
            )
        if grad_gram is not None:
            through_gram = backpropagate_gram(regression, grad_gram)
            grad_features = through_gram if grad_features is None else grad_features + through_gram
    return grad_features, grad_targets, *[None] * (len(ctx.needs_input_grad) - 2)


def _save_context(ctx: Any, inputs: tuple[Any, ...], factors: Tensor) -> None:
    features, targets, weights, per_dim, ridge, route, *_ = inputs
    ctx.options = per_dim, ridge, route
    ctx.save_for_backward(features, targets, weights, factors)
    ctx.set_materialize_grads(False)


class _LeastSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        *regression, ridge, route, with_gram = inputs
        coefficients, gram, factors = _solve_on_route(route, Regression(*regression), ridge, with_gram, True)
        _save_context(ctx, inputs, factors)
        return coefficients, gram

    backward = staticmethod(_run_backward)  # type: ignore[assignment]


_apply = get_direct_apply(_LeastSquares)


# `backend` is a name as in `use_backend`. Both ops select the same route, since they have the same signature.
@torch.library.custom_op("fe_fast::least_squares", mutates_args=())
def least_squares_op(
    features: Tensor, targets: Tensor, weights: Tensor | None, per_dim: bool, ridge: float, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    regression = Regression(features, targets, weights, per_dim)
    coefficients, gram, factors = _solve_on_route(select_route(backend, regression), regression, ridge, True, True)
    if factors is None:
        factors = _allocate_outputs(regression, False, True)[2].zero_()
    return coefficients.contiguous(), gram.contiguous(), factors


def _save_op_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    _, _, factors = output
    _save_context(ctx, inputs, factors)
    ctx.mark_non_differentiable(factors)


least_squares_op.register_fake(lambda *inputs: _allocate_outputs(Regression(*inputs[:4]), True, True))
least_squares_op.register_autograd(_run_backward, setup_context=_save_op_context)


@torch.library.custom_op("fe_fast::least_squares_backward", mutates_args=())
def least_squares_backward_op(
    grad_output: Tensor,
    factors: Tensor,
    features: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    per_dim: bool,
    ridge: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    regression = Regression(features, targets, weights, per_dim)
    route: Any = select_route(backend, regression)
    grad_features, grad_targets = features.new_empty(features.shape), targets.new_empty(targets.shape)
    if route.backend is not TORCH:
        route.backend.least_squares_backward(
            route.kernel, regression, factors, grad_output, grad_features, grad_targets
        )
        return grad_features, grad_targets
    with enable_autograd_in_op():
        sources = features.detach().requires_grad_(), targets.detach().requires_grad_()
        coefficients = _solve_on_route(route, Regression(*sources, weights, per_dim), ridge, False, False)[0]
        gradients = torch.autograd.grad(coefficients, sources, grad_output)
    return grad_features.copy_(gradients[0]), grad_targets.copy_(gradients[1])


@least_squares_backward_op.register_fake
def _(grad_output: Tensor, factors: Tensor, features: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return features.new_empty(features.shape), targets.new_empty(targets.shape)
