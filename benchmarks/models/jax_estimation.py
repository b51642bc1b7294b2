"""`model.adapt` in JAX, for runs on one uniform grid and a model without controls. See fe_fast/models/estimation.py.

The grid is known, so the windows are constants. Tangents go through the field's Jacobian, which takes d passes through
the nets and not one for each coefficient. Everything is float32, and nothing is validated.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.scipy.linalg import cho_solve

import fe_fast
from fe_fast.data.trajectories import Trajectories
from fe_fast.data.windows import WindowSize, cover_with_windows
from fe_fast.models import estimation, prediction_error
from fe_fast.models.estimation import StoppingRule
from fe_fast.models.prediction_error import FILTER_STEPS, MAX_ERROR, MIN_VARIANCE, OUTLIER_THRESHOLD

from ..implementations.jax_peers import Array, to_jax
from .jax_model import JaxModel, take_rk4_step

ROUNDING_VARIANCE = float(np.finfo(np.float32).eps) ** 2
_matvec = partial(jnp.einsum, "s...n,sn->s...")


class Windows(NamedTuple):
    """Arrays with one entry for each window, in the recording's order."""

    starts: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray  # [windows, steps], and 0 in the padding


class Solution(NamedTuple):
    step: Array
    last_decrement: Array
    variance: Array
    factor: Array


def select_systems(condition: Array, if_true: Array, if_false: Array) -> Array:
    def select(first: Array, second: Array) -> Array:
        return jnp.where(condition.reshape(-1, *[1] * (first.ndim - 1)), first, second)

    return jax.tree.map(select, if_true, if_false)


def estimate_variance(errors: Array, mask: Array, min_variance: Array) -> Array:
    """`[S, d]`, from `errors` `[S, P, d]` where `mask` `[S or 1, P, 1]` is true."""
    squares = errors**2
    variance = 3 * jnp.exp(jnp.log(squares + min_variance).mean(1, where=mask))
    for _ in range(prediction_error.VARIANCE_ITERATIONS):
        variance = jnp.minimum(squares, OUTLIER_THRESHOLD * variance[:, None]).mean(1, where=mask)
        variance = jnp.maximum(variance, min_variance)
    return variance


