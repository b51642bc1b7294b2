"""A rollout with forward tangents."""

from typing import Any

from torch import Tensor

from ..core.arguments import check_element_count
from ..core.operands import Operands, Seeds
from .fields import Field
from .rollout import validate_rollout
from .solve import solve
from .subdivision import repeat_control_seeds
from .validation import broadcast, make_shape_error, validate_tensor, validate_times

_NAMES = ("x0", "times", "times", "controls", "coefficients", "x0_tangents", "control_tangents", "coefficient_tangents")
_CORE_NDIMS = (1, 1, 1, 2, 2, 2, 3, 3)


def sensitivities(
    net: Field,
    x0: Tensor,
    times: Tensor,
    coefficients: Tensor | None = None,
    controls: Tensor | None = None,
    *,
    x0_tangents: Tensor | None = None,
    coefficient_tangents: Tensor | None = None,
    control_tangents: Tensor | None = None,
    final_only: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The states of `rollout`, and their derivatives in n directions.

    Column j of each of the three seeds is direction j's change of that argument. A missing seed is zero. With identity
    matrices as seeds, the tangents are Jacobians. Each argument has either no leading axes or all of them.

    Args:
        net, x0, times, coefficients, controls, final_only, options: As for `rollout`.
        x0_tangents: `[..., d, n]`.
        coefficient_tangents: `[..., q, k, n]`, with the q of `coefficients`.
        control_tangents: `[..., T - 1, m, n]`, or `[..., 1, m, n]` for the same change at every step.

    Returns:
        The states `[..., T, d]` and the tangents `[..., T, d, n]`, or `[..., d]` and `[..., d, n]` with `final_only`.
    """
    nets, problem, operands = validate_rollout(net, x0, times, coefficients, controls, final_only=final_only, **options)
    interval_count = validate_times("times", times, operands.x).shape[-1] - 1
    seeds = _validate_seeds(Seeds(x0_tangents, control_tangents, coefficient_tangents), operands, interval_count)
    seeds = repeat_control_seeds(seeds, problem.steps // max(interval_count, 1))
    batch, tensors = broadcast(_NAMES, (*operands, *seeds), _CORE_NDIMS)
    shape = (*batch, problem.steps // problem.save_every + 1, operands.x.shape[-1], seeds.get_tangent_count())
    check_element_count("the tangents", shape, "pass fewer samples, time points or directions in one call", operands.x)
    if batch != problem.batch:
        problem = problem._replace(batch=batch)
    states, tangents = solve(nets, problem, Operands(*tensors[:5]), Seeds(*tensors[5:]))
    return (states.select(-2, -1), tangents.select(-3, -1)) if final_only else (states, tangents)


def _validate_seeds(seeds: Seeds, operands: Operands, interval_count: int) -> Seeds:
    if seeds.is_empty():
        raise ValueError("sensitivities needs x0_tangents, coefficient_tangents or control_tangents, got none of them")
    x, _, _, controls, coefficients = operands
    x_seed, control_seed, coefficient_seed = seeds
    if x_seed is not None:
        x_seed = validate_tensor("x0_tangents", x_seed, x, "the states")
        if x_seed.ndim < 2 or x_seed.shape[-2] != x.shape[-1]:
            raise make_shape_error("x0_tangents", f"[..., {x.shape[-1]}, n]", x_seed)
    if control_seed is not None:
        control_seed = _validate_control_seed(control_seed, controls, interval_count)
    if coefficient_seed is not None:
        if coefficients is None:
            raise ValueError("coefficient_tangents needs coefficients, got coefficients=None")
        coefficient_seed = validate_tensor("coefficient_tangents", coefficient_seed, x, "the states")
        q, k = coefficients.shape[-2:]
        if coefficient_seed.shape[-3:-1] != (q, k):
            raise make_shape_error("coefficient_tangents", f"[..., {q}, {k}, n]", coefficient_seed)

    seeds = Seeds(x_seed, control_seed, coefficient_seed)
    tangent_count = seeds.get_tangent_count()
    if any(seed is not None and seed.shape[-1] != tangent_count for seed in seeds):
        named_seeds = zip(_NAMES[5:], seeds, strict=True)
        actual = ", ".join(f"{name} {list(seed.shape)}" for name, seed in named_seeds if seed is not None)
        raise ValueError(f"the last axes of all tangents must have one size n, got {actual}")
    return seeds


def _validate_control_seed(seed: Any, controls: Tensor | None, interval_count: int) -> Tensor:
    if controls is None:
        raise ValueError("control_tangents needs controls, got controls=None")
    seed, m = validate_tensor("control_tangents", seed, controls, "the states"), controls.shape[-1]
    if seed.ndim < 3 or seed.shape[-2] != m or seed.shape[-3] not in (1, interval_count, interval_count + 1):
        raise make_shape_error("control_tangents", f"[..., {interval_count} or 1, {m}, n]", seed)
    # As in `controls`, a row for the last time point is unused.
    return seed[..., :interval_count, :, :] if seed.shape[-3] > max(interval_count, 1) else seed
