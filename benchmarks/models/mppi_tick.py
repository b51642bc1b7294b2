"""One tick of examples/mppi.py: an online update, and then the weighted mean of 256 candidate plans of 20 steps."""

from collections.abc import Iterator
from itertools import cycle

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import fe_fast
from examples import mppi

from ..implementations.jax_peers import Array, to_jax
from .comparison import Comparison
from .jax_estimator import EstimatorState, JaxEstimator
from .jax_model import JaxModel
from .trained import TRAINING_STEPS, get_model

TICK_COUNT = 200  # the recording then starts again
CHECK_CALLS = 30


def train_pendulum() -> fe_fast.FunctionEncoder:
    return mppi.train_model(TRAINING_STEPS)


def compute_kinematics(x: Array, u: Array) -> Array:
    return jnp.stack([x[..., 1], jnp.zeros_like(x[..., 1])], axis=-1)


def average_plans(peer: JaxModel, coefficients: Array, state: Array, time: Array, plan: Array, noise: Array) -> Array:
    """`mppi.average_plans` in JAX."""
    plans = jnp.clip(plan + noise.repeat(mppi.NOISE_HOLD_STEPS, axis=1), -mppi.MAX_TORQUE, mppi.MAX_TORQUE)
    times = mppi.DT * jnp.arange(mppi.HORIZON + 1)
    x0 = jnp.broadcast_to(state, (len(plans), 2))
    angles = peer.roll_out(x0, times, coefficients, plans, peer.count_substeps(mppi.DT))[..., 0]
    angle_errors = angles - (0.5 + 0.4 * jnp.sin(1.5 * (time + times)))
    velocity_errors = jnp.diff(angle_errors) / mppi.DT
    costs = (angle_errors**2).sum(-1) + mppi.VELOCITY_COST_WEIGHT * (velocity_errors**2).sum(-1)
    return (jax.nn.softmax(-costs / mppi.TEMPERATURE)[:, None, None] * plans).sum(0)


def build_comparisons(device: str) -> Iterator[Comparison]:
    """Both sides replay one recording and the same noise, so that their results can be compared."""
    model = get_model(train_pendulum, device)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        torques = 2 + torch.randn(TICK_COUNT // 5, 1).repeat_interleave(5, dim=0)
        noises = [mppi.sample_noise().to(device) for _ in range(TICK_COUNT)]
    states = mppi.simulate_plant(mppi.MASS_BEFORE, torch.tensor([0.5, 0.0]), torques).to(device)
    recording = list(zip(states, states[1:], torques.to(device), noises, strict=False))
    plan = states.new_full((mppi.HORIZON, 1), 2)
    estimator, ticks = model.online(forgetting=mppi.FORGETTING), cycle(enumerate(recording))

    def run() -> tuple[Tensor, Tensor]:
        tick, (x, x_next, torque, noise) = next(ticks)
        coefficients = estimator.update(x, x_next, mppi.DT, torque)
        return mppi.average_plans(model, coefficients, x_next, tick * mppi.DT, plan, noise), coefficients

    peer = JaxModel(model, compute_kinematics)
    peer_estimator = JaxEstimator(model, peer, mppi.DT, mppi.FORGETTING)

    def take_tick(state: EstimatorState, time: Array, plan: Array, *arrays: Array) -> tuple[EstimatorState, Array]:
        x, x_next, torque, noise = arrays
        state = peer_estimator.update(state, x[None], x_next[None], torque[None])
        return state, average_plans(peer, state.coefficients, x_next, time, plan, noise)

    compiled_tick, peer_state = jax.jit(take_tick, donate_argnums=0), peer_estimator.make_state(1)
    peer_plan, peer_ticks = to_jax(plan), cycle(enumerate([list(map(to_jax, tensors)) for tensors in recording]))

    def run_peer() -> tuple[Array, Array]:
        nonlocal peer_state
        tick, arrays = next(peer_ticks)
        peer_state, new_plan = compiled_tick(peer_state, tick * mppi.DT, peer_plan, *arrays)
        return new_plan.block_until_ready(), peer_state.coefficients

    yield Comparison("mppi-tick", run, run_peer, tolerance=1e-2, check_calls=CHECK_CALLS)