class JaxEstimator:
    """Windows share a scan if their lengths are at least `min_length_ratio` of its longest."""

    def __init__(self, model: fe_fast.FunctionEncoder, dt: float, point_count: int, min_length_ratio: float) -> None:
        self.peer, self.point_count, self.min_length_ratio = JaxModel(model), point_count, min_length_ratio
        self.dt, self.substeps = dt / self.peer.time_unit, self.peer.count_substeps(dt)
        self.mean, self.directions = to_jax(model.prior.mean), to_jax(model.prior.get_directions())
        self.min_variance = to_jax(model.calibration.get_noise().get_variance(self.dt)) + ROUNDING_VARIANCE
        self.time_scale = model.calibration.time_scale
        self.short_windows = self._list_windows(estimation.SHORT_WINDOWS)
        self.long_windows = self._list_windows(estimation.LONG_WINDOWS)
        self.dense_windows = self._list_windows(estimation.LONG_WINDOWS, estimation.NOISY_OVERLAP_FACTOR)

    def adapt(self, states: Array) -> Array:
        """The coefficients `[S, q, k]` for `states` `[S, T, d]`."""
        states, windows = self.peer.scale_states(states), self.short_windows
        offsets = jnp.zeros((len(states), self.directions.shape[-1]))
        weights, x0 = windows.weights[None], states[:, windows.starts]
        errors, jacobians = self._linearize(states, windows, x0, offsets, is_euler=True)
        offsets = self._reweight(errors, jacobians, weights, offsets, offsets).step
        linearize = partial(self._linearize, states, windows, x0, has_state_jacobians=True)
        offsets, errors, jacobians = self._minimise(linearize, weights, offsets, estimation.SHORT_RULE)
        process, measurement = self._separate_noises(errors, jacobians)
        offsets = lax.cond(measurement.any(), self._fit_noisy, self._fit_clean, states, offsets, process, measurement)
        return self._get_coefficients(offsets)

    def _list_windows(self, size: WindowSize, overlap_factor: int = 1) -> Windows:
        dt = torch.nn.functional.pad(torch.full((self.point_count - 1,), self.dt), (0, 1))
        grid = Trajectories(dt[:, None], dt, None, [len(dt)], is_single_run=True)
        batches = cover_with_windows(grid, size.scale_duration(self.time_scale), overlap_factor)
        starts = torch.cat([batch.starts for batch in batches])
        rows = [row for batch in batches for row in batch.weights]
        weights = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)[starts.argsort()].float().numpy()
        return Windows(np.sort(starts.numpy()), (weights > 0).sum(1), weights)

    def _get_coefficients(self, offsets: Array) -> Array:
        return self.mean + jnp.einsum("qkn,sn->sqk", self.directions, offsets)

    def _fit_clean(self, states: Array, offsets: Array, *_: Array) -> Array:
        windows = self.long_windows
        linearize = partial(self._linearize, states, windows, states[:, windows.starts])
        return self._minimise(linearize, windows.weights[None], offsets, estimation.LONG_RULE)[0]

    def _fit_noisy(self, states: Array, offsets: Array, process: Array, measurement: Array) -> Array:
        """The windows of a system without measurement noise are among the dense ones."""
        windows = self.dense_windows
        clean_weights = np.zeros_like(windows.weights)
        clean_weights[np.isin(windows.starts, self.long_windows.starts)] = self.long_windows.weights
        other_variance, start_variance = (process * self.dt + MIN_VARIANCE)[:, None], measurement[:, None]
        row_counts = np.minimum(windows.starts, FILTER_STEPS)[:, None] + 1
        ratios = (other_variance + start_variance / (FILTER_STEPS + 1)) / (other_variance + start_variance / row_counts)
        weights = select_systems(measurement.any(-1), windows.weights * ratios.mean(-1)[..., None], clean_weights[None])

        def linearize(offsets: Array) -> tuple[Array, Array]:
            x0 = self._filter_starts(states, offsets, process[:, None], measurement[:, None])
            return self._linearize(states, windows, x0, offsets)

        return self._minimise(linearize, weights, offsets, estimation.LONG_RULE)[0]

    def _filter_starts(self, states: Array, offsets: Array, process: Array, measurement: Array) -> Array:
        rows = np.maximum(self.dense_windows.starts + np.arange(-FILTER_STEPS, 1)[:, None], 0)
        coefficients = jnp.repeat(self._get_coefficients(offsets), rows.shape[1], axis=0)

        def update(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
            x, variance = carry
            prediction = self.peer.take_step(x.reshape(-1, x.shape[-1]), self.dt, coefficients, None, self.substeps)
            predicted_variance = variance + process * self.dt
            kept_fraction = measurement / (predicted_variance + measurement + MIN_VARIANCE)
            estimate = states[:, row] + kept_fraction * (prediction.reshape(x.shape) - states[:, row])
            is_step = row[:, None] > 0
            variance = jnp.where(is_step, kept_fraction * predicted_variance, variance)
            return (jnp.where(is_step, estimate, x), variance), None

        x = states[:, rows[0]]
        return lax.scan(update, (x, jnp.broadcast_to(measurement, x.shape)), rows[1:])[0][0]

    def _evaluate_field(self, coefficients: Array, seed: Array, state: Array) -> Array:
        """`state` is `[1 + n, B, d]`: the states, then their tangents. `seed` is `[k, q, n]`."""
        x, tangents = state[0], state[1:]
        nets, push_forward = jax.linearize(lambda x: self.peer.evaluate_nets(x, None), x)
        units = jnp.broadcast_to(jnp.eye(x.shape[-1])[:, None], (x.shape[-1], *x.shape))
        columns = (coefficients * jax.vmap(push_forward)(units)).sum(1)  # [d, B, d]
        rates = (seed.transpose(2, 0, 1)[:, :, None] * nets).sum(1) + (tangents.mT[..., None] * columns).sum(1)
        return self.peer.gain * jnp.concatenate([(coefficients * nets).sum(0)[None], rates])

    def _linearize(
        self,
        states: Array,
        windows: Windows,
        x0: Array,
        offsets: Array,
        is_euler: bool = False,
        has_state_jacobians: bool = False,
    ) -> tuple[Array, Array]:
        """The errors `[S, windows, steps, d]`, and their Jacobians, with the start's d columns last."""
        (system_count, _, d), size, gain = states.shape, offsets.shape[-1], self.peer.gain
        tangents, seed = jnp.zeros((size, d)), self.directions.transpose(1, 0, 2)
        if has_state_jacobians:
            tangents, seed = jnp.concatenate([tangents, jnp.diag(gain)]), jnp.pad(seed, ((0, 0), (0, 0), (0, d)))
        results = jnp.zeros((system_count, *windows.weights.shape, d, 1 + len(tangents)))
        is_pending = np.ones(len(windows.starts), dtype=bool)
        while is_pending.any():
            step_count = windows.lengths[is_pending].max()
            indices = np.flatnonzero(is_pending & (windows.lengths >= self.min_length_ratio * step_count))
            is_pending[indices] = False
            x = x0[:, indices].reshape(1, -1, d)
            start = jnp.concatenate([x, jnp.repeat(tangents[:, None], x.shape[1], axis=1)])
            coefficients = jnp.repeat(self._get_coefficients(offsets), len(indices), axis=0).transpose(2, 0, 1)
            path = self._integrate(partial(self._evaluate_field, coefficients, seed), start, step_count, is_euler)
            path = path.reshape(step_count, -1, system_count, len(indices), d).transpose(2, 3, 0, 4, 1)
            results = results.at[:, indices, :step_count].set(path)
        rows = np.minimum(windows.starts[:, None] + 1 + np.arange(windows.weights.shape[1]), self.point_count - 1)
        errors = jnp.nan_to_num((results[..., 0] - states[:, rows]) / gain, nan=MAX_ERROR).clip(-MAX_ERROR, MAX_ERROR)
        return errors, jnp.nan_to_num(results[..., 1:] / gain[:, None], posinf=0, neginf=0)

    def _integrate(self, field: partial, start: Array, step_count: int, is_euler: bool) -> Array:
        dt = self.dt / self.substeps

        def advance(state: Array, _: None) -> tuple[Array, Array]:
            for _substep in range(self.substeps):
                state = state + dt * field(state) if is_euler else take_rk4_step(field, state, dt)
            return state, state

        return lax.scan(advance, start, length=step_count)[1]

    def _reweight(self, errors: Array, jacobians: Array, weights: Array, origin: Array, step: Array) -> Solution:
        system_count, size = step.shape
        jacobians = jacobians[..., :size].reshape(system_count, -1, errors.shape[-1], size)
        errors = errors.reshape(jacobians.shape[:-1]) + _matvec(jacobians, step)
        weights = weights.reshape(len(weights), -1, 1)
        variance = estimate_variance(errors, weights > 0, self.min_variance)
        distances = (errors**2 / variance[:, None]).mean(-1, keepdims=True)
        weighted = (weights / (1 + distances / OUTLIER_THRESHOLD) / variance[:, None])[..., None] * jacobians
        factor = jnp.linalg.cholesky(jnp.einsum("spdi,spdj->sij", weighted, jacobians) + jnp.eye(size))
        gradient = jnp.einsum("spdi,spd->si", weighted, errors) + origin + step
        change = -cho_solve((factor, True), gradient[..., None])[..., 0]
        return Solution(step + change, -(change * gradient).sum(-1), variance, factor)

    def _solve(self, errors: Array, jacobians: Array, weights: Array, origin: Array, threshold: Array) -> Solution:
        reweight = partial(self._reweight, errors, jacobians, weights, origin)

        def is_running(carry: tuple[Array, Solution]) -> Array:
            return (carry[0] < estimation.MAX_REWEIGHTINGS) & (carry[1].last_decrement > threshold).any()

        def iterate(carry: tuple[Array, Solution]) -> tuple[Array, Solution]:
            count, solution = carry
            return count + 1, select_systems(solution.last_decrement > threshold, reweight(solution.step), solution)

        return lax.while_loop(is_running, iterate, (1, reweight(jnp.zeros_like(origin))))[1]

    def _minimise(self, linearize: Array, weights: Array, offsets: Array, rule: StoppingRule) -> tuple[Array, ...]:
        """The offsets, the linearized errors there, and their Jacobians."""
        (system_count, size), d = offsets.shape, len(self.peer.gain)
        point_count = d * weights.sum((1, 2))
        threshold = rule.tolerance * point_count

        def compute_objective(errors: Array, variance: Array, origin: Array) -> Array:
            penalties = jnp.log1p((errors**2 / variance[:, None, None]).mean(-1) / OUTLIER_THRESHOLD)
            return d * OUTLIER_THRESHOLD * (weights * penalties).sum((1, 2)) + (origin**2).sum(-1)

        def iterate(carry: tuple[Array, tuple[Array, ...], tuple[Array, ...]]) -> tuple[Array, ...]:
            count, (offsets, step, decrement, remainder, objective, variance), _ = carry
            origin = offsets + step
            errors, jacobians = linearize(origin)
            solution = self._solve(errors, jacobians, weights, origin, threshold)
            new_decrement = (jnp.einsum("si,sij->sj", solution.step, solution.factor) ** 2).sum(-1)
            squared_change = ((self._get_coefficients(solution.step) - self.mean) ** 2).sum((1, 2))
            squared_change += new_decrement / point_count * (solution.variance * self.peer.gain**2).sum(-1)
            new_remainder = jnp.minimum(rule.curvature**2 * squared_change, 1) * new_decrement
            new_remainder = jnp.maximum(new_remainder, solution.last_decrement)
            new_objective = compute_objective(errors, solution.variance, origin)
            accepted = origin, solution.step, new_decrement, new_remainder, new_objective, solution.variance
            decrement = estimation.DAMPING * decrement
            rejected = offsets, estimation.DAMPING * step, decrement, decrement, objective, variance
            is_better = (count == 0) | (compute_objective(errors, variance, origin) < objective)
            updated = select_systems(is_better, accepted, rejected), (origin, errors, jacobians)
            return count + 1, *select_systems(remainder > threshold, updated, carry[1:])

        def is_running(carry: tuple[Array, ...]) -> Array:
            return (carry[0] < estimation.MAX_ITERATIONS) & (carry[1][3] > threshold).any()

        infinity = jnp.full(system_count, jnp.inf)
        start = offsets, jnp.zeros_like(offsets), infinity, infinity, infinity, jnp.ones((system_count, d))
        linearization = offsets, *(jnp.zeros(array.shape) for array in jax.eval_shape(linearize, offsets))
        _, accepted, (origin, errors, jacobians) = lax.while_loop(is_running, iterate, (0, start, linearization))
        offsets = accepted[0] + jnp.where((accepted[3] > threshold)[:, None], 0, accepted[1])
        return offsets, errors + _matvec(jacobians[..., :size], offsets - origin), jacobians

    def _separate_noises(self, errors: Array, jacobians: Array) -> tuple[Array, Array]:
        """The process noise, and the measurement noise unless it is negligible, each `[S, d]`."""
        lengths, d = self.short_windows.lengths, errors.shape[-1]
        indices = np.arange(len(lengths))
        errors, jacobians = errors[:, indices, lengths - 1], jacobians[..., -d:][:, indices, lengths - 1]
        bound = jnp.sqrt(OUTLIER_THRESHOLD * estimate_variance(errors, None, ROUNDING_VARIANCE))[:, None]
        errors = errors.clip(-bound, bound)
        variance, covariance = (errors**2).mean(1), (errors[:, :-1] * errors[:, 1:]).mean(1)
        decay = jacobians.diagonal(0, 2, 3).mean(1).clip(prediction_error.MIN_DECAY, prediction_error.MAX_DECAY)
        measurement = (-covariance / decay).clip(0, variance / (1 + decay**2))
        process = variance - measurement - _matvec((jacobians**2).mean(1), measurement)
        duration = self.dt * float(lengths.mean())
        process = process.clip(0) / (duration * (1 + decay**2) / 2)
        is_negligible = measurement <= prediction_error.MIN_NOISE_RATIO * process * duration
        return process, jnp.where(is_negligible, 0, measurement)
