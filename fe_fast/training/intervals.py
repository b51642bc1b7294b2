"""Calibrates the standard deviations of `predict` against the errors of predictions on the training data.

Each system is adapted to on a short recording, as a new one would be, and then predicted from random rows.
"""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.trajectories import Trajectories, accumulate_times
from ..models.calibration import HORIZON_COUNT, IntervalFit
from ..models.dynamics import Dynamics
from ..models.estimation import estimate_coefficients
from ..models.family import Family
from ..models.prediction_error import average_by_group, compute_errors
from ..models.uncertainty import PERSISTENT_SOURCES, compute_system_factors, get_horizon_positions, propagate_errors
from ..ops.step_limit import STEP_TOLERANCE
from .sampler import Batch, Sampler

COVERAGE, NORMAL_QUANTILE = 0.95, 1.96
WINDOW_COUNTS = {4: 1536, 24: 384, 128: 192}  # by the number of steps
# There are fewer windows after a shorter training, and where their Jacobians would take more memory.
FULL_LOSS_COUNT, FULL_STATE_DIM, MIN_WINDOW_COUNT = 1000, 8, 4
MAX_SYSTEMS, FITTED_FRACTION, MIN_FITTED_STEPS, MAX_FITTED_STEPS = 64, 0.25, 32, 256
MIN_POINT_COUNT = 16  # for a horizon's quantile
EXTRAPOLATED_ROWS = 3  # the longest horizons have few windows, so they and all beyond take the largest of these factors
ITERATION_COUNT, DEGREES_OF_FREEDOM, MAX_FITTED_POINTS = 40, 30, 8192
# The data cannot rule out a persistent error of this share of the variance, which may dominate at longer horizons.
MIN_PERSISTENT_SHARE = 0.05
MIN_REGRESSION_SYSTEMS, RIDGES = 5, (1e6, 1, 0.3, 0.1, 0.03)  # relative to the coefficients' total sum of squares


class _Points(NamedTuple):
    """Predicted points, on the CPU."""

    errors: Tensor  # [N, d]
    variances: Tensor  # [N, d, sources]
    rows: Tensor  # [N], of the nearest horizon in `IntervalFit.factors`
    systems: Tensor  # [N]


