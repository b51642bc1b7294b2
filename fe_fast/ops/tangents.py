"""Runs a validated integration with forward tangents on the route that `select_backend` returns."""

from collections.abc import Sequence

from torch import Tensor

from ..backends.pure_torch import Nets
from ..backends.selection import (
    CALLABLE_REASON,
    REGISTERED_OP,
    TORCH,
    TRANSFORM_RULES,
    get_backend_name,
    select_backend,
    select_route,
)
from ..core.operands import Operands, Seeds
from ..core.problem import Problem, Sensitivity, VectorField
from .autograd import requires_gradient
from .integration_rules import IntegrationRules
from .torch_route import integrate_tangents_in_torch, run_tangent_kernel, run_with_recomputation


def integrate_tangents(field: Nets, problem: Problem, operands: Operands, seeds: Seeds) -> Sequence[Tensor]:
    """The result of `integrate`, and its tangents. `problem` has no `max_step`."""
    weight = field.weight if isinstance(field, VectorField) else None
    call = Sensitivity(field, problem, operands, seeds)  # type: ignore[arg-type]
    tensors = (weight, *operands, *seeds)
    route = select_backend(call, tensors, CALLABLE_REASON if weight is None else None)
    if route.kernel is REGISTERED_OP:  # only the op of solve.py gets here while torch is tracing
        route = select_route(get_backend_name(), call)
    if route.backend is TORCH:
        return integrate_tangents_in_torch(field, problem, operands, seeds)
    if route.kernel is not TRANSFORM_RULES and not requires_gradient(tensors):
        return run_tangent_kernel(route, call)
    rules = IntegrationRules(get_backend_name(), call.field.architecture, problem)
    if route.kernel is TRANSFORM_RULES:
        return rules.apply(*tensors)
    # The backward pass takes second derivatives, so the torch backend runs it.
    return run_with_recomputation(*tensors, lambda *_: run_tangent_kernel(route, call), rules.run_in_torch)
