"""`model.linearize` at the knots of a plan."""

from collections.abc import Iterator
from functools import partial

import jax
import torch
from torch import Tensor

import fe_fast

from ..implementations.jax_peers import Array, build_jit_workload
from .comparison import Baseline, Comparison
from .jax_model import JaxModel
from .trained import DT, TRAINING_STEPS, get_model

KNOT_COUNT, STATE_DIM, CONTROL_DIM = 50, 6, 2


def train_pendulum_chain() -> fe_fast.FunctionEncoder:
    """Three pendulums that springs of unknown stiffness couple, with torques on the outer two."""
    stiffnesses = torch.linspace(0.5, 2, 16)[:, None, None]

    def evaluate_field(inputs: Tensor) -> Tensor:
        angles, velocities, torques = inputs.split([3, 3, 2], dim=-1)
        spring_torques = stiffnesses * (angles.mean(-1, keepdim=True) - angles)
        accelerations = spring_torques - angles.sin() - 0.2 * velocities
        accelerations[..., ::2] += torques
        return torch.cat([velocities, accelerations], dim=-1)

    times, controls = DT * torch.arange(61), torch.randn(16, 2, 12, CONTROL_DIM).repeat_interleave(5, dim=2)
    states = fe_fast.rollout(evaluate_field, torch.randn(16, 2, STATE_DIM), times, controls=controls)
    model = fe_fast.FunctionEncoder(STATE_DIM, CONTROL_DIM)
    fe_fast.train(model, states, times, controls, progress=False, steps=TRAINING_STEPS)
    return model


def linearize_in_jax(peer: JaxModel, x: Array, coefficients: Array, controls: Array) -> tuple[Array, Array, Array]:
    """Reverse mode takes d directions, where forward mode takes d + m."""
    substeps = peer.count_substeps(DT)

    def take_step(x: Array, control: Array) -> tuple[Array, Array]:
        scaled_x, scaled_control = peer.scale_states(x[None]), peer.scale_controls(control[None])
        scaled_x_next = peer.take_step(scaled_x, DT / peer.time_unit, coefficients, scaled_control, substeps)[0]
        x_next = scaled_x_next * peer.state_scale + peer.state_center
        return x_next, x_next

    (a, b), x_next = jax.vmap(jax.jacrev(take_step, argnums=(0, 1), has_aux=True))(x, controls)
    return x_next, a, b


def build_comparisons(device: str) -> Iterator[Comparison]:
    model = get_model(train_pendulum_chain, device)
    generator = torch.Generator().manual_seed(1)
    x, controls = (torch.randn(KNOT_COUNT, size, generator=generator).to(device) for size in (STATE_DIM, CONTROL_DIM))
    coefficients = model.get_mean_coefficients()
    times = x.new_tensor([0, DT])
    yield Comparison(
        f"linearize, {KNOT_COUNT} knots",
        partial(model.linearize, x, DT, coefficients, controls),
        build_jit_workload(partial(linearize_in_jax, JaxModel(model)), x, coefficients[None], controls),
        baseline=Baseline("one step", partial(model.rollout, x, times, coefficients, controls[:, None])),
    )
