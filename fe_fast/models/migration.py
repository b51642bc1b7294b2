"""Brings models of format version 1 up to date, whether they come as files, `state_dict`s or pickles.

Version 1 has no calibration. Its weights, scaling and prior keep their values, so coefficients keep their meaning.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core.architecture import ACTIVATIONS
from .calibration import Calibration
from .step_size import find_max_step
from .structure import validate_structure

if TYPE_CHECKING:
    from .dynamics import Dynamics

RIDGE_PER_VARIANCE = 5  # version 1 stores the process variance as a ridge of this many times its size
UNTRAINED_RIDGE, DEFAULT_ACTIVATION = 5e-3, "tanh"
PROBE_COUNT, PROBE_STD = 256, 0.5  # like scaled data


def upgrade_state_dict(model: "Dynamics", state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook that runs before `load_state_dict`. `complete_calibration` runs after it."""
    gain = state_dict.get(prefix + "scaling.gain")
    if gain is not None and model.KIND == "FunctionEncoder":
        activation = DEFAULT_ACTIVATION if model.has_default_activation else model.config["activation"]
        state_dict.setdefault(prefix + "_extra_state", torch.tensor(list(ACTIVATIONS).index(activation)))
    model.needs_calibration = gain is not None and prefix + "calibration._extra_state" not in state_dict
    if gain is not None and model.needs_calibration:
        ridge = state_dict.pop(prefix + "prior.ridge", None)
        calibration = _make_calibration(gain, state_dict.get(prefix + "scaling.is_fitted", False), ridge)
        state_dict.update(calibration.state_dict(prefix=prefix + "calibration."))


def upgrade_pickled_model(model: "Dynamics") -> None:
    model.structure = validate_structure(model.state_dim, model.control_dim, model.config["angles"])
    prior: Any = getattr(model, "prior", None)
    ridge = None if prior is None else prior.ridge
    if prior is not None:
        del prior.ridge
    model.calibration = _make_calibration(model.scaling.gain, model.scaling.is_fitted, ridge)
    model.needs_calibration = True
    model.register_derived_state()
    complete_calibration(model)


def _make_calibration(gain: Tensor, is_scaled: Tensor | bool, ridge: Tensor | None) -> Calibration:
    calibration = Calibration(len(gain)).to(gain)
    has_prior = ridge is not None and abs(float(ridge) / UNTRAINED_RIDGE - 1) > 1e-6
    calibration.is_trained = bool(is_scaled) or has_prior
    if ridge is not None:
        calibration.process_variance.fill_(float(ridge) / RIDGE_PER_VARIANCE)
    return calibration


@torch.no_grad()
def complete_calibration(model: "Dynamics") -> None:
    """The training data is gone, so the time scales come from the dynamics at random states."""
    if not vars(model).pop("needs_calibration", False) or not model.calibration.is_trained:
        return
    generator, weight, d = torch.Generator().manual_seed(0), model.net.weight, model.state_dim
    inputs = PROBE_STD * torch.randn(PROBE_COUNT, d + model.control_dim, generator=generator, device="cpu").to(weight)
    coefficients = model.get_mean_coefficients().expand(PROBE_COUNT, -1, -1)
    if not model.scaling.is_fitted:  # otherwise the unit of time is the time scale
        rates = (model.net(inputs) * model.bind_coefficients(coefficients, None, 1)[0]).sum(-1)
        model.calibration.time_scale = float(rates.square().mean().rsqrt().nan_to_num(1, 1))
    controls = inputs[:, d:] if model.control_dim else None
    model.calibration.max_step = find_max_step(model, inputs[:, :d], controls, coefficients)
