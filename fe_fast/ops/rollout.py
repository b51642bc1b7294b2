"""Many steps of a mixed basis."""

from math import inf
from typing import Any

from torch import Tensor

from ..backends.pure_torch import Nets
from ..core.arguments import validate_integer, validate_number
from ..core.expression import Expression
from ..core.operands import Operands
from ..core.problem import Problem, StepControl, VectorField
from ..core.tableaus import Tableau, get_tableau
from .fields import Field, check_sizes, resolve_field
from .rollout_plans import plan_rollout
from .solve import solve
from .step_limit import find_common_step_count
from .subdivision import split_into_substeps
from .validation import broadcast, make_shape_error, validate_tensor, validate_times

MIXES = ("field", "step")
RTOL, ATOL, MAX_STEPS = 1e-3, 1e-6, 1000
_MAX_INT32 = 2**31 - 1  # the kernels count attempts in 32 bits


def rollout(
    net: Field,
    x0: Tensor,
    times: Tensor,
    coefficients: Tensor | None = None,
    controls: Tensor | None = None,
    method: str | Tableau = "rk4",
    mix: str = "field",
    substeps: int = 1,
    time_input: str | None = None,
    final_only: bool = False,
    rtol: float = RTOL,
    atol: float = ATOL,
    max_steps: int = MAX_STEPS,
    max_step: float | None = None,
    physics: Expression | None = None,
) -> Tensor:
    """The states at `times`, `[..., T, d]`, with `x0` first.

    Each argument has either no leading axes or all of them, where size 1 broadcasts.

    Args:
        net: A `GroupedMLP`, or any callable or list of callables, whose input is [time, state, control].
        x0: `[..., d]`.
        times: `[..., T]`, in any real dtype. Steps may be uneven, zero or negative.
        coefficients: `[..., q, k]`, where q is 1 or d. None for a single net.
        controls: `[..., T - 1, m]`, each held until the next time point. With T rows the last is unused.
        method: "euler", "midpoint", "rk4" (the classical rule), "tsit5" (adaptive) or a `Tableau`.
        mix: "field" integrates the mixed nets. "step" lets each net take its own step, and mixes the increments.
        substeps: Equal steps between two time points, for a fixed-step method.
        time_input: None, "step" for the time since the last time point, or "absolute".
        final_only: Whether to return only the last state, `[..., d]`.
        rtol, atol: An adaptive step's error may be `atol + rtol * |x|`, in the root mean square over the state.
        max_steps: A sample that needs more adaptive attempts between two time points is NaN from there on.
        max_step: Each sample crosses each interval dt in `ceil(|dt| / max_step)` equal steps, times `substeps`. On a
            GPU this waits for `times`. In a CUDA graph, which cannot add steps, a longer interval gives NaN.
        physics: Known dynamics of [time, state, control], which are added to the mixed nets. It needs mix="field".
    """
    nets, problem, operands, plan = plan_rollout(
        validate_rollout,
        net,
        x0,
        times,
        coefficients,
        controls,
        method=method,
        mix=mix,
        substeps=substeps,
        time_input=time_input,
        final_only=final_only,
        rtol=rtol,
        atol=atol,
        max_steps=max_steps,
        max_step=max_step,
        physics=physics,
    )
    states = solve(nets, problem, operands)[0] if plan is None else plan.run(nets, operands)
    return states[..., -1, :] if final_only else states


def validate_rollout(
    net: Field,
    x0: Tensor,
    times: Tensor,
    coefficients: Tensor | None,
    controls: Tensor | None,
    method: str | Tableau = "rk4",
    mix: str = "field",
    substeps: int = 1,
    time_input: str | None = None,
    final_only: bool = False,
    rtol: float = RTOL,
    atol: float = ATOL,
    max_steps: int = MAX_STEPS,
    max_step: float | None = None,
    physics: Expression | None = None,
) -> tuple[Nets, Problem, Operands]:
    n_coefficients = coefficients.shape[-1] if isinstance(coefficients, Tensor) and coefficients.ndim else 1
    nets, x0 = resolve_field(net, "x0", x0, n_coefficients)
    tableau = get_tableau(method)
    if mix not in MIXES:
        raise ValueError(f"mix must be one of {list(MIXES)}, got {mix!r}")
    substeps = validate_integer("substeps", substeps)
    control = validate_step_control(mix, substeps, rtol, atol, max_steps) if tableau.error else None
    times = validate_times("times", times, x0)
    if times.ndim == 0 or times.shape[-1] == 0:
        raise make_shape_error("times", "[..., T] with T at least 1", times)
    steps = times.shape[-1] - 1
    controls = None if controls is None else validate_controls(controls, x0, steps)
    check_sizes(nets, "x0", x0, controls, time_input)
    if physics is not None:
        _check_physics(physics, mix, x0, controls, time_input)
    k = nets.weight.shape[0] if isinstance(nets, VectorField) else n_coefficients
    if coefficients is not None:
        coefficients = validate_coefficients(coefficients, x0, k)
    elif k > 1:
        raise ValueError(f"a basis of {k} nets needs coefficients of shape [..., 1 or {x0.shape[-1]}, {k}], got None")

    dt, start = times.diff(), None
    if dt.dtype is not x0.dtype:
        dt = dt.to(x0.dtype)
    if time_input == "absolute":
        start = times[..., :-1].to(x0.dtype)
    elif time_input == "step":
        start = x0.new_zeros(steps)
    names = ("x0", "times", "times", "controls", "coefficients")
    batch, tensors = broadcast(names, (x0, dt, start, controls, coefficients), (1, 1, 1, 2, 2))
    if max_step is not None:
        max_step, substeps = _validate_max_step(max_step, dt, substeps)
    save_every = max(steps, 1) if final_only else 1
    problem = Problem(tableau, mix, batch, steps, save_every, control, max_step, physics)
    if substeps == 1:
        return nets, problem, Operands(*tensors)
    return nets, *split_into_substeps(problem, Operands(*tensors), substeps)


