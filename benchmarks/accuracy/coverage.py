"""The fraction of measurements in the 95% intervals of `predict`, for a trained model on systems that it has not seen.

Each prediction starts from a measurement, and uses the covariance from `adapt`. The figures are the lowest and the
highest coverage over all horizons.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fe_fast.demos import systems
from fe_fast.evaluation import family as protocol

NORMAL_QUANTILE = 1.96
SYSTEM_COUNT, RUN_COUNT = 128, 4  # of a family
HORIZON, ADAPTATION_POINTS = 50, 300  # of a long run


def compute_coverage(mean: Tensor, std: Tensor, measurements: Tensor) -> Tensor:
    """The coverage at each horizon, `[T - 1]`, over all samples and states of `[..., T, d]`."""
    is_covered = (measurements - mean).abs() <= NORMAL_QUANTILE * std
    return is_covered.movedim(-2, 0).flatten(1).double().mean(1)[1:]


def summarize_coverage(coverage: Tensor) -> dict[str, float]:
    return {"lowest coverage": float(coverage.min()), "highest coverage": float(coverage.max())}


@torch.no_grad()
def compute_family_coverage(
    model: Any,
    family: protocol.Family,
    x0_range: tuple[float, float],
    measure: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    parameter_range: tuple[float, float] = protocol.TRAINING_RANGE,
) -> Tensor:
    """Adapts to one run of each system, and predicts others for four times as long as a training run lasts.

    Each prediction starts at a random point of a run like those of training. `measure` maps true states and times to
    recorded ones.
    """
    field = family(torch.empty(SYSTEM_COUNT, 1).uniform_(*parameter_range))
    runs = systems.simulate(
        field, torch.empty(SYSTEM_COUNT, RUN_COUNT + 1, 2).uniform_(*x0_range), protocol.RECORDING_TIMES
    )
    rows = torch.randint(runs.shape[2], (SYSTEM_COUNT, RUN_COUNT, 1, 1))
    x0 = runs[:, 1:].take_along_dim(rows, dim=2)[:, :, 0]
    coefficients, covariance = model.adapt(*measure(runs[:, 0], protocol.RECORDING_TIMES), return_covariance=True)
    states, times = measure(systems.simulate(field, x0, protocol.TEST_TIMES), protocol.TEST_TIMES)
    mean, std = model.predict(states[:, :, 0], times, coefficients[:, None], covariance=covariance[:, None])
    return compute_coverage(mean, std, states)


@torch.no_grad()
def compute_run_coverage(model: Any, states: Any, times: Any, controls: Any) -> Tensor:
    """Adapts to the start of one evenly sampled run, and predicts `HORIZON` steps from each later point."""
    states, times, controls = map(torch.as_tensor, (states, times, controls))
    first, past = slice(ADAPTATION_POINTS), model.structure.control_history
    coefficients, covariance = model.adapt(states[first], times[first], controls[first], return_covariance=True)
    windows, inputs = (
        values[ADAPTATION_POINTS - past :].unfold(0, past + HORIZON + 1, 1).mT for values in (states, controls)
    )
    past_controls = inputs[:, :past] if past else None
    prediction = model.predict(
        windows[:, past], times[: HORIZON + 1], coefficients, inputs[:, past:], covariance, past_controls
    )
    return compute_coverage(*prediction, windows[:, past:])
