"""Training on windows in JAX, for clean data without controls: sampling, rollout, loss, gradient and the optimisers."""

from functools import partial
from math import ceil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from fe_fast.ops.step_limit import STEP_TOLERANCE
from fe_fast.training import coefficients as adam
from fe_fast.training import soap, windows

from ..cases import Workload
from ..implementations.jax_peers import Array, to_jax
from .jax_model import take_rk4_step


class State(NamedTuple):
    matrices: list[Array]  # [k, inputs + 1, outputs], the transposes of SOAP's matrices, with the bias as the last row
    optimizer: list[soap.LayerState]
    coefficients: adam.CoefficientState
    average: tuple[list[Array], Array]


def build_training_workload(method: windows.WindowTraining, steps: range, seed: int, loss_count: int) -> Workload:
    """Starts from the state of `method`. The uniform random numbers are given, so that both draw the same windows."""
    model, objective, sampler = method.model, method.objective, method.objective.sampler
    activation = getattr(jax.nn, model.net.architecture.activation)
    substeps = ceil(sampler.step_size / model.calibration.max_step - STEP_TOLERANCE)
    gain, dim_scales = to_jax(model.scaling.gain), to_jax(objective.dim_scales)
    arc_lengths = (sampler.arc_lengths / sampler.arc_lengths[-1] * objective.window_count).to(model.net.weight)
    data = [to_jax(tensor) for tensor in (arc_lengths, sampler.next_rows, sampler.systems, *sampler.merged[:2])]

    def compute_loss(matrices: list[Array], coefficients: Array, states: Array, dt: Array, systems: Array) -> Any:
        mixture = (coefficients[systems] * gain[:, None]).transpose(2, 0, 1)
        layers = [(matrix[:, :-1], matrix[:, -1:]) for matrix in matrices]

        def evaluate_field(x: Array) -> Array:
            for index, (weight, bias) in enumerate(layers):
                x = (activation(x) if index else x) @ weight + bias
            return (mixture * x).sum(0)

        x, errors = states[0], []
        for index in range(objective.step_count):
            for _ in range(substeps):
                x = take_rk4_step(evaluate_field, x, dt[index, :, None] / substeps)
            errors.append(jnp.where(dt[index, :, None] > 0, (x - states[index + 1]) / gain, 0))
        squares = jnp.stack(errors) ** 2
        return jnp.log(jnp.sqrt((squares * dim_scales**2).sum((0, 2)) + 1e-38).sum()), squares.mean()

    @partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
    def take_step(updates_bases: bool, shrinks: bool, state: State, inputs: tuple[Array, Array], *data: Array) -> Any:
        (uniforms, schedule), (arc_lengths, next_rows, systems, states, dt) = inputs, data
        rows = [jnp.searchsorted(arc_lengths, jnp.arange(len(uniforms)) + uniforms, method="scan_unrolled")]
        for _ in range(objective.step_count):
            rows.append(next_rows[rows[-1]])
        rows = jnp.stack(rows)
        batch = states[rows], dt[rows[:-1]] * (rows[1:] != rows[:-1]), systems[rows[0]]
        compute_gradients = jax.grad(compute_loss, (0, 1), has_aux=True)
        (gradients, coefficient_gradient), loss = compute_gradients(state.matrices, state.coefficients[0], *batch)

        *step_sizes, fraction = schedule
        layers = zip(state.matrices, gradients, state.optimizer, strict=True)
        updated_layers = [_take_soap_step(*layer, step_sizes, updates_bases) for layer in layers]
        matrices, optimizer = map(list, zip(*updated_layers, strict=True))
        coefficients = _take_adam_step(state.coefficients, coefficient_gradient, step_sizes[0])
        average = jax.tree.map(partial(_lerp, fraction=fraction), state.average, (matrices, coefficients[0]))
        if shrinks:
            rate = adam.SHRINKAGE * adam.SHRINKAGE_INTERVAL * step_sizes[0]
            coefficients = coefficients._replace(coefficients=_shrink_weak_directions(coefficients[0], rate))
        return State(matrices, optimizer, coefficients, average), loss

    step_inputs = []
    for index, schedule in zip(steps, method.list_schedules(steps), strict=True):
        generator = torch.Generator().manual_seed(seed + index)
        uniforms = torch.rand(objective.window_count, generator=generator, dtype=torch.float64).to(model.net.weight)
        step_inputs.append((to_jax(uniforms), to_jax(torch.hstack([schedule.step_sizes, schedule.average_fraction]))))
    initial_state = _convert_state(method)
    copy_state = jax.jit(partial(jax.tree.map, jnp.copy))

    def run() -> tuple[Array]:
        state, losses = copy_state(initial_state), []
        for index, inputs in zip(steps, step_inputs, strict=True):
            flags = soap.is_eigenbasis_step(index, objective.averaging), (index + 1) % adam.SHRINKAGE_INTERVAL == 0
            state, loss = take_step(*flags, state, inputs, *data)
            losses.append(loss)
        jax.block_until_ready(state)
        return (jnp.stack(losses[:loss_count]),)

    return run