def _check_physics(physics: Any, mix: str, x0: Tensor, controls: Tensor | None, time_input: str | None) -> None:
    if not isinstance(physics, Expression):
        raise TypeError(f"physics must be an Expression, as trace_physics returns, got a {type(physics).__name__}")
    if mix != "field":
        raise ValueError(f'physics is added to the mixed field, so it needs mix="field", got mix={mix!r}')
    time, d, m = int(time_input is not None), x0.shape[-1], 0 if controls is None else controls.shape[-1]
    if physics.n_inputs != time + d + m or physics.n_outputs != d:
        raise ValueError(
            f"physics must map {time + d + m} inputs ({time} for time_input={time_input!r}, {d} for the state and {m} "
            f"for the controls) to {d} outputs, got {physics.n_inputs} inputs and {physics.n_outputs} outputs"
        )


def _validate_max_step(max_step: float, dt: Tensor, substeps: int) -> tuple[float | None, int]:
    """`max_step` and `substeps`. The first becomes None if the second can stand for it."""
    if type(max_step) is not float:
        max_step = validate_number("max_step", max_step)
    if not max_step > 0:
        raise ValueError(f"max_step must be positive, or None for no limit, got {max_step}")
    step_count = 1 if max_step == inf else find_common_step_count(dt, max_step)
    return (max_step, substeps) if step_count is None else (None, substeps * step_count)


def validate_step_control(mix: str, substeps: int, rtol: float, atol: float, max_steps: int) -> StepControl:
    if mix != "field":
        raise ValueError('an adaptive method needs mix="field": with mix="step" the model depends on the step size')
    if substeps != 1:
        raise ValueError(f"an adaptive method chooses its own steps, got substeps={substeps}; tighten rtol instead")
    rtol, atol = validate_number("rtol", rtol), validate_number("atol", atol)
    if not (0 <= rtol < inf and 0 <= atol < inf and rtol + atol > 0):
        raise ValueError(f"rtol and atol must be finite, at least 0 and not both 0, got {rtol:g} and {atol:g}")
    return StepControl(rtol, atol, min(validate_integer("max_steps", max_steps), _MAX_INT32))


def validate_controls(controls: Any, x0: Tensor, steps: int) -> Tensor:
    controls = validate_tensor("controls", controls, x0, "the states")
    if controls.ndim < 2 or controls.shape[-2] not in (steps, steps + 1):
        raise make_shape_error("controls", f"[..., {steps} or {steps + 1}, m] for {steps + 1} time points", controls)
    return controls if controls.shape[-2] == steps else controls[..., :-1, :]


def validate_coefficients(coefficients: Any, x0: Tensor, k: int | None) -> Tensor:
    coefficients = validate_tensor("coefficients", coefficients, x0, "the states")
    d, shape = x0.shape[-1], coefficients.shape
    if k is None:
        k = shape[-1] if shape else 1
    if len(shape) == 2 and shape[0] != 1 and x0.ndim > 1:
        remedy = "pass c[None] if the rows are state dimensions, or c[:, None] if they are samples"
        raise make_shape_error("beside a batched x0, coefficients", f"[..., 1 or {d}, {k}]", coefficients, remedy)
    if shape == (k,):
        return coefficients[None]
    if len(shape) < 2 or shape[-1] != k or shape[-2] not in (1, d):
        raise make_shape_error("coefficients", f"[..., 1 or {d}, {k}]", coefficients)
    return coefficients
