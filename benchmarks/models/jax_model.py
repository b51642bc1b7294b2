"""A trained `FunctionEncoder` in JAX. Its arrays are constants of the jitted functions, which makes calls cheapest."""

from collections.abc import Callable
from math import ceil

import jax
import jax.numpy as jnp

import fe_fast
from fe_fast.ops.step_limit import STEP_TOLERANCE

from ..implementations.jax_peers import Array, to_jax


def take_rk4_step(field: Callable[[Array], Array], x: Array, dt: Array) -> Array:
    k1 = field(x)
    k2 = field(x + dt / 2 * k1)
    k3 = field(x + dt / 2 * k2)
    k4 = field(x + dt * k3)
    return x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


class JaxModel:
    """For mix="field", in float32. States are `[B, d]`, controls `[B, m]` or None, and coefficients `[B or 1, q, k]`.

    Args:
        physics: The model's physics as a JAX function of states and controls, in the data's units.
    """

    def __init__(self, model: fe_fast.FunctionEncoder, physics: Callable[[Array, Array], Array] | None = None) -> None:
        self.layers = [(to_jax(weight.mT.contiguous()), to_jax(bias[:, None])) for weight, bias in model.net.layers()]
        self.activation = getattr(jax.nn, model.net.architecture.activation)
        self.angles, self.physics, self.max_step = model.structure.angles, physics, model.max_step
        sizes = [model.state_dim, model.control_dim]
        self.state_center, self.control_center = map(to_jax, model.scaling.center.float().split(sizes))
        self.state_scale, self.control_scale = map(to_jax, model.scaling.scale.float().split(sizes))
        self.time_unit = float(model.scaling.time)
        self.gain = to_jax(model.get_output_gain())

    def count_substeps(self, dt: float) -> int:
        """For an interval in the data's unit."""
        return max(ceil(dt / self.max_step - STEP_TOLERANCE), 1)

    def scale_states(self, x: Array) -> Array:
        return (x - self.state_center) / self.state_scale

    def scale_controls(self, u: Array) -> Array:
        return None if u is None else (u - self.control_center) / self.control_scale

    def evaluate_nets(self, x: Array, u: Array) -> Array:
        """`[k, B, d]`, at scaled states and controls."""
        columns = [x]
        if self.angles:
            columns = []
            for dim, column in enumerate(jnp.split(x, x.shape[-1], axis=-1)):
                columns += [jnp.sin(column), jnp.cos(column)] if dim in self.angles else [column]
        values = jnp.concatenate(columns if u is None else [*columns, u], axis=-1)
        for index, (weight, bias) in enumerate(self.layers):
            values = (self.activation(values) if index else values) @ weight + bias
        return values

    def evaluate_field(self, x: Array, u: Array, coefficients: Array) -> Array:
        """In scaled units."""
        return self.mix_nets(self.evaluate_nets(x, u), x, u, coefficients)

    def mix_nets(self, net_values: Array, x: Array, u: Array, coefficients: Array) -> Array:
        """The field, from the result of `evaluate_nets`."""
        rates = self.gain * (coefficients.transpose(2, 0, 1) * net_values).sum(0)
        if self.physics is None:
            return rates
        controls = None if u is None else u * self.control_scale + self.control_center
        known_rates = self.physics(x * self.state_scale + self.state_center, controls)
        return rates + known_rates * self.time_unit / self.state_scale

    def take_step(self, x: Array, dt: Array, coefficients: Array, u: Array, substeps: int) -> Array:
        """In scaled units."""
        for _ in range(substeps):
            x = take_rk4_step(lambda state: self.evaluate_field(state, u, coefficients), x, dt / substeps)
        return x

    def roll_out(self, x0: Array, times: Array, coefficients: Array, controls: Array, substeps: int) -> Array:
        """`[B, T, d]` in the data's units. `controls` is `[B, T - 1, m]` or None."""

        def advance(x: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            dt, u = inputs
            x = self.take_step(x, dt, coefficients, u, substeps)
            return x, x

        controls = None if controls is None else self.scale_controls(controls).swapaxes(0, 1)
        _, states = jax.lax.scan(advance, self.scale_states(x0), (jnp.diff(times) / self.time_unit, controls))
        return jnp.concatenate([x0[None], states * self.state_scale + self.state_center]).swapaxes(0, 1)
