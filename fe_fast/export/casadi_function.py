"""A model's step as a CasADi function."""

from math import inf
from typing import Any

from ..core.arguments import validate_number
from ..models.dynamics import Dynamics
from .snapshot import take_snapshot


def to_casadi(model: Dynamics, max_dt: float | None = None) -> Any:
    """A `casadi.Function` from `x`, `u`, `coefficients` and `dt` to `x_next`, in the data's units.

    It takes the same RK4 steps as `model.rollout`. `u` is the current control followed by any earlier ones, newest
    first, and `coefficients` is `[q, k]`. An input that the model does not have is empty.

    Args:
        max_dt: The graph holds enough steps for this `dt`, and one that needs more gives NaN. By default it is
            `model.time_scale`.
    """
    try:
        from .casadi_graph import build_step_function
    except ModuleNotFoundError as error:
        raise ImportError(f"to_casadi needs CasADi: pip install 'fe-fast[casadi]' ({error})") from error
    snapshot = take_snapshot(model)
    max_dt = model.time_scale if max_dt is None else validate_number("max_dt", max_dt)
    if not 0 < max_dt < inf:
        raise ValueError(f"max_dt must be positive and finite, got {max_dt}")
    return build_step_function(snapshot, max_dt)