@torch.no_grad()
def calibrate_intervals(model: Dynamics, data: Trajectories, loss_count: int) -> IntervalFit | None:
    """`data` is scaled, and `loss_count` measures the training's effort. None if too few predictions are finite."""
    coefficients = model.get_mean_coefficients().expand(len(data.system_sizes), -1, -1)
    if isinstance(model, Family):
        data = data.keep_steps(data.get_system_indices() % ceil(len(data.system_sizes) / MAX_SYSTEMS) == 0)
        coefficients = estimate_coefficients(model, _keep_first_steps(data)).coefficients
    sampler, max_steps = Sampler(model, data, is_uniform=True), int(data.get_segment_lengths().max()) - 1
    substeps = max(ceil(sampler.step_size / model.calibration.max_step - STEP_TOLERANCE), 1)
    fraction = min(loss_count / FULL_LOSS_COUNT, (FULL_STATE_DIM / model.state_dim) ** 2, 1) / substeps
    batches = [
        sampler.draw_batch(step_count, max(int(fraction * window_count), MIN_WINDOW_COUNT), min(step_count, max_steps))
        for step_count, window_count in WINDOW_COUNTS.items()
    ]
    parts = [_predict_points(model, batch, coefficients) for batch in batches]
    errors, variances, rows, systems = map(torch.cat, zip(*parts, strict=True))
    point_counts = rows.bincount(minlength=HORIZON_COUNT)
    if point_counts.max() < MIN_POINT_COUNT:
        return None

    stride = slice(None, None, len(rows) // MAX_FITTED_POINTS + 1)
    weights = _fit_source_weights(errors[stride], variances[stride], 1 / point_counts[rows[stride]])
    weights = _raise_persistent_weights(weights, variances, rows)
    scores = (errors.abs() / (variances @ weights).sqrt()).nan_to_num(0, 0)
    coefficients = coefficients.cpu().double()
    system_terms = _fit_system_terms(scores, systems, coefficients.flatten(1))
    scores = scores / compute_system_factors(system_terms, coefficients)[systems]
    return IntervalFit(weights, _fit_factors(scores, rows, point_counts), system_terms)


def _keep_first_steps(data: Trajectories) -> Trajectories:
    sizes, systems = torch.tensor(data.system_sizes, device=data.dt.device), data.get_system_indices()
    step_indices = data.get_row_indices(data.dt > 0)
    return data.keep_steps(step_indices < (FITTED_FRACTION * sizes).clamp(MIN_FITTED_STEPS, MAX_FITTED_STEPS)[systems])


def _predict_points(model: Dynamics, batch: Batch, coefficients: Tensor) -> _Points:
    """Without the padding and the predictions that diverged."""
    states, dt, controls = batch.windows
    propagation = propagate_errors(model, states[:, 0], dt, coefficients[batch.systems], controls)
    errors = compute_errors(model, propagation.states, batch.windows).cpu().double()
    variances = propagation.variances[:, 1:].cpu().double()
    rows = get_horizon_positions(accumulate_times(dt)[:, 1:] / model.calibration.time_scale).round().long()
    is_valid = (dt.cpu() > 0) & (errors.sum(-1) + variances.sum((-2, -1))).isfinite()
    return _Points(*(part.cpu()[is_valid] for part in (errors, variances, rows, batch.systems[:, None].expand_as(dt))))


def _fit_source_weights(errors: Tensor, variances: Tensor, point_weights: Tensor) -> Tensor:
    """Maximises a Student t likelihood of `errors` `[N, d]`, by multiplicative updates of the weights."""
    squares, point_weights = errors.square().flatten(), point_weights[:, None].expand_as(errors).flatten()
    variances = variances.flatten(0, 1)
    # Each source starts with the weight at which it alone would explain the median error.
    weights = (squares[:, None] / variances).nanmedian(0).values.nan_to_num(1, 1).clamp(min=1e-12)
    for _ in range(ITERATION_COUNT):
        totals = (variances @ weights).clamp(min=1e-300)
        distances = (squares / totals).clamp(max=1e300)
        shares = variances * weights * (point_weights / totals)[:, None]
        influences = (DEGREES_OF_FREEDOM + 1) * distances / (DEGREES_OF_FREEDOM + distances)
        weights = weights * ((influences @ shares) / shares.sum(0)).nan_to_num(1).clamp(0.1, 10)
    return weights


def _raise_persistent_weights(weights: Tensor, variances: Tensor, rows: Tensor) -> Tensor:
    """So that each has at least `MIN_PERSISTENT_SHARE` of the variance at the horizon where its share is largest."""
    shares = (variances[..., PERSISTENT_SOURCES] / (variances @ weights)[..., None]).nan_to_num(0, 0).mean(1)
    min_weights = (MIN_PERSISTENT_SHARE / average_by_group(shares, rows, HORIZON_COUNT).amax(0)).nan_to_num(0, 0)
    weights = weights.clone()
    weights[PERSISTENT_SOURCES] = weights[PERSISTENT_SOURCES].maximum(min_weights)
    return weights


def _fit_system_terms(scores: Tensor, systems: Tensor, coefficients: Tensor) -> Tensor:
    """Ridge regression of each system's log error on its coefficients `[S, q k]`, as in `IntervalFit.system_terms`.

    Each state takes the ridge with the lowest leave-one-out error. The first ridge removes the dependence.
    """
    levels = average_by_group(scores, systems, len(coefficients))
    is_used = systems.bincount(minlength=len(coefficients)) >= MIN_POINT_COUNT
    levels, coefficients = levels[is_used].clamp(min=1e-12).log(), coefficients[is_used]
    levels, deviations = levels - levels.mean(0), coefficients - coefficients.mean(0)
    gram = deviations @ deviations.mT
    if len(levels) < MIN_REGRESSION_SYSTEMS or not gram.trace() > 0:
        return scores.new_zeros(3, scores.shape[1])
    identity = torch.eye(len(gram), dtype=gram.dtype)
    inverses = torch.linalg.inv(gram + gram.trace() * gram.new_tensor(RIDGES)[:, None, None] * identity)
    residual_maps = identity - gram @ inverses - 1 / len(gram)
    losses = (residual_maps @ levels / residual_maps.diagonal(dim1=-2, dim2=-1)[..., None]).square().sum(1)
    slopes = (deviations.mT @ inverses @ levels).take_along_dim(losses.argmin(0)[None, None], dim=0)[0]
    return torch.cat([torch.stack([levels.amin(0), levels.amax(0), -coefficients.mean(0) @ slopes]), slopes])


def _fit_factors(scores: Tensor, rows: Tensor, point_counts: Tensor) -> Tensor:
    """From errors in standard deviations, `[N, d]`. A horizon with too few takes the nearest fitted factor."""
    fitted_rows = (point_counts >= MIN_POINT_COUNT).nonzero()[:, 0]
    quantiles = torch.stack([scores[rows == row].quantile(COVERAGE, dim=0) for row in fitted_rows])
    quantiles[-1] = quantiles[-EXTRAPOLATED_ROWS:].amax(0)
    nearest = (torch.arange(HORIZON_COUNT)[:, None] - fitted_rows).abs().argmin(1)
    return torch.where(quantiles > 0, quantiles / NORMAL_QUANTILE, 1)[nearest]
