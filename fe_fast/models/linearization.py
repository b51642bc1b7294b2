"""One step of a model and its Jacobians, in the data's units."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..data.arrays import as_tensor, as_vectors, to_widest_float
from ..data.history import append_history
from ..ops.sensitivities import sensitivities
from ..ops.validation import broadcast
from . import fused
from .dynamics import Dynamics
from .inference import ScaledCall, scale_call


def linearize(
    model: Dynamics, x: Any, dt: Any, coefficients: Any, controls: Any, past_controls: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The next state `[..., d]`, and its derivatives by the state, `[..., d, d]`, and by the control, `[..., d, m]`."""
    inputs = fused.Inputs(x, dt, controls, past_controls, coefficients)
    if fused.is_enabled():
        with suppress(fused.Declined):
            return fused.linearize(model, inputs, _linearize_in_torch)
    return _linearize_in_torch(model, inputs)


def _linearize_in_torch(model: Dynamics, inputs: fused.Inputs) -> tuple[Tensor, Tensor, Tensor]:
    x, dt, controls, past_controls, coefficients, _ = inputs
    coefficients = model.validate_coefficients(coefficients)
    d, m, device = model.state_dim, model.control_dim, model.net.weight.device
    x, dt = as_tensor("x", x), to_widest_float(as_tensor("dt", dt), device)
    if controls is not None and m:
        controls = as_vectors("controls", controls, m, device)[..., None, :]
    broadcast(("x", "dt", "coefficients", "controls"), (x, dt, coefficients, controls), (1, 0, 2, 2))
    times = torch.nn.functional.pad(dt[..., None], (1, 0))
    call = scale_call(model, x, times, coefficients, controls, past_controls, state_name="x")

    seeds = torch.eye(d + m, dtype=call.x0.dtype, device=device)
    control_seeds = seeds[None, d:] if m else None
    if model.structure.control_history:
        weights = _compute_history_weights(model, call, past_controls is not None)
        control_seeds = (weights[..., None, None] * seeds[d:]).flatten(-3, -2)
    operands = model.bind_coefficients(call.coefficients, call.controls, call.times.shape[-1] - 1)
    options = model.bind_tangents(None, control_seeds) | model.get_solver_options({"final_only": True})
    states, tangents = sensitivities(model.net, call.x0, call.times, *operands, x0_tangents=seeds[:d], **options)

    # ReLU's derivative is finite at NaN, so a step that is not finite could have plausible tangents.
    tangents = torch.where(states.isfinite().all(-1)[..., None, None], tangents, torch.nan)
    scale = model.scaling.scale
    jacobian = tangents * (scale[:d, None] / scale).to(call.origin.dtype)
    return call.unscale_states(model, states, has_time_axis=False), jacobian[..., :d], jacobian[..., d:]


def _compute_history_weights(model: Dynamics, call: ScaledCall, has_past_controls: bool) -> Tensor:
    """`[..., steps, control_history + 1]`: the derivative of each delayed copy by the step's control."""
    count, interval = model.structure.control_history, model.calibration.sample_interval
    if not has_past_controls:  # they then equal the control
        return call.x0.new_ones(1, count + 1)
    dt = call.times.diff()
    is_current = torch.nn.functional.pad(torch.ones_like(dt), (count, 0))[..., None]
    all_dt = torch.nn.functional.pad(dt, (count, 0), value=interval)
    return append_history(is_current, all_dt, count, interval)[..., count:, :].to(call.x0.dtype)
