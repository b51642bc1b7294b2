"""Validates and plans a rollout, or finds its plan in the cache."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..backends.pure_torch import Nets
from ..core.operands import Operands
from ..core.problem import Problem, VectorField
from .fields import Field
from .grouped_mlp import GroupedMLP
from .integration import IntegrationPlan, plan_integration
from .plan_cache import find_plan, get_rollout_key, store_plan


def plan_rollout(
    validate_rollout: Callable[..., tuple[Nets, Problem, Operands]],
    net: Field,
    x0: Tensor,
    times: Tensor,
    coefficients: Tensor | None,
    controls: Tensor | None,
    /,
    **options: Any,
) -> tuple[Nets, Problem, Operands, IntegrationPlan | None]:
    """What `validate_rollout` returns, and the plan. A problem with a `max_step` has no plan, and needs `solve`."""
    key = None
    if type(net) is GroupedMLP:
        field = VectorField(net.architecture, net.weight)
        key = get_rollout_key(
            ("rollout", field.architecture.key), options, field.weight, x0, times, coefficients, controls
        )
        plan = find_plan(key)
        if plan is not None:
            dt = times.diff()
            dt = dt if dt.dtype is x0.dtype else dt.to(x0.dtype)
            return field, plan.problem, Operands(x0, dt, None, controls, coefficients), plan

    nets, problem, operands = validate_rollout(net, x0, times, coefficients, controls, **options)
    if problem.max_step is not None:
        return nets, problem, operands, None
    plan = plan_integration(nets, problem, operands)
    # A cached plan gets the caller's tensors as they are, and the plain differences of the times.
    if key is not None and operands.x is x0 and operands.controls is controls and operands.coefficients is coefficients:
        assert operands.dt is not None
        if operands.start is None and operands.dt.shape == (*times.shape[:-1], times.shape[-1] - 1):
            store_plan(key, plan)
    return nets, problem, operands, plan
