"""A linear model of a model's one-step errors, fitted by Bayesian regression.

Its regressors are the step's states and controls, the controls' changes, and the residuals of the steps before. The
marginal likelihood sets how much each kind counts, so the weights stay small where residuals cannot be predicted.
"""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

LAG_COUNT = 2
# Prior variances of the weights of standardised regressors, relative to the variance that remains unexplained.
LEVEL_VARIANCES, CHANGE_VARIANCES = (0, 0.001, 0.003, 0.01, 0.03), (0, 0.003, 0.01)  # the candidates
OWN_LAG_VARIANCE, OTHER_LAG_VARIANCE = 0.1, 0.01  # for earlier residuals of the same state, and of the others
# A step counts for half when its standardised squared error and earlier residuals sum to this.
HALF_WEIGHT_SQUARE, REWEIGHTING_COUNT = 4, 2
MAX_STANDARD_RESIDUAL = 3
# The term in the levels is halved at this multiple of the recording's mean squared Mahalanobis distance. The covariance
# of that distance is widened by this fraction of the variance in training.
HALF_LEVEL_SQUARE, REGION_VARIANCE_FRACTION = 4, 1e-3
MIN_SCALE = 1e-30


class Affine(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor


class ResidualModel(NamedTuple):
    """In the data's units. The regressors are clamped, so its predictions are bounded however long a rollout is.

    A linear fit says little about levels unlike the recording's, so the term in the levels fades out there.
    """

    lower: Tensor  # [F], as are the regressors
    upper: Tensor
    terms: Affine  # from the regressors to the term in the levels `[d]`, and that in the other regressors `[d]`
    whitening: Affine  # from the inputs to a vector whose norm is 1 where the first term is halved

    def predict_residuals(self, inputs: Tensor, earlier_residuals: list[Tensor]) -> Tensor:
        """`[..., d]`, from `inputs` `[..., n]` and `LAG_COUNT` residuals `[..., d]`, oldest first."""
        regressors = torch.cat([inputs, *earlier_residuals], dim=-1).clamp(self.lower, self.upper)
        level_term, other_term = linear(regressors, *self.terms).chunk(2, dim=-1)
        distances = torch.linalg.vector_norm(linear(inputs, *self.whitening), dim=-1, keepdim=True)
        return other_term.addcdiv(level_term, 1 + distances**4)


def fit_residual_model(inputs: list[Tensor], residuals: list[Tensor], level_stds: Tensor) -> ResidualModel:
    """Each list has an entry for each run of consecutive steps, `[N, n]` and `[N, d]`.

    The first inputs are levels, and the rest are changes. `level_stds` has an entry for each level, and widens its
    scale, so that one that hardly varies in these runs gets no large weight.
    """
    all_inputs, targets = torch.cat(inputs), torch.cat(residuals)
    levels, changes = all_inputs.tensor_split([len(level_stds)], dim=-1)
    residual_scale = _compute_rms(targets)
    lag_scale = residual_scale.repeat(LAG_COUNT)
    lower = torch.cat([all_inputs.amin(0), -MAX_STANDARD_RESIDUAL * lag_scale])
    upper = torch.cat([all_inputs.amax(0), MAX_STANDARD_RESIDUAL * lag_scale])
    level_means = levels.mean(0)
    center = pad(level_means, (0, len(lower) - len(level_means)))
    scale = torch.cat([_compute_rms(levels - level_means).hypot(level_stds), _compute_rms(changes), lag_scale])

    regressors = torch.cat([all_inputs, torch.cat([_stack_lags(run) for run in residuals])], dim=-1)
    regressors = pad((regressors.clamp(lower, upper) - center) / scale, (1, 0), value=1)
    prior_variances = _list_prior_variances(1 + levels.shape[1], changes.shape[1], targets.shape[1]).to(targets)
    solution = _regress_robustly(regressors, targets / residual_scale, prior_variances) * residual_scale
    weight = solution[1:] / scale[:, None]
    bias = pad(solution[0] - center @ weight, (0, len(residual_scale)))
    terms = Affine(torch.block_diag(*weight.tensor_split([len(level_stds)])).mT, bias)
    whitening = _fit_whitening((levels - level_means) / level_stds) / level_stds
    return ResidualModel(lower, upper, terms, Affine(pad(whitening, (0, changes.shape[1])), -whitening @ level_means))


def _fit_whitening(deviations: Tensor) -> Tensor:
    """The matrix that brings the rows' mean squared norm to 1 / `HALF_LEVEL_SQUARE`, equally in all directions."""
    variances, directions = torch.linalg.eigh(deviations.mT @ deviations / len(deviations))
    widened = variances + REGION_VARIANCE_FRACTION
    mean_square = (variances / widened).sum().clamp(min=1)
    return (directions / (HALF_LEVEL_SQUARE * mean_square * widened).sqrt()).mT


def _compute_rms(values: Tensor) -> Tensor:
    return values.square().mean(0).sqrt().clamp(min=MIN_SCALE)


def _stack_lags(residuals: Tensor) -> Tensor:
    """`[N, LAG_COUNT d]`: the residuals before each one, oldest first. Those before the run are 0."""
    padded = pad(residuals[:-1], (0, 0, LAG_COUNT, 0))
    return padded.unfold(0, LAG_COUNT, 1).mT.flatten(1)


def _list_prior_variances(level_count: int, change_count: int, d: int) -> Tensor:
    """`[d, candidates, regressors]`."""
    pairs = product(LEVEL_VARIANCES, CHANGE_VARIANCES if change_count else (0,))
    inputs = torch.tensor([[level] * level_count + [change] * change_count for level, change in pairs])
    lags = torch.full((d, d), OTHER_LAG_VARIANCE).fill_diagonal_(OWN_LAG_VARIANCE).repeat(1, LAG_COUNT)
    return torch.cat([inputs.expand(d, -1, -1), lags[:, None].expand(-1, len(inputs), -1)], dim=-1)


def _regress_robustly(regressors: Tensor, targets: Tensor, prior_variances: Tensor) -> Tensor:
    """`[F, d]`, by iteratively reweighted regression. The last regressors are the earlier residuals."""
    (row_count, d), errors = targets.shape, targets
    leverages = regressors[:, -LAG_COUNT * d :].square().mean(-1, keepdim=True)
    for _ in range(REWEIGHTING_COUNT):
        squares = (errors / _compute_rms(errors)).square().mean(-1, keepdim=True) + leverages
        weights = 1 / (1 + squares / HALF_WEIGHT_SQUARE)
        gram, moments = regressors.mT @ (weights * regressors), targets.mT @ (weights * regressors)
        columns = zip(moments, (weights * targets.square()).sum(0), prior_variances, strict=True)
        solution = torch.stack([_average_posterior_means(gram, *column, row_count) for column in columns], dim=-1)
        errors = targets - regressors @ solution
    return solution


def _average_posterior_means(
    gram: Tensor, moments: Tensor, square_sum: Tensor, prior_variances: Tensor, row_count: int
) -> Tensor:
    """`[F]`: one target's weights under each of the priors `[candidates, F]`, averaged by its marginal likelihood."""
    prior_stds = prior_variances.sqrt()
    precision, moments = gram * prior_stds[:, None] * prior_stds[..., None], moments * prior_stds
    precision.diagonal(dim1=-2, dim2=-1).add_(1)
    factor = torch.linalg.cholesky(precision)
    means = torch.cholesky_solve(moments[..., None], factor)[..., 0]
    unexplained = (square_sum - (means * moments).sum(-1)).clamp(min=MIN_SCALE)
    log_likelihoods = -row_count / 2 * unexplained.log() - factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return log_likelihoods.softmax(0) @ (prior_stds * means)
