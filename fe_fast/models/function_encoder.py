"""A family of dynamics, as the span of k nets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.architecture import ACTIVATIONS, Architecture
from ..core.arguments import validate_integer
from ..ops.rollout import MIXES
from .family import Family
from .prior import Prior
from .structure import Physics, validate_integers, validate_structure


class FunctionEncoder(Family):
    """Learns `n_basis` nets with `train`. A system's dynamics are their sum, weighted by its coefficients.

    Args:
        activation: By default "silu", which extrapolates best, or else that of the weights that the model loads.
        mix: "field" integrates the mixed nets. "step" mixes each net's own RK4 increment.
        per_dim: Whether each state dimension has coefficients of its own (q = d) or all share them (q = 1).
        angles: The state dimensions that are angles in radians. They may be wrapped in any data.
        control_history: How many earlier controls the nets also see, one sample interval of the training data apart.
        physics: A torch function `physics(x, u)`, in the data's units, that is added to dx/dt.
        learned: The state dimensions to whose rates the nets contribute. By default all.
        ignored: The state dimensions that the nets do not see.
    """

    KIND = "FunctionEncoder"

    def __init__(
        self,
        state_dim: int = 2,
        control_dim: int = 0,
        n_basis: int = 8,
        hidden: Sequence[int] = (64, 64),
        activation: str | None = None,
        mix: str = "field",
        per_dim: bool = False,
        angles: Sequence[int] = (),
        *,
        control_history: int = 0,
        physics: Physics = None,
        learned: Sequence[int] | None = None,
        ignored: Sequence[int] = (),
    ) -> None:
        structure = validate_structure(state_dim, control_dim, angles, control_history, physics, learned, ignored)
        has_default_activation = activation is None
        activation = "silu" if activation is None else activation
        k, hidden = validate_integer("n_basis", n_basis), validate_integers("hidden", hidden, 1)
        if mix not in (MIXES if physics is None else ("field",)):
            raise ValueError(f'mix must be one of {list(MIXES)}, and "field" with physics, got {mix!r}')
        config = {"state_dim": structure.state_dim, "control_dim": structure.control_dim, "n_basis": k}
        options = {"hidden": hidden, "activation": activation, "mix": mix, "per_dim": bool(per_dim)}
        super().__init__(structure, config | options, hidden, activation, net_count=k, mix=mix)
        self.prior = Prior(structure.state_dim if per_dim else 1, k, k**-0.5)
        self.has_default_activation = has_default_activation

    def get_extra_state(self) -> Tensor:
        """The activation is part of the `state_dict`, because the default differs between versions."""
        return torch.tensor(list(ACTIVATIONS).index(self.config["activation"]), device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        activation, architecture = dict(enumerate(ACTIVATIONS)).get(int(state)), self.net.architecture
        if activation == architecture.activation:
            return
        if activation is None or not self.has_default_activation:
            raise ValueError(f"the weights are for activation={activation!r}, not {architecture.activation!r}")
        self.net.architecture = Architecture(architecture.layer_sizes, activation, input_map=architecture.input_map)
        self.config = self.config | {"activation": activation}
