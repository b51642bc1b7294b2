"""Fits each system's coefficients to its recording, by damped Gauss-Newton on the error of predictions.

The objective is a Student t likelihood of the errors, times the prior. The errors' variance is estimated along with the
coefficients, so the prior's weight follows the recording's own noise. Systems do not affect each other.

This module defines the fit, and runs it for gradients and on GPUs. csrc/estimation.cpp computes the same on the CPU.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backends.pure_torch import get_widest_float
from ..data.trajectories import Trajectories
from ..data.windows import WindowBatch, WindowSize, cover_with_windows
from .calibration import Noise
from .estimation_kernel import run_estimation_kernel
from .prediction_error import (
    FILTER_STEPS,
    MIN_VARIANCE,
    OUTLIER_THRESHOLD,
    WindowEnds,
    average_by_group,
    compute_errors,
    estimate_variance,
    filter_states,
    get_filter_noise,
    limit_errors,
    separate_noises,
)

if TYPE_CHECKING:
    from .family import Family

# Durations are in units of the model's time scale. Short windows are nearly linear in the coefficients, so a fit on
# them needs no good start. Their errors also show the noise.
SHORT_WINDOWS, LONG_WINDOWS = WindowSize(1 / 16, 1, 1), WindowSize(1.5, 2, 6)
NOISY_OVERLAP_FACTOR = 3  # more windows average out the measurement noise that is left in their starts


class StoppingRule(NamedTuple):
    """A system has converged when a further step would remove less than `tolerance` of the squared errors.

    The linearization's relative error is taken to be `curvature` times the change in the coefficients and in the scaled
    predictions. So a step with a small change needs no further integration, however much of the errors it removes.
    """

    tolerance: float
    curvature: float


SHORT_RULE, LONG_RULE = StoppingRule(0.3, 0.25), StoppingRule(0.03, 4)
MAX_ITERATIONS, DAMPING = 10, 0.3
MAX_REWEIGHTINGS = 6  # of one linearization
START_METHOD = "euler"


class Estimate(NamedTuple):
    coefficients: Tensor  # [S, q, k]
    offsets: Tensor  # [S, q k], in the prior's standard deviations
    precision_root: Tensor  # [S, q k, q k], the Cholesky factor of the offsets' posterior precision
    relative_errors: Tensor  # [S], against the error of predicting no change


class _Linearization(NamedTuple):
    errors: Tensor  # [B, T - 1, d]
    jacobians: Tensor  # [B, T - 1, d, q k]
    state_jacobians: Tensor  # [B, d, d or 0], of each window's last errors by those of its start


class _Solution(NamedTuple):
    """The minimum of the objective with linearized errors, for each system."""

    step: Tensor
    last_decrement: Tensor  # what the last reweighting removed from the objective
    variance: Tensor
    factor: Tensor  # the Cholesky factor of the Gauss-Newton matrix


def estimate_coefficients(model: "Family", data: Trajectories, is_precise: bool = True) -> Estimate:
    """`data` is scaled. Unless `is_precise`, only short windows are fitted."""
    results = run_estimation_kernel(model, data, START_METHOD, _get_kernel_settings(model, is_precise))
    if results is not None:
        return Estimate(model.prior.apply_offsets(model.prior.mean, results[0]), *results)
    system_count, is_step = len(data.system_sizes), data.dt > 0
    mean_dt = average_by_group(data.dt[is_step, None], data.get_system_indices()[is_step], system_count)
    min_variance = get_min_variance(model, mean_dt)
    fit = _Fit(model, data, SHORT_WINDOWS, min_variance, None)
    estimate = fit.minimise(fit.find_start(model.list_initial_offsets()), SHORT_RULE, has_state_jacobians=is_precise)
    if not is_precise:
        return estimate
    fit = _Fit(model, data, LONG_WINDOWS, min_variance, fit.estimate_noise(estimate.offsets))
    return fit.minimise(estimate.offsets, LONG_RULE)


def _get_kernel_settings(model: "Family", is_precise: bool) -> dict[str, Any]:
    return {
        "short_windows": SHORT_WINDOWS.scale_duration(model.calibration.time_scale),
        "long_windows": LONG_WINDOWS.scale_duration(model.calibration.time_scale),
        "short_rule": SHORT_RULE,
        "long_rule": LONG_RULE,
        "noisy_overlap_factor": NOISY_OVERLAP_FACTOR,
        "max_iterations": MAX_ITERATIONS,
        "max_reweightings": MAX_REWEIGHTINGS,
        "damping": DAMPING,
        "outlier_threshold": OUTLIER_THRESHOLD,
        "is_precise": is_precise,
    }


def get_min_variance(model: "Family", dt: Tensor) -> Tensor:
    """A short recording can be fitted too well by chance, so errors count as no smaller than they were in training."""
    return model.calibration.get_noise().get_variance(dt) + torch.finfo(dt.dtype).eps ** 2


def factor_precision(gram: Tensor) -> Tensor:
    """The Cholesky factor of `gram` plus the prior's precision, which is the identity."""
    size = gram.shape[-1]
    rounding_bound = size**2 * torch.finfo(gram.dtype).eps * gram.detach().amax((-2, -1), keepdim=True)
    identity = torch.eye(size, dtype=gram.dtype, device=gram.device)
    # A larger multiple of the identity keeps a huge Gram matrix positive definite.
    return torch.linalg.cholesky_ex(gram.addcmul(rounding_bound.clamp(min=1), identity)).L


