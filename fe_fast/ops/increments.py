"""One Runge-Kutta step of each net on its own."""

from operator import is_

import torch
from torch import Tensor

from ..backends.pure_torch import Nets
from ..core.operands import Operands
from ..core.problem import Problem, VectorField
from ..core.tableaus import Tableau, get_tableau
from .fields import TIME_INPUTS, Field, check_sizes, resolve_field
from .grouped_mlp import GroupedMLP
from .integration import plan_integration
from .plan_cache import find_plan, get_plan_key, store_plan
from .validation import broadcast, make_shape_error, validate_tensor, validate_times


def increments(
    net: Field,
    x: Tensor,
    dt: Tensor | float,
    controls: Tensor | None = None,
    method: str | Tableau = "rk4",
    time_input: str | None = None,
    t: Tensor | float | None = None,
) -> Tensor:
    """Each net's change of state over one step, `[..., d, k]`: the increment, not the next state.

    Args:
        net: A `GroupedMLP`, or any callable or list of callables, whose input is [time, state, control].
        x: `[..., d]`.
        dt: A number, or `[...]`.
        controls: `[..., m]`, held over the step.
        method: "euler", "midpoint", "rk4" (the classical rule) or a `Tableau`.
        time_input: None, "step" for the time within the step, or "absolute" for that plus `t`.
        t: With time_input="absolute", the time at which the step begins: a number, or `[...]`.
    """
    key = None
    if type(net) is GroupedMLP and isinstance(method, (str, Tableau)) and time_input in TIME_INPUTS:
        field = VectorField(net.architecture, net.weight)
        key = get_plan_key((field.architecture.key, method, time_input), field.weight, x, dt, t, controls)
        plan = find_plan(key)
        if plan is not None:
            return plan.run(field, Operands(x, *_convert_times(dt, t, time_input, x), controls))

    nets, operands = _validate_operands(net, x, dt, controls, time_input, t)
    tableau = get_tableau(method)
    if tableau.error:
        raise ValueError(f"increments takes one fixed step, and method {method!r} is adaptive; use rollout")
    batch, tensors = broadcast(("x", "dt", "t", "controls"), operands[:4], (1, 0, 0, 1))
    broadcast_operands = Operands(*tensors)
    plan = plan_integration(nets, Problem(tableau, "none", batch), broadcast_operands)
    # A cached plan gets the caller's tensors as they are, so it must not be one that needs a cast or an expansion.
    if key is not None and operands.x is x and operands.controls is controls and all(map(is_, operands, tensors)):
        store_plan(key, plan)
    return plan.run(nets, broadcast_operands)


def _validate_operands(
    net: Field, x: Tensor, dt: Tensor | float, controls: Tensor | None, time_input: str | None, t: Tensor | float | None
) -> tuple[Nets, Operands]:
    nets, x = resolve_field(net, "x", x)
    if controls is not None:
        controls = validate_tensor("controls", controls, x, "the states")
        if controls.ndim == 0:
            raise make_shape_error("controls", "[..., m]", controls)
    check_sizes(nets, "x", x, controls, time_input)
    if (t is not None) != (time_input == "absolute"):
        raise ValueError(
            f't is needed with time_input="absolute" and only then, got time_input={time_input!r} and t={t}'
        )
    return nets, Operands(x, *_convert_times(dt, t, time_input, x), controls)


def _convert_times(
    dt: Tensor | float, t: Tensor | float | None, time_input: str | None, like: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The operands `dt` and `start`."""
    start = None if time_input is None else _convert_time("t", 0.0 if t is None else t, like)
    return _convert_time("dt", dt, like), start


def _convert_time(name: str, value: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(value, (int, float)):
        return torch.full((), value, dtype=like.dtype, device=like.device)  # a fill, which a CUDA graph can capture
    value = validate_times(name, value, like)
    return value if value.dtype is like.dtype else value.to(like.dtype)
