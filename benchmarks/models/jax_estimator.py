"""`OnlineEstimator` in JAX, for coefficients with one row and a fixed dt.

It takes the same shortcuts as fe_fast's kernel: d directions through the nets give the tangents for all coefficients,
and the filter's prediction is left out if there is no measurement noise. It solves in float32, and fe_fast in float64.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax.scipy.linalg import cho_solve, solve_triangular

import fe_fast
from fe_fast.models.estimation import get_min_variance
from fe_fast.models.online import get_estimator_constants
from fe_fast.models.prediction_error import get_filter_noise
from fe_fast.ops.step_limit import STEP_TOLERANCE

from ..implementations.jax_peers import Array, to_jax
from .jax_model import JaxModel, take_rk4_step


class EstimatorState(NamedTuple):
    """For S systems with P predictions each, of which the first W are windows."""

    coefficients: Array  # [S, 1, k]
    normal_equations: Array  # [S, k, k + 1]
    residual_sums: Array  # [S, 2]
    offsets: Array  # [S, k]
    precision_root: Array  # [S, k, k]
    last_state: Array  # [S, d]
    predictions: Array  # [S, P, d, k + 1]: the tangents, and then the errors
    ages: Array  # [S, W]
    filter_variance: Array  # [S, d]


class JaxEstimator:
    def __init__(self, model: fe_fast.FunctionEncoder, peer: JaxModel, dt: float, forgetting: float) -> None:
        self.peer, self.forgetting, self.substeps = peer, forgetting, peer.count_substeps(dt)
        self.constants = constants = get_estimator_constants(model, torch.float32)
        self.dt = dt / peer.time_unit
        self.mean, self.root = to_jax(model.prior.mean), to_jax(model.prior.root[0])
        noise = get_filter_noise(model.calibration.get_noise(), self.dt)
        self.process_variance, self.measurement_variance = map(to_jax, noise)
        self.has_filter = bool(noise.measurement.any())
        durations = model.prior.mean.new_tensor([[self.dt], [max(self.dt, constants.min_error_duration)]])
        self.first_std, self.std = to_jax(get_min_variance(model, durations).sqrt() * model.scaling.gain)
        window_fraction = min(self.dt / constants.window_duration, constants.max_window_fraction)
        self.window_fraction = max(window_fraction, 2 * (1 - forgetting))

    def make_state(self, system_count: int) -> EstimatorState:
        k, d, window_count = len(self.root), len(self.std), self.constants.window_count
        state = EstimatorState(
            self.mean,
            jnp.zeros((k, k + 1)),
            jnp.zeros(2),
            jnp.zeros(k),
            jnp.eye(k),
            jnp.full(d, jnp.nan, jnp.float32),
            jnp.zeros((window_count + self.has_filter, d, k + 1)),
            jnp.zeros(window_count),
            jnp.zeros(d),
        )
        return jax.device_put(
            jax.tree.map(lambda part: part[None].repeat(system_count, axis=0), state), self.root.device
        )

    def update(self, state: EstimatorState, x: Array, x_next: Array, control: Array = None) -> EstimatorState:
        """`x` and `x_next` are `[S, d]`, and `control` is `[S, m]`."""
        peer = self.peer
        start, change, u = peer.scale_states(x), (x_next - x) / peer.state_scale, peer.scale_controls(control)
        continues = (x == state.last_state).all(1)
        predictions = jnp.where(continues[:, None, None, None], state.predictions, 0)
        predictions = self._integrate(predictions.at[..., -1].add(start[:, None]), state.coefficients, u)
        predictions = predictions.at[..., -1].add(-(start + change)[:, None])
        updated = jax.vmap(self._add_errors)(state._replace(last_state=x_next, predictions=predictions), continues)

        inputs = jnp.concatenate([start, change] if u is None else [start, change, u], axis=1)
        is_valid = (abs(inputs) <= self.constants.max_scaled_input).all(1) & jnp.isfinite(updated.offsets).all(1)
        previous = state._replace(last_state=jnp.full_like(x, jnp.nan))
        return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(is_valid, new, old), updated, previous)

    def _integrate(self, predictions: Array, coefficients: Array, u: Array) -> Array:
        """Integrates the states with their sensitivity equations, which gives the exact tangents of the RK4 step."""
        peer, (system_count, prediction_count, d, column_count) = self.peer, predictions.shape
        coefficients = coefficients.repeat(prediction_count, axis=0)
        u = None if u is None else u.repeat(prediction_count, axis=0)

        def evaluate_field(x: Array) -> tuple[Array, Array]:
            net_values = peer.evaluate_nets(x, u)
            return peer.mix_nets(net_values, x, u, coefficients), net_values

        def evaluate_rates(augmented: Array) -> Array:
            x = augmented[..., -1]
            rates, apply_jacobian, net_values = jax.linearize(evaluate_field, x, has_aux=True)
            directions = jnp.broadcast_to(jnp.eye(d)[:, None], (d, *x.shape))
            # Each form is the faster one at its size.
            columns = jax.vmap(apply_jacobian)(directions) if system_count > 1 else map(apply_jacobian, directions)
            tangents = sum(column[..., None] * augmented[:, None, dim, :-1] for dim, column in enumerate(columns))
            tangents += (net_values * peer.gain).transpose(1, 2, 0) @ self.root
            return jnp.concatenate([tangents, rates[..., None]], axis=-1)

        augmented = predictions.reshape(-1, d, column_count)
        for _ in range(self.substeps):
            augmented = take_rk4_step(evaluate_rates, augmented, self.dt / self.substeps)
        return augmented.reshape(predictions.shape)

    def _add_errors(self, state: EstimatorState, continues: Array) -> EstimatorState:
        """For one system, whose predictions have crossed the transition."""
        constants, window_count, k = self.constants, self.constants.window_count, len(self.root)
        weight = jnp.where(continues, min(constants.points_per_window * self.window_fraction, 1), 1) / window_count
        rows = state.predictions[:window_count] / jnp.where(continues, self.std, self.first_std)[:, None]
        jacobians, errors = rows[..., :-1].reshape(-1, k), rows[..., -1]
        whitened = solve_triangular(state.precision_root, jacobians.T, lower=True)
        scale = _get_variance_scale(state.residual_sums)
        distances = (errors**2 / (scale + (whitened**2).sum(0).reshape(errors.shape))).mean(-1)
        robust_weights = weight / (1 + distances / constants.outlier_threshold)
        residuals = jnp.stack([scale * (distances * robust_weights).sum(), weight * window_count])
        residual_sums = self.forgetting * state.residual_sums + residuals

        targets = (jacobians * state.offsets).sum(-1) - errors.ravel()
        weighted = robust_weights.repeat(errors.shape[1])[:, None] * jacobians
        products = weighted[:, :, None] * jnp.concatenate([jacobians, targets[:, None]], axis=1)[:, None]
        normal_equations = self.forgetting * state.normal_equations + products.sum(0)
        scaled = normal_equations / _get_variance_scale(residual_sums)
        factor = jnp.linalg.cholesky(scaled[:, :-1] + jnp.eye(k), symmetrize_input=False)
        offsets = cho_solve((factor, True), scaled[:, -1])

        corrections = (state.predictions[..., :-1] * (offsets - state.offsets)).sum(-1)
        predictions = state.predictions.at[..., -1].add(corrections)
        restart, filter_variance = jnp.zeros_like(predictions[0]), state.filter_variance
        if self.has_filter:
            variance = (
                jnp.where(continues, filter_variance, self.measurement_variance) + self.process_variance * self.dt
            )
            kept_fraction = self.measurement_variance / (variance + self.measurement_variance + constants.min_variance)
            restart = restart.at[:, -1].set(kept_fraction * predictions[-1, :, -1])
            predictions, filter_variance = predictions.at[-1].set(restart), kept_fraction * variance
        ages = jnp.where(continues, state.ages, jnp.arange(window_count) / window_count) + self.window_fraction
        is_complete = ages >= 1 - STEP_TOLERANCE
        windows = jnp.where(is_complete[:, None, None], restart, predictions[:window_count])
        return EstimatorState(
            self.mean + (self.root * offsets).sum(-1),
            normal_equations,
            residual_sums,
            offsets,
            factor,
            state.last_state,
            predictions.at[:window_count].set(windows),
            jnp.where(is_complete, jnp.maximum(ages - 1, 0) % 1, ages),
            filter_variance,
        )


def _get_variance_scale(residual_sums: Array) -> Array:
    return jnp.maximum(residual_sums[0] / (residual_sums[1] + 1), 1)
