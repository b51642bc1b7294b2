"""The dynamics of one system, as one net."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..core.architecture import Architecture, InputMap
from .dynamics import Dynamics
from .inference import roll_out
from .linearization import linearize
from .structure import Physics, validate_integers, validate_structure
from .uncertainty import predict

# Enough steps for one interval to span thousands of the dynamics' time scales.
SOLVER = {"method": "tsit5", "rtol": 1e-5, "max_steps": 100_000}


class NeuralODE(Dynamics):
    """dx/dt = net(x, u). Inputs beyond the number of outputs are controls.

    Args:
        layer_sizes, input_map, activation: As for `GroupedMLP`. `control_history` and `ignored` then add inputs to the
            first layer and take them from it.
        angles: The state dimensions that are angles. They need "sincos" in `input_map`, which also implies this.
        control_history, physics, learned, ignored: As for `FunctionEncoder`.
    """

    KIND = "NeuralODE"

    def __init__(
        self,
        layer_sizes: Sequence[int],
        input_map: InputMap = None,
        activation: str = "tanh",
        angles: Sequence[int] = (),
        *,
        control_history: int = 0,
        physics: Physics = None,
        learned: Sequence[int] | None = None,
        ignored: Sequence[int] = (),
    ) -> None:
        architecture = Architecture(validate_integers("layer_sizes", layer_sizes, 1), activation, input_map=input_map)
        d, entries = architecture.n_outputs, list(architecture.input_map or ())
        if architecture.n_inputs < d:
            raise ValueError(f"a net with {d} outputs needs as many inputs, got {architecture.n_inputs}")
        structure = validate_structure(d, architecture.n_inputs - d, angles, control_history, physics, learned, ignored)
        seen_angles = set(structure.angles) - set(structure.ignored)
        if any(not entries or entries[angle] not in ("sin", "cos", "sincos") for angle in seen_angles):
            raise ValueError(f'angles {structure.angles} need "sincos" in input_map, got {entries or None}')
        config = {"layer_sizes": list(architecture.layer_sizes), "input_map": entries or None, "activation": activation}
        super().__init__(structure, config, architecture.layer_sizes[1:-1], activation, input_map=entries)
        self.solver = dict(SOLVER)

    def get_mean_coefficients(self) -> Tensor:
        return self.net.weight.new_ones(1, 1)

    def rollout(self, x0: Any, times: Any, controls: Any = None, **options: Any) -> Tensor:
        """The states at `times`, `[..., T, d]`, by Tsit5 at rtol 1e-5. `options` are as for a `FunctionEncoder`."""
        return roll_out(self, x0, times, self.get_mean_coefficients(), controls, **options)

    def linearize(
        self, x: Any, dt: Any, controls: Any = None, past_controls: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The state after `dt` and its Jacobians A and B, as for a `FunctionEncoder`."""
        return linearize(self, x, dt, self.get_mean_coefficients(), controls, past_controls)

    def predict(self, x0: Any, times: Any, controls: Any = None, past_controls: Any = None) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation at `times`, as for a `FunctionEncoder`."""
        return predict(self, x0, times, self.get_mean_coefficients(), controls, None, past_controls)