class _Fit:
    """The objective on windows of one size."""

    def __init__(
        self, model: "Family", data: Trajectories, size: WindowSize, min_variance: Tensor, noise: Noise | None
    ) -> None:
        self.model, self.data, self.noise = model, data, noise
        self.system_count, self.dtype = len(data.system_sizes), get_widest_float(data.dt.device)
        self.min_variance = min_variance.to(self.dtype)
        overlap_factors: Tensor | int = 1
        if noise is not None:
            overlap_factors = torch.where(noise.measurement.any(-1), NOISY_OVERLAP_FACTOR, 1)[data.get_system_indices()]
        self.batches = cover_with_windows(data, size.scale_duration(model.calibration.time_scale), overlap_factors)
        if noise is not None and noise.measurement.any():
            self.batches = [_discount_unfiltered_starts(batch, noise) for batch in self.batches]
        self.point_masks = [batch.weights > 0 for batch in self.batches]
        self.point_systems = self._gather_points(
            [batch.systems[:, None].expand_as(batch.weights) for batch in self.batches]
        )
        self.point_weights = self._gather_points([batch.weights for batch in self.batches])
        self.point_count = self._sum_points(torch.ones_like(self.point_weights)) * model.state_dim
        # The latest of each system, and the offsets at which it was taken.
        self.linearizations: list[_Linearization] = []
        self.origin = torch.empty(0)

    def find_start(self, candidates: Tensor) -> Tensor:
        """For each system, the best of the offsets `candidates` `[N, q k]`.

        A model that needs only one is linear in its coefficients. Then the start is a regression on Euler steps.
        """
        candidates = candidates.to(self.dtype)
        if len(candidates) == 1:
            self.origin = candidates.expand(self.system_count, -1)
            self.linearizations = [self._linearize(batch, False, START_METHOD) for batch in self.batches]
            return self.origin + self._reweight(torch.zeros_like(self.origin)).step
        scores = []
        for offsets in candidates:
            coefficients = self._get_coefficients(offsets)
            errors = []
            for _, _, _, windows, _ in self.batches:
                predictions = self.model.integrate(
                    windows.states[:, 0], windows.dt, coefficients[None], windows.controls
                )
                errors.append(limit_errors(compute_errors(self.model, predictions, windows)))
            scores.append(self._estimate_variance(errors).log().sum(-1))
        return candidates[torch.stack(scores).argmin(0)]

    def minimise(self, offsets: Tensor, rule: StoppingRule, has_state_jacobians: bool = False) -> Estimate:
        """A step that raises the objective is shortened. The last step, which is small, is taken unchecked."""
        threshold = rule.tolerance * self.point_count
        step, is_done = torch.zeros_like(offsets), torch.zeros_like(threshold, dtype=torch.bool)
        accepted: list[Tensor] = []
        for _ in range(MAX_ITERATIONS):
            self._relinearize(offsets + step, is_done, has_state_jacobians)
            solution = self._solve(threshold)
            decrement = (solution.step[:, None] @ solution.factor).square().sum((1, 2))
            relative_error = rule.curvature**2 * self._compute_squared_change(solution, decrement)
            remainder = solution.last_decrement.maximum(relative_error.clamp(max=1) * decrement)
            objective = self._compute_objective(solution.variance)
            values = [self.origin, solution.step, decrement, remainder, objective, solution.variance, solution.factor]
            if accepted:
                _, _, decrement, _, previous_objective, previous_variance, _ = accepted
                is_better = self._compute_objective(previous_variance) < previous_objective
                rejected = [offsets, DAMPING * step, DAMPING * decrement, DAMPING * decrement, *accepted[4:]]
                values = [select_systems(is_better, *pair) for pair in zip(values, rejected, strict=True)]
                values = [select_systems(is_done, *pair) for pair in zip(accepted, values, strict=True)]
            accepted = values
            offsets, step, _, remainder, _, _, factor = accepted
            is_done = ~(remainder > threshold)
            if is_done.all():
                break
        offsets = offsets + select_systems(is_done, step, 0 * step)
        return Estimate(self._get_coefficients(offsets), offsets, factor, self._compute_relative_errors(offsets))

    def estimate_noise(self, offsets: Tensor) -> Noise:
        """Of each system, as the filter should take it. It follows `minimise` with `has_state_jacobians`."""
        parts = []
        for batch, linearization, errors in zip(
            self.batches, self.linearizations, self._extrapolate_errors(offsets - self.origin), strict=True
        ):
            lengths = (batch.windows.dt > 0).sum(-1)
            last_errors = errors[torch.arange(len(errors), device=errors.device), lengths - 1]
            jacobians, durations = linearization.state_jacobians.to(self.dtype), batch.windows.dt.to(self.dtype).sum(-1)
            parts.append((last_errors, jacobians, durations, batch.starts, batch.starts + lengths))
        ends = WindowEnds(*map(torch.cat, zip(*parts, strict=True)))
        order = ends.first_rows.argsort()
        ends = WindowEnds(*(values[order] for values in ends))
        systems, dtype = self.data.get_system_indices()[ends.first_rows], self.data.dt.dtype
        noise = separate_noises(ends, systems, self.system_count, torch.finfo(dtype).eps ** 2)
        noise = get_filter_noise(noise, average_by_group(ends.durations[:, None], systems, self.system_count))
        return Noise(*(variance.to(dtype) for variance in noise))

    def _get_coefficients(self, offsets: Tensor) -> Tensor:
        return self.model.prior.apply_offsets(self.model.prior.mean, offsets)

    def _linearize(self, batch: WindowBatch, has_state_jacobians: bool, method: str = "rk4") -> _Linearization:
        """At the offsets `origin`."""
        model, windows, gain = self.model, batch.windows, self.model.scaling.gain
        coefficients, x0 = self._get_coefficients(self.origin)[batch.systems], windows.states[:, 0]
        if self.noise is not None:
            noise = Noise(*(variance[batch.systems] for variance in self.noise))
            x0 = filter_states(model, self.data, batch.starts, batch.first_rows, coefficients, noise)
        x0_seed, seed, size = None, model.prior.get_directions(), self.origin.shape[-1]
        if has_state_jacobians:
            x0_seed, seed = pad(gain.diag(), (size, 0)), pad(seed, (0, len(gain)))
        predictions, tangents = model.integrate_tangents(
            x0, windows.dt, coefficients, windows.controls, x0_seed, seed, method
        )
        jacobians = (tangents[:, 1:] / gain[:, None]).nan_to_num(0, 0, 0)
        errors = limit_errors(compute_errors(model, predictions, windows))
        return _Linearization(errors, jacobians[..., :size], jacobians[:, -1, :, size:])

    def _relinearize(self, offsets: Tensor, is_done: Tensor, has_state_jacobians: bool) -> None:
        """Leaves out the windows of systems that have converged."""
        if not is_done.any():
            self.origin = offsets
            self.linearizations = [self._linearize(batch, has_state_jacobians) for batch in self.batches]
            return
        self.origin = select_systems(is_done, self.origin, offsets)
        for index, batch in enumerate(self.batches):
            windows = (~is_done[batch.systems]).nonzero()[:, 0]
            if len(windows):
                updated = self._linearize(batch.select_windows(windows), has_state_jacobians)
                pairs = zip(self.linearizations[index], updated, strict=True)
                self.linearizations[index] = _Linearization(*(old.index_copy(0, windows, new) for old, new in pairs))

    def _extrapolate_errors(self, step: Tensor) -> list[Tensor]:
        """The linearized errors of each batch at the offsets `origin + step`."""
        return [
            errors + (jacobians.flatten(1, 2).to(self.dtype) @ step[batch.systems, :, None]).view(errors.shape)
            for batch, (errors, jacobians, _) in zip(self.batches, self.linearizations, strict=True)
        ]

    def _solve(self, threshold: Tensor) -> _Solution:
        """Iteratively reweighted least squares, which costs far less than another integration."""
        solution = self._reweight(torch.zeros_like(self.origin))
        for _ in range(MAX_REWEIGHTINGS - 1):
            is_active = solution.last_decrement > threshold
            if not is_active.any():
                break
            pairs = zip(self._reweight(solution.step), solution, strict=True)
            solution = _Solution(*(select_systems(is_active, *pair) for pair in pairs))
        return solution

    def _reweight(self, step: Tensor) -> _Solution:
        """Solves the normal equations with the variance and the weights of the linearized errors after `step`."""
        size, all_errors = step.shape[-1], self._extrapolate_errors(step)
        variance = self._estimate_variance(all_errors)
        sums = step.new_zeros(self.system_count, size + 1, size + 1)
        for batch, errors, linearization in zip(self.batches, all_errors, self.linearizations, strict=True):
            precision = variance[batch.systems, None].reciprocal()
            distances = (errors.square() * precision).mean(-1)
            weights = (batch.weights / (1 + distances / OUTLIER_THRESHOLD))[..., None] * precision
            rows = torch.cat([linearization.jacobians, errors[..., None]], dim=-1)
            weighted = (weights[..., None] * rows).flatten(1, 2)
            if self.system_count == 1:
                sums = sums + weighted.flatten(0, 1).mT @ rows.flatten(0, 2)
            else:
                sums = sums.index_add(0, batch.systems, weighted.mT @ rows.flatten(1, 2))
        factor, gradient = factor_precision(sums[:, :-1, :-1]), sums[:, :-1, -1] + self.origin + step
        change = -torch.cholesky_solve(gradient[..., None], factor)[..., 0]
        return _Solution(step + change, -(change * gradient).sum(-1), variance, factor)

    def _compute_squared_change(self, solution: _Solution, decrement: Tensor) -> Tensor:
        """Of the coefficients, plus the mean of the scaled predictions', which `decrement` bounds."""
        directions = self.model.prior.get_directions().flatten(0, 1).to(self.dtype)
        state_variance = (solution.variance * self.model.scaling.gain.square()).sum(-1)
        return (solution.step @ directions.mT).square().sum(-1) + decrement / self.point_count * state_variance

    def _compute_objective(self, variance: Tensor) -> Tensor:
        """At the offsets `origin`."""
        errors = self._gather_points([linearization.errors for linearization in self.linearizations]).to(self.dtype)
        distances = (errors.square() / variance[self.point_systems]).mean(-1)
        penalties = errors.shape[-1] * OUTLIER_THRESHOLD * (distances / OUTLIER_THRESHOLD).log1p()
        return self._sum_points(penalties) + self.origin.square().sum(-1)

    def _estimate_variance(self, errors: list[Tensor]) -> Tensor:
        points = self._gather_points(errors).to(self.dtype)
        return estimate_variance(points, self.point_systems, self.system_count, self.min_variance)

    def _compute_relative_errors(self, offsets: Tensor) -> Tensor:
        changes = [compute_errors(self.model, batch.windows.states[:, :1], batch.windows) for batch in self.batches]
        variance = self._estimate_variance(self._extrapolate_errors(offsets - self.origin))
        return (variance.sum(-1) / self._estimate_variance(changes).sum(-1)).sqrt()

    def _gather_points(self, tensors: list[Tensor]) -> Tensor:
        """Concatenates one tensor `[B, T - 1, ...]` for each batch, without the padding."""
        return torch.cat([tensor[mask] for tensor, mask in zip(tensors, self.point_masks, strict=True)])

    def _sum_points(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.system_count).index_add(0, self.point_systems, self.point_weights * values)


def _discount_unfiltered_starts(batch: WindowBatch, noise: Noise) -> WindowBatch:
    """A window near the start of its segment has few rows to filter, so its start is noisier than the others'."""
    process, measurement = (variance[batch.systems] for variance in noise)
    row_counts = (batch.starts - batch.first_rows).clamp(max=FILTER_STEPS)[:, None] + 1
    other_variance = process * batch.windows.dt[:, :1].detach() + MIN_VARIANCE
    ratios = (other_variance + measurement / (FILTER_STEPS + 1)) / (other_variance + measurement / row_counts)
    return batch._replace(weights=batch.weights * ratios.mean(-1, keepdim=True))


def select_systems(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """`torch.where` by system."""
    return torch.where(condition.reshape(-1, *[1] * (if_true.ndim - 1)), if_true, if_false)
