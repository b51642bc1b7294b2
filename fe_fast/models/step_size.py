"""Finds the longest RK4 step that integrates a model accurately, by step doubling."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..ops.rollout import rollout

if TYPE_CHECKING:
    from .dynamics import Dynamics

STEP_TOLERANCE = 6e-4  # RMS error of the scaled state in one time scale
ERROR_FRACTION = 0.01  # of the model's own relative error, which is the tolerance if that is larger
# In units of the time scale, in descending order.
CANDIDATE_STEPS = [0.25 * 2 ** (-index / 3) for index in range(18)]


@torch.no_grad()
def find_max_step(
    model: "Dynamics", states: Tensor, controls: Tensor | None, coefficients: Tensor, relative_error: float = 0
) -> float:
    """Tries each candidate at the scaled states `[N, d]`, controls `[N, m]` and coefficients `[N, q, k]`."""
    candidates = states.new_tensor(CANDIDATE_STEPS)
    spans = 2 * model.calibration.time_scale * candidates  # two steps, so that an unstable one shows
    times = torch.stack([0 * spans, spans], dim=-1)[:, None]
    operands = model.bind_coefficients(coefficients[None], None if controls is None else controls[None, :, None], 1)
    coarse, fine = (
        rollout(model.net, states[None], times, *operands, substeps=count, physics=model.scaled_physics)[..., 1, :]
        for count in (2, 4)
    )
    is_finite = fine[-1].isfinite().all(-1)
    errors = (coarse - fine)[:, is_finite].square().mean((1, 2)).sqrt() / (2 * candidates)
    inaccurate_indices = (~(errors <= max(STEP_TOLERANCE, ERROR_FRACTION * relative_error))).nonzero()[:, 0].tolist()
    index = min(max(inaccurate_indices, default=-1) + 1, len(CANDIDATE_STEPS) - 1)
    return model.calibration.time_scale * CANDIDATE_STEPS[index]
