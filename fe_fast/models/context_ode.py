"""A family of dynamics, as one net that also sees a context."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.arguments import validate_integer
from ..ops.validation import broadcast
from .family import Family
from .prior import Prior
from .structure import Physics, validate_integers, validate_structure

START_DISTANCE = 1.2  # in standard deviations of the training systems' contexts


class ContextODE(Family):
    """dx/dt = net(x, u, context), for families that are not linear in their parameters.

    A system's context takes the place of a function encoder's coefficients, with the shape `[1, context_dim]`. The
    other arguments are those of `FunctionEncoder`.
    """

    KIND = "ContextODE"
    MAX_SCALED_STATE = 1.0  # with larger inputs, the deep net diverges from some states between those of the data

    def __init__(
        self,
        state_dim: int = 2,
        control_dim: int = 0,
        context_dim: int = 2,
        hidden: Sequence[int] = (64, 64, 64),
        activation: str = "silu",
        angles: Sequence[int] = (),
        *,
        control_history: int = 0,
        physics: Physics = None,
        learned: Sequence[int] | None = None,
        ignored: Sequence[int] = (),
    ) -> None:
        structure = validate_structure(state_dim, control_dim, angles, control_history, physics, learned, ignored)
        context_dim, hidden = validate_integer("context_dim", context_dim), validate_integers("hidden", hidden, 1)
        config = {"state_dim": structure.state_dim, "control_dim": structure.control_dim, "context_dim": context_dim}
        options = {"hidden": hidden, "activation": activation}
        super().__init__(structure, config | options, hidden, activation, context_dim=context_dim)
        self.prior = Prior(1, context_dim, 0.0)

    def list_initial_offsets(self) -> Tensor:
        """The error may have local minima, so these span the training systems."""
        center = super().list_initial_offsets()
        axes = START_DISTANCE * torch.eye(center.shape[1], dtype=center.dtype, device=center.device)
        return torch.cat([center, axes, -axes])

    def bind_coefficients(self, coefficients: Tensor, controls: Tensor | None, step_count: int) -> tuple[Any, Any]:
        """The context reaches the net as further controls."""
        batch, _ = broadcast(("coefficients", "controls"), (coefficients, controls), (2, 2))
        parts = [part.expand(*batch, step_count, -1) for part in (controls, coefficients) if part is not None]
        return self.get_output_gain()[:, None][(None,) * len(batch)], torch.cat(parts, dim=-1)

    def bind_tangents(self, coefficient_tangents: Tensor | None, control_tangents: Tensor | None) -> dict[str, Any]:
        context_dim = self.prior.mean.shape[1]
        input_count = self.net.architecture.n_inputs - self.state_dim - context_dim
        parts = []
        if control_tangents is not None:
            parts.append(torch.nn.functional.pad(control_tangents, (0, 0, 0, context_dim)))
        if coefficient_tangents is not None:
            parts.append(torch.nn.functional.pad(coefficient_tangents, (0, 0, input_count, 0)))
        return {"control_tangents": sum(parts[1:], parts[0]) if parts else None}
