"""Textbook dynamical systems, for generating data."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.simulation import Dynamics
from ..data.simulation import simulate as simulate


def _build_planar_dynamics(compute_derivatives: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Dynamics:
    """Wraps a function of two state components as a function of states `[..., 2]`."""

    def dynamics(state: Tensor) -> Tensor:
        derivatives = compute_derivatives(*state.unbind(-1))
        return torch.stack(derivatives, dim=-1)

    return dynamics


def van_der_pol(mu: Tensor | float) -> Dynamics:
    return _build_planar_dynamics(lambda x, y: (y, mu * (1 - x**2) * y - x))


def duffing(stiffness: Tensor | float) -> Dynamics:
    return _build_planar_dynamics(lambda x, y: (y, -0.1 * y - x - stiffness * x**3))


def lotka_volterra(growth: Tensor | float) -> Dynamics:
    return _build_planar_dynamics(lambda prey, predators: (prey * (growth - predators), predators * (prey - 1)))


def pendulum(damping: Tensor | float) -> Dynamics:
    return _build_planar_dynamics(lambda angle, velocity: (velocity, -9.81 * angle.sin() - damping * velocity))


def cubic_spiral(state: Tensor) -> Tensor:
    return state**3 @ state.new_tensor([[-0.1, 2.0], [-2.0, -0.1]])
