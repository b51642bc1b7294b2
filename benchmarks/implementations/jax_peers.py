"""JAX, with each whole task under `jit` and the time loop in `lax.scan` or in diffrax."""

import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU

import diffrax
import jax
import jax.numpy as jnp
import optax
from torch import Tensor

from ..cases import ATOL, CONTINUITY_TERM, GROUP_SIZE, LEARNING_RATE, RIDGE_OF_MEAN, RIDGE_OF_SUM, RTOL, Case, Workload
from .solver_peers import batch_shooting_groups

Array = Any
jax.config.update("jax_default_matmul_precision", "highest")  # equal accuracy: no TF32


def has_device(device: str) -> bool:
    return device == "cpu" or jax.default_backend() == "gpu"


def to_jax(tensor: Tensor) -> Array:
    device = jax.devices("gpu" if tensor.is_cuda else "cpu")[0]
    return jax.device_put(tensor.detach().cpu().numpy(), device)


def build_parameters(case: Case) -> list[tuple[Array, Array]]:
    return [(to_jax(weight.mT.contiguous()), to_jax(bias[:, None])) for weight, bias in case.build_net().layers()]


def build_jit_workload(function: Callable[..., Any], *arguments: Any) -> Workload:
    compiled = jax.jit(function)
    arguments = tuple(to_jax(argument) if isinstance(argument, Tensor) else argument for argument in arguments)
    return lambda: jax.block_until_ready(compiled(*arguments))


def apply_mlp(case: Case, parameters: Any, x: Array) -> Array:
    for index, (weight, bias) in enumerate(parameters):
        if index > 0:
            x = getattr(jax.nn, case.activation)(x)
        x = x @ weight + bias
    return x


def compute_rk4_increment(case: Case, net: Callable[[Array], Array], x: Array, dt: Array, u: Array) -> Array:
    def field(t: Array, state: Array) -> Array:
        inputs = [t, state] if case.time_input else [state]
        if case.m:
            inputs.append(u)
        inputs = [jnp.broadcast_to(array, (*state.shape[:-1], array.shape[-1])) for array in inputs]
        return net(jnp.concatenate(inputs, -1))

    k1 = field(jnp.zeros_like(dt), x)
    k2 = field(dt / 2, x + dt / 2 * k1)
    k3 = field(dt / 2, x + dt / 2 * k2)
    k4 = field(dt, x + dt * k3)
    return dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def solve_ridge(features: Array, targets: Array, ridge: float) -> Array:
    gram = features @ features.mT + ridge * jnp.eye(features.shape[-2])
    return jnp.linalg.solve(gram, features @ targets[..., None])[..., 0]


def build_train_euler(case: Case) -> Workload:
    optimizer = optax.adam(LEARNING_RATE)
    states = case.data.states
    x = states[:, :-1].flatten(0, 1)
    delta_x = states.diff(dim=1).mT.contiguous()
    data = [to_jax(tensor) for tensor in (x, delta_x, case.data.dt)]

    def compute_loss(parameters: Any, x: Array, delta_x: Array, dt: Array) -> Array:
        values = apply_mlp(case, parameters, x).reshape(case.k, case.batch, -1, case.d)
        features = values.transpose(1, 3, 0, 2) * dt
        coefficients = solve_ridge(features, delta_x, RIDGE_OF_SUM)
        predictions = (coefficients[..., None] * features).sum(-2)
        return jnp.mean((predictions - delta_x) ** 2) * case.batch

    def take_step(parameters: Any, optimizer_state: Any, *data: Array) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(compute_loss)(parameters, *data)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(parameters, updates), optimizer_state, loss

    compiled_step = jax.jit(take_step, donate_argnums=(0, 1))
    parameters = build_parameters(case)
    optimizer_state = optimizer.init(parameters)

    def run() -> tuple[Array]:
        nonlocal parameters, optimizer_state
        outputs = compiled_step(parameters, optimizer_state, *data)
        parameters, optimizer_state, loss = jax.block_until_ready(outputs)
        return (loss,)

    return run


def build_train_steps(case: Case) -> Workload:
    data = case.data
    example_rows = case.examples * case.d

    def compute_loss(parameters: Any, x: Array, dt: Array, u: Array, delta_x: Array) -> Array:
        if case.shared_trunk:
            net_parameters = [(weight[0], bias[0]) for weight, bias in parameters]
            features = apply_mlp(case, net_parameters, x).reshape(case.batch, -1, case.k).mT
        else:
            values = compute_rk4_increment(case, lambda inputs: apply_mlp(case, parameters, inputs), x, dt, u)
            features = values.reshape(case.k, case.batch, -1).swapaxes(0, 1)
        coefficients = solve_ridge(
            features[..., :example_rows], delta_x[:, :example_rows], RIDGE_OF_MEAN * case.examples
        )
        predictions = (coefficients[:, None] @ features[..., example_rows:])[:, 0]
        return jnp.mean((predictions - delta_x[:, example_rows:]) ** 2)

    def compute_loss_and_gradients(*arguments: Any) -> tuple[Any, ...]:
        loss, gradients = jax.value_and_grad(compute_loss)(*arguments)
        return loss, gradients[0][0].mT, gradients

    arguments = data.x.flatten(0, 1), data.dt.reshape(-1, 1), data.u.flatten(0, 1), data.delta_x.flatten(1)
    return build_jit_workload(compute_loss_and_gradients, build_parameters(case), *arguments)


