"""A model's step as plain numbers, which is all that the exporters read of it besides the estimator's constants."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..core.architecture import Architecture
from ..core.expression import Expression
from ..models.dynamics import Dynamics
from ..models.family import Family
from ..models.function_encoder import FunctionEncoder
from ..models.loading import validate_model_type

# The RK4 steps in one call. It bounds the call's duration, whatever dt is.
MAX_STEP_COUNT = 10_000


class Snapshot(NamedTuple):
    """Arrays are float64. The nets' inputs are the state, the controls with their history, and any context."""

    state_dim: int
    control_dim: int
    control_history: int
    architecture: Architecture
    features: list[tuple[int, int]]  # (input, power), as in `Architecture`
    weights: np.ndarray  # [nets, parameters]
    output_gains: np.ndarray  # [d]
    physics: Expression | None  # in scaled units
    has_coefficients: bool
    is_basis: bool  # whether the coefficients weight the nets, rather than being their inputs
    mixes_increments: bool
    default_coefficients: np.ndarray  # [q, k]
    centers: np.ndarray  # [d + u_size]
    scales: np.ndarray  # [d + u_size]
    angles: list[int]
    free_dims: list[int]
    time_unit: float
    max_step: float  # scaled
    sample_interval: float  # scaled

    @property
    def u_size(self) -> int:
        return self.control_dim * (self.control_history + 1)


def to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def take_snapshot(model: Dynamics) -> Snapshot:
    validate_model_type(model)
    for name, tensor in model.state_dict().items():
        if not tensor.isfinite().all():
            raise ValueError(f"cannot export the model: {name} holds NaN or infinity")
    d, history = model.state_dim, model.structure.control_history
    architecture, scaling = model.net.architecture, model.scaling
    columns = [*range(d), *list(range(d, d + model.control_dim)) * (history + 1)]
    return Snapshot(
        state_dim=d,
        control_dim=model.control_dim,
        control_history=history,
        architecture=architecture,
        features=list(architecture.features) or [(index, 1) for index in range(architecture.n_inputs)],
        weights=to_array(model.net.weight),
        output_gains=to_array(model.get_output_gain()),
        physics=model.scaled_physics,
        has_coefficients=isinstance(model, Family),
        is_basis=isinstance(model, FunctionEncoder),
        mixes_increments=model.mix == "step",
        default_coefficients=to_array(model.get_mean_coefficients()),
        centers=to_array(scaling.center)[columns],
        scales=to_array(scaling.scale)[columns],
        angles=scaling.angles,
        free_dims=model.free_dims,
        time_unit=float(scaling.time),
        max_step=model.calibration.max_step,
        sample_interval=model.calibration.sample_interval,
    )
