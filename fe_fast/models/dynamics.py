"""What all models have in common: the scaled dynamics, reading recordings, rollouts and files."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..core.architecture import SINE
from ..core.arguments import validate_number
from ..core.expression import Expression
from ..core.expression_builder import append_inputs
from ..core.expression_scaling import scale_expression
from ..core.tableaus import get_tableau
from ..data import faults
from ..data.arrays import as_tensor
from ..data.gaps import cut_gaps
from ..data.history import append_history
from ..data.runs import read_trajectories
from ..data.trajectories import Trajectories, accumulate_times
from ..ops.grouped_mlp import GroupedMLP
from ..ops.rollout import rollout
from ..ops.sensitivities import sensitivities
from ..ops.validation import make_shape_error
from . import migration, storage
from .calibration import Calibration
from .scaling import Scaling
from .structure import Structure

MAX_SCALED_INPUT = 50  # 100 standard deviations


class Dynamics(nn.Module):
    """Nets in scaled units, and coefficients `[..., q, k]` that select one system among those that they describe.

    Attributes:
        log_format: The columns and rate of the logs that it was trained on, as JSON data, or None. Files keep it.
    """

    KIND: ClassVar[str]  # in saved files
    MAX_SCALED_STATE: ClassVar[float] = inf  # in the training data
    log_format: dict[str, Any] | None = None
    has_default_activation: bool = False  # if so, it takes the activation of the weights that it loads
    needs_calibration: bool = False  # only while a model of format version 1 is being loaded

    def __init__(
        self,
        structure: Structure,
        config: dict[str, Any],
        hidden: Sequence[int],
        activation: str,
        *,
        net_count: int = 1,
        context_dim: int = 0,
        input_map: Sequence[int | str] | None = None,
        mix: str = "field",
    ) -> None:
        super().__init__()
        d, m = self.state_dim, self.control_dim = structure.state_dim, structure.control_dim
        self.structure, self.config, self.mix = structure, config | structure.get_config(), mix
        self.solver: dict[str, Any] = {"method": "rk4"}
        entries = structure.get_input_map(input_map, context_dim)
        feature_count = len(entries) + entries.count("sincos") - entries.count("ignore")
        is_identity = set(entries) == {"identity"}
        self.net = GroupedMLP([feature_count, *hidden, d], net_count, activation, None if is_identity else entries)
        features = [*self.net.architecture.features, *((angle, SINE) for angle in structure.angles)]
        self.scaling = Scaling(d, m, [feature for feature in features if feature[0] < d + m], structure.ignored)
        self.calibration = Calibration(d)
        self.register_derived_state()

    def register_derived_state(self) -> None:
        """Sets up what is computed from the stored state, so that loading a `state_dict` keeps it current."""
        self.free_dims = self.structure.find_free_dims()
        self.scaled_physics: Expression | None = None
        self.register_load_state_dict_pre_hook(migration.upgrade_state_dict)
        self.register_load_state_dict_post_hook(_update_derived_state)
        self.update_derived_state()

    def update_derived_state(self) -> None:
        physics, scaling = self.structure.physics, self.scaling
        if physics is None or scaling.center.is_meta:
            return
        rate_scales = (scaling.time / scaling.scale[: self.state_dim]).tolist()
        physics = scale_expression(physics, scaling.center.tolist(), scaling.scale.tolist(), rate_scales)
        self.scaled_physics = append_inputs(physics, self.net.architecture.n_inputs - physics.n_inputs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "structure" not in state:
            migration.upgrade_pickled_model(self)

    @property
    def max_step(self) -> float:
        """The longest RK4 step that `rollout` takes, in the data's time unit. Infinite before training."""
        return self._get_scaled_max_step() * float(self.scaling.time)

    @property
    def time_scale(self) -> float:
        """In the data's time unit. A longer step in a recording is a gap."""
        return self.calibration.time_scale * float(self.scaling.time)

    @property
    def sample_interval(self) -> float:
        """In the data's time unit: the typical step in training, and the delay between the controls of a history."""
        return self.calibration.sample_interval * float(self.scaling.time)

    @property
    def process_noise(self) -> Tensor:
        """`[d]`: the standard deviation that each state gains in one unit of time, as estimated in training."""
        return (self.calibration.process_variance / self.scaling.time).sqrt() * self.get_error_units()

    @property
    def measurement_noise(self) -> Tensor:
        """`[d]`: the standard deviation of each state's measurements, as estimated in training."""
        return self.calibration.measurement_variance.sqrt() * self.get_error_units()

    def get_error_units(self) -> Tensor:
        return self.scaling.scale[: self.state_dim] * self.scaling.gain

    def get_mean_coefficients(self) -> Tensor:
        """`[q, k]`."""
        raise NotImplementedError

    def validate_coefficients(self, coefficients: Any) -> Tensor:
        coefficients = as_tensor("coefficients", coefficients)
        q, k = self.get_mean_coefficients().shape
        if coefficients.shape[-2:] != (q, k):
            raise make_shape_error("coefficients", f"[..., {q}, {k}]", coefficients)
        return coefficients.to(self.net.weight)

    def get_output_gain(self) -> Tensor:
        """`[d]`: the factor from the nets' outputs to scaled rates."""
        gain, learned = self.scaling.gain, self.structure.learned
        if len(learned) == self.state_dim:
            return gain
        # A mask would be copied from the host, which a CUDA graph cannot do.
        return torch.stack([value if dim in learned else 0 * value for dim, value in enumerate(gain.unbind())])

    def bind_coefficients(self, coefficients: Tensor, controls: Tensor | None, step_count: int) -> tuple[Any, Any]:
        """The `coefficients` and `controls` of the ops."""
        return coefficients * self.get_output_gain()[:, None], controls

    def bind_tangents(self, coefficient_tangents: Tensor | None, control_tangents: Tensor | None) -> dict[str, Any]:
        """The seeds of `sensitivities`, from tangents `[..., q, k, n]` and `[..., 1, controls with history, n]`."""
        if coefficient_tangents is not None:
            coefficient_tangents = coefficient_tangents * self.get_output_gain()[:, None, None]
        return {"coefficient_tangents": coefficient_tangents, "control_tangents": control_tangents}

    def get_solver_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """The ops' keywords for a user's `options`."""
        options = {"mix": self.mix, "physics": self.scaled_physics} | self.solver | options
        if options.get("max_step") is not None:
            options["max_step"] = validate_number("max_step", options["max_step"]) / float(self.scaling.time)
        elif "max_step" not in options and not get_tableau(options["method"]).error:
            options["max_step"] = self._get_scaled_max_step()
        return options

    def integrate(
        self, x0: Tensor, dt: Tensor, coefficients: Tensor, controls: Tensor | None, step_factor: float = 1
    ) -> Tensor:
        """A scaled rollout by RK4, in steps of at most `step_factor * max_step`."""
        operands = self.bind_coefficients(coefficients, controls, dt.shape[-1])
        return rollout(self.net, x0, accumulate_times(dt), *operands, **self._get_rk4_options(step_factor))

    def integrate_tangents(
        self,
        x0: Tensor,
        dt: Tensor,
        coefficients: Tensor,
        controls: Tensor | None,
        x0_tangents: Tensor | None = None,
        coefficient_tangents: Tensor | None = None,
        method: str = "rk4",
    ) -> tuple[Tensor, Tensor]:
        """`integrate`, with tangents as for `sensitivities`."""
        operands = self.bind_coefficients(coefficients, controls, dt.shape[-1])
        options = self.bind_tangents(coefficient_tangents, None) | self._get_rk4_options(1)
        options["method"] = method
        return sensitivities(self.net, x0, accumulate_times(dt), *operands, x0_tangents=x0_tangents, **options)

    def _get_rk4_options(self, step_factor: float) -> dict[str, Any]:
        return {"mix": self.mix, "physics": self.scaled_physics, "max_step": step_factor * self._get_scaled_max_step()}

    def _get_scaled_max_step(self) -> float:
        return self.calibration.max_step if self.calibration.is_trained else inf

    def read_trajectories(self, states: Any, times: Any, controls: Any, checks_range: bool = True) -> Trajectories:
        """In the data's units, with any gaps. `checks_range` refuses values far from the training data."""
        device = self.net.weight.device

        def find_faults(data: Trajectories) -> Iterator[faults.Fault]:
            return self.find_faults(data, checks_range)

        return read_trajectories(states, times, controls, self.state_dim, self.control_dim, device, find_faults)

    def find_faults(self, data: Trajectories, checks_range: bool) -> Iterator[faults.Fault]:
        d, is_step = self.state_dim, data.dt > 0
        states = data.states.detach()
        controls = None if data.controls is None else data.controls.detach()
        if checks_range and self.scaling.is_fitted:
            is_outside = self.scaling.scale_states(states).abs() > MAX_SCALED_INPUT
            is_outside[:, self.structure.ignored] = False
            yield from faults.find_out_of_range("states", states, is_outside)
            if controls is not None:
                is_outside = (self.scaling.scale_controls(controls).abs() > MAX_SCALED_INPUT) & is_step[:, None]
                yield from faults.find_out_of_range("controls", controls, is_outside)
        else:
            yield from faults.find_spikes("states", states, is_step, is_step | is_step.roll(1))
            if controls is not None:
                yield from faults.find_spikes("controls", controls, is_step & is_step.roll(-1), is_step)
        if len(self.scaling.angles) < d:
            yield from faults.find_wrapped_angles(data._replace(states=states), self.scaling.angles)

    def scale_trajectories(self, data: Trajectories) -> Trajectories:
        """Without gaps, in the nets' units and dtype, and with each control's history."""
        data = cut_gaps(data, self.time_scale)
        scaling, states, controls = self.scaling, data.states, data.controls
        dt = (data.dt / scaling.time).to(scaling.gain.dtype)
        needs_first_rows = self.free_dims or self.structure.control_history
        first_rows = data.get_segment_bounds()[0] if needs_first_rows else 0
        if self.free_dims:  # each segment starts at the center, so that a distant origin costs no precision
            origins = states[first_rows] - scaling.center[: self.state_dim]
            states = states - origins + self.zero_free_dims(origins)
        if controls is not None:
            controls = scaling.scale_controls(controls)
            if self.structure.control_history:
                history = self.structure.control_history, self.calibration.sample_interval
                controls = append_history(controls, dt, *history, first_rows)
        return data._replace(states=scaling.scale_states(states), dt=dt, controls=controls)

    def zero_free_dims(self, states: Tensor) -> Tensor:
        if not self.free_dims:
            return states
        return states.index_fill(-1, torch.tensor(self.free_dims, device=states.device), 0)

    def to_model_file(self) -> storage.ModelFile:
        return storage.ModelFile(self.KIND, self.config, dict(self.state_dict()), log_format=self.log_format)

    def save(self, path: storage.FilePath) -> None:
        """Writes the configuration and weights as safetensors. An existing file is replaced whole or not at all."""
        storage.write_model_file(path, self.to_model_file())

    @classmethod
    def load(cls, path: storage.FilePath, device: torch.device | str = "cpu") -> Self:
        """Opens a saved model or a training checkpoint."""
        return cls.from_model_file(storage.read_model_file(path), path).to(device)

    @classmethod
    def from_model_file(cls, model_file: storage.ModelFile, path: storage.FilePath) -> Self:
        if model_file.model != cls.KIND:
            raise ValueError(f"{path} holds a {model_file.model}, not a {cls.KIND}")
        try:
            with torch.device("meta"):  # takes no memory and no random numbers
                model = cls(**model_file.config)
            model.load_state_dict(model_file.get_model_tensors(), assign=True)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged: its weights and configuration do not make a model: {error}") from None
        model.log_format = model_file.log_format
        return model


def _update_derived_state(model: Dynamics, incompatible_keys: Any) -> None:
    model.update_derived_state()
    if not incompatible_keys.missing_keys:
        migration.complete_calibration(model)