def build_adapt(case: Case) -> Workload:
    def fit_coefficients(parameters: Any, states: Array, dt: Array) -> tuple[Array]:
        features = apply_mlp(case, parameters, states[:-1]).transpose(2, 0, 1) * dt
        return (solve_ridge(features, jnp.diff(states, axis=0).T, RIDGE_OF_SUM),)

    return build_jit_workload(fit_coefficients, build_parameters(case), case.data.states, case.data.dt)


def _compute_rollout(
    case: Case, controls: Array, parameters: Any, x0: Array, times: Array, coefficients: Array
) -> Array:
    def basis(inputs: Array) -> Array:
        return apply_mlp(case, parameters, inputs)

    def mixed_field(inputs: Array) -> Array:
        return (coefficients * basis(inputs)).sum(0)

    def take_step(x: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        dt, u = inputs
        if case.mix == "field":
            x = x + compute_rk4_increment(case, mixed_field, x, dt, u)
        else:
            x = x + (coefficients * compute_rk4_increment(case, basis, x, dt, u)).sum(0)
        return x, x

    step_inputs = (jnp.diff(times)[:, None, None], controls.swapaxes(0, 1))
    _, states = jax.lax.scan(take_step, x0, step_inputs)
    return jnp.concatenate([x0[None], states]).swapaxes(0, 1)


def _build_rollout_arguments(case: Case) -> tuple[Any, ...]:
    data = case.data
    coefficients = data.coefficients.permute(2, 0, 1).contiguous()
    return data.controls, build_parameters(case), data.x0, data.times, coefficients


def build_rollout(case: Case) -> Workload:
    return build_jit_workload(lambda *arguments: (_compute_rollout(case, *arguments),), *_build_rollout_arguments(case))


def build_plan(case: Case) -> Workload:
    def compute_cost(*arguments: Any) -> Array:
        return jnp.square(_compute_rollout(case, *arguments)).sum()

    compute_grad_controls = jax.grad(compute_cost)
    return build_jit_workload(lambda *arguments: (compute_grad_controls(*arguments),), *_build_rollout_arguments(case))


class _RK4(diffrax.AbstractERK):
    tableau = diffrax.ButcherTableau(
        a_lower=tuple(jax.device_get(jnp.array(row)) for row in ([0.5], [0.0, 0.5], [0.0, 0.0, 1.0])),
        b_sol=jax.device_get(jnp.array([1, 2, 2, 1]) / 6),
        b_error=jax.device_get(jnp.zeros(4)),
        c=jax.device_get(jnp.array([0.5, 0.5, 1.0])),
    )
    interpolation_cls = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

    def order(self, terms: Any) -> int:
        return 4


def build_diffrax_rollout(case: Case) -> Workload:
    def solve_ode(_: Array, parameters: Any, x0: Array, times: Array, coefficients: Array) -> tuple[Array]:
        term = diffrax.ODETerm(lambda t, x, _: (coefficients * apply_mlp(case, parameters, x)).sum(0))
        options = {"saveat": diffrax.SaveAt(t0=True, steps=True), "stepsize_controller": diffrax.StepTo(times)}
        solution = diffrax.diffeqsolve(
            term, _RK4(), times[0], times[-1], None, x0, max_steps=case.steps, throw=False, **options
        )
        return (solution.ys.swapaxes(0, 1),)

    return build_jit_workload(solve_ode, *_build_rollout_arguments(case))


def build_diffrax_shoot(case: Case) -> Workload:
    def solve_group(parameters: Any, x0: Array, times: Array) -> Array:
        # With checkpoints == max_steps nothing is recomputed, which is faster than the default checkpointing.
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, x, _: apply_mlp(case, parameters, x**3)),
            diffrax.Tsit5(),
            times[0],
            times[GROUP_SIZE - 1],
            times[1] - times[0],
            x0,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=RTOL, atol=ATOL),
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=16),
            max_steps=16,
            throw=False,
        ).ys

    def compute_loss(parameters: Any, targets: Array, mask: Array, times: Array) -> Array:
        predictions = jax.vmap(solve_group, (None, 0, None))(parameters, targets[:, 0], times)
        errors = predictions - targets
        return (mask * errors**2).sum() + CONTINUITY_TERM * jnp.abs(errors[:-1, -1]).sum()

    def compute_loss_and_gradients(*arguments: Any) -> tuple[Any, ...]:
        loss, gradients = jax.value_and_grad(compute_loss)(*arguments)
        return loss, gradients[0][0].T.ravel(), gradients

    net_parameters = [(weight[0], bias[0, 0]) for weight, bias in build_parameters(case)]
    return build_jit_workload(compute_loss_and_gradients, net_parameters, *batch_shooting_groups(case))


BUILDERS = {
    "train_euler": build_train_euler,
    "train_steps": build_train_steps,
    "adapt": build_adapt,
    "rollout": build_rollout,
    "plan": build_plan,
}


def get_builders(case: Case) -> dict[str, Callable[[Case], Workload]]:
    if case.task == "shoot":
        return {"diffrax": build_diffrax_shoot}
    builders = {"JAX": BUILDERS[case.task]}
    if case.is_plain_rollout:
        builders["diffrax"] = build_diffrax_rollout
    return builders
