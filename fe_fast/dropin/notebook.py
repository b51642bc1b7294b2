"""Fused versions of the Van der Pol notebook's two functions, with the same signatures and results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.cpp_trajectory_fit import fit_trajectories
from ..ops.fields import Field, find_vector_field
from ..ops.increments import increments
from ..ops.least_squares import least_squares
from ..ops.rollout import rollout
from ..ops.validation import make_shape_error, validate_floating

RIDGE = 1e-6


def compute_coefficients_ls(basis_fns: Field, trajectory: Tensor, time_diffs: Tensor) -> Tensor:
    """Fits one Euler step to each transition, independently for each dimension, with a ridge of 1e-6.

    `FunctionEncoder.adapt` is far more accurate, since it fits the dynamics that are then integrated.

    Args:
        basis_fns: A `GroupedMLP`, or a list of modules. Those that are not plain MLPs of one architecture run unfused.
        trajectory: `[..., T, d]`.
        time_diffs: `[..., T - 1]`.

    Returns:
        The coefficients, `[..., d, k]`.
    """
    if validate_floating("trajectory", trajectory).ndim < 2:
        raise make_shape_error("trajectory", "[..., T, d]", trajectory)
    n_steps = trajectory.shape[-2] - 1
    if isinstance(time_diffs, Tensor):
        if time_diffs.ndim > 0 and time_diffs.shape[-1] not in (n_steps, 1):
            raise make_shape_error("time_diffs", f"[..., {n_steps}]", time_diffs)
        if time_diffs.ndim == 1 and trajectory.ndim > 2:
            time_diffs = time_diffs.expand(*trajectory.shape[:-2], -1)
    field = find_vector_field(basis_fns)
    if field is not None:
        coefficients = fit_trajectories(field, trajectory, time_diffs, RIDGE)
        if coefficients is not None:
            return coefficients
    start_states = trajectory.narrow(-2, 0, n_steps)
    features = increments(field or basis_fns, start_states, time_diffs, method="euler")
    return least_squares(features, trajectory.diff(dim=-2), ridge=RIDGE, per_dim=True)


def predict_with_encoder(
    basis_fns: Field, coeffs: Tensor, x0: Tensor, t_span: Sequence[float], n_points: int = 200
) -> tuple[Tensor, Tensor]:
    """Returns `n_points` equally spaced times over `t_span`, and the RK4 solution `[n_points, d]` at those times."""
    times = torch.linspace(t_span[0], t_span[1], n_points, dtype=coeffs.dtype).to(coeffs.device)
    initial_state = torch.as_tensor(x0).to(coeffs)
    return times, rollout(basis_fns, initial_state, times, coeffs)
