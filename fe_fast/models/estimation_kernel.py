"""Runs the fit of estimation.py as one call of the C++ kernel, where that applies."""

from math import inf
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..backends.selection import CPP, get_backend_name, select_backend
from ..core.operands import Operands, Seeds
from ..core.problem import Estimation, Problem, Sensitivity, VectorField
from ..core.tableaus import get_tableau
from ..data import windows
from ..data.trajectories import Trajectories
from ..ops.autograd import requires_gradient
from ..ops.step_limit import STEP_TOLERANCE
from ..ops.validation import check_weight
from . import prediction_error

if TYPE_CHECKING:
    from .family import Family

# Training gives at most about 200. The ops raise for a step count that is out of all proportion, and the kernel cannot.
MAX_STEPS_PER_TIME_SCALE = 1000
_CONSTANTS = {
    "points_per_window": windows.POINTS_PER_WINDOW,
    "boundary_tolerance": windows.BOUNDARY_TOLERANCE,
    "step_tolerance": STEP_TOLERANCE,
    "variance_iterations": prediction_error.VARIANCE_ITERATIONS,
    "filter_steps": prediction_error.FILTER_STEPS,
    "max_error": prediction_error.MAX_ERROR,
    "min_variance": prediction_error.MIN_VARIANCE,
    "min_noise_ratio": prediction_error.MIN_NOISE_RATIO,
    "min_decay": prediction_error.MIN_DECAY,
    "max_decay": prediction_error.MAX_DECAY,
}


def run_estimation_kernel(
    model: "Family", data: Trajectories, start_method: str, settings: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The fields of `Estimate` after the coefficients, or None if the fit has to run in torch."""
    net, calibration, gain = model.net, model.calibration, model.scaling.gain
    weight, max_step = net.weight, calibration.max_step if calibration.is_trained else inf
    if not weight.is_cpu or get_backend_name() not in ("auto", CPP.name):
        return None
    if calibration.time_scale > MAX_STEPS_PER_TIME_SCALE * max_step:
        return None
    directions, candidates, noise = model.prior.get_directions(), model.list_initial_offsets(), calibration.get_noise()
    coefficients, controls = model.bind_coefficients(model.prior.mean, data.controls, len(data.dt))
    seeds = model.bind_tangents(directions, None)
    recording = Sensitivity(
        VectorField(net.architecture, weight),
        Problem(get_tableau("rk4"), model.mix, (len(data.dt),), physics=model.scaled_physics),
        Operands(data.states, data.dt, None, controls, coefficients),
        Seeds(None, seeds.get("control_tangents"), seeds.get("coefficient_tangents")),
    )
    tensors = [weight, *recording.operands, *recording.seeds, gain, *noise, directions, candidates]
    if requires_gradient(tensors) or any(tensor is not None and tensor.dtype is not weight.dtype for tensor in tensors):
        return None
    if coefficients.shape[-1] != len(weight) or candidates.shape[1] ** 2 != directions.numel():
        return None
    check_weight(recording.field)
    route = select_backend(recording, tensors)
    if route.kernel is not CPP.kernel:
        return None
    settings = _CONSTANTS | settings | {"max_step": max_step, "angles": model.scaling.angles}
    call = Estimation(
        recording, data.system_sizes, get_tableau(start_method), gain, *noise, directions, candidates, settings
    )
    return CPP.estimate_coefficients(route.kernel, call)