def _convert_state(method: windows.WindowTraining) -> State:
    architecture, state = method.model.net.architecture, method.state

    def convert_weight(weight: torch.Tensor) -> list[Array]:
        return [to_jax(torch.cat([matrix.mT, bias[:, None]], dim=1)) for matrix, bias in architecture.split(weight)]

    optimizer = []
    for left, right, left_covariance, right_covariance, momentum, variance in soap.unpack_state(
        architecture, state.optimizer
    ):
        transposed = right, left, right_covariance, left_covariance, momentum.mT, variance.mT
        optimizer.append(soap.LayerState(*(to_jax(tensor.contiguous()) for tensor in transposed)))
    average = convert_weight(state.average.weight), to_jax(state.average.coefficients)
    coefficients = adam.CoefficientState(*map(to_jax, state.coefficients))
    return State(convert_weight(state.weight), optimizer, coefficients, average)


def _lerp(old: Array, new: Array, fraction: Any) -> Array:
    return old + fraction * (new - old)


def _take_soap_step(
    matrix: Array, gradient: Array, state: soap.LayerState, step_sizes: list[Array], updates_bases: bool
) -> tuple[Array, soap.LayerState]:
    learning_rate, weight_factor, decay, bias_correction = step_sizes
    left_covariance = _lerp(state.left_covariance, gradient @ gradient.mT, 1 - decay)
    right_covariance = _lerp(state.right_covariance, gradient.mT @ gradient, 1 - decay)
    left, right = state.left, state.right
    if updates_bases:
        left, right = (jnp.linalg.eigh(covariance)[1] for covariance in (left_covariance, right_covariance))
    momentum = _lerp(state.momentum, gradient, 1 - soap.MOMENTUM)
    variance = _lerp(state.variance, (left.mT @ gradient @ right) ** 2, 1 - decay)
    floor = soap.NOISE_FLOOR * jnp.sqrt(variance.max((-2, -1), keepdims=True)) + soap.MIN_DENOMINATOR
    rotated = left.mT @ momentum @ right * bias_correction / (jnp.sqrt(variance) + floor)
    direction = left @ jnp.clip(rotated, -soap.MAX_DIRECTION, soap.MAX_DIRECTION) @ right.mT
    updated_state = soap.LayerState(left, right, left_covariance, right_covariance, momentum, variance)
    return (matrix - learning_rate * direction) * weight_factor, updated_state


def _take_adam_step(state: adam.CoefficientState, gradient: Array, learning_rate: Array) -> adam.CoefficientState:
    momentum = _lerp(state.momentum, gradient, 1 - adam.MOMENTUM)
    variance = _lerp(state.variance, (gradient**2).mean(), 1 - adam.VARIANCE_DECAY)
    direction = jnp.clip(momentum / (jnp.sqrt(variance) + 1e-30), -adam.MAX_DIRECTION, adam.MAX_DIRECTION)
    return adam.CoefficientState(state.coefficients - learning_rate * direction, momentum, variance)


def _shrink_weak_directions(coefficients: Array, rate: Array) -> Array:
    deviations = (coefficients - coefficients.mean(0)).swapaxes(0, 1)
    eigenvalues, directions = jnp.linalg.eigh(deviations.mT @ deviations)
    sizes = jnp.sqrt(jnp.maximum(eigenvalues / eigenvalues[:, -1:], 0))
    fractions = jnp.minimum(rate / (sizes + 0.01), 1) * (1 - sizes)
    return coefficients - (deviations @ (directions * fractions[:, None]) @ directions.mT).swapaxes(0, 1)
