"""The standard deviation of a prediction, by propagating each source of error through the linearised dynamics.

| Source | Enters |
| --- | --- |
| measurement | At the start, and again in the measurement that the prediction is compared with |
| process | Independently in each step |
| bias | As a constant error of each state's rate, since a model's own error persists along a prediction |
| rate | As a constant relative error of each state's rate |

Training fits a weight for each source, a factor for each horizon that accounts for heavy tails, and one that follows
the coefficients, since some systems of a family are noisier than others. The coefficients' covariance is added to that.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.pure_torch import get_widest_float
from ..data.arrays import as_tensor
from ..data.trajectories import accumulate_times
from ..ops.autograd import disable_autocast
from ..ops.validation import broadcast, make_shape_error
from . import fused
from .calibration import FIRST_HORIZON, HORIZON_COUNT, IntervalFit
from .dynamics import Dynamics
from .inference import integrate_call, scale_call, split_intervals

PERSISTENT_SOURCES = slice(2, None)  # in the order of the table above
# Process noise is hard to tell from zero beside measurement noise, so it counts as at least this share of an error.
MIN_PROCESS_FRACTION = 0.01
COVARIANCE_TOLERANCE = 1e-4  # of negative eigenvalues and of asymmetry, relative to the largest entry


class Propagation(NamedTuple):
    """At each time point. Errors are in units of the gain, and in the widest float dtype."""

    states: Tensor  # [..., T, d], scaled
    variances: Tensor  # [..., T, d, sources], for weights of 1
    coefficient_jacobians: Tensor  # [..., T, d, q k], or [..., T, d, 0]


def predict(
    model: Dynamics, x0: Any, times: Any, coefficients: Any, controls: Any, covariance: Any, past_controls: Any
) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of measurements at `times`, each `[..., T, d]`."""
    inputs = fused.Inputs(x0, times, controls, past_controls, coefficients, covariance)
    if fused.is_enabled():
        with suppress(fused.Declined):
            constants = {"min_process_fraction": MIN_PROCESS_FRACTION, "covariance_tolerance": COVARIANCE_TOLERANCE}
            return fused.predict(model, inputs, _predict_in_torch, **constants)
    return _predict_in_torch(model, inputs)


def _predict_in_torch(model: Dynamics, inputs: fused.Inputs) -> tuple[Tensor, Tensor]:
    x0, times, controls, past_controls, coefficients, covariance = inputs
    coefficients, calibration = model.validate_coefficients(coefficients), model.calibration
    if not calibration.is_trained or not calibration.get_noise().get_variance(1).any():
        raise ValueError(
            "predict needs the noise levels that training estimates, and this model has none, since it is untrained "
            "or a NeuralODE from version 0.1; call fe_fast.train, or use rollout for the mean alone"
        )
    call = scale_call(model, x0, times, coefficients, controls, past_controls)
    mean = integrate_call(model, call, {})
    if covariance is not None:
        covariance = _validate_covariance(covariance, coefficients)
        broadcast(("the other arguments", "covariance"), (mean, covariance), (2, 3))

    with disable_autocast(call.x0):
        dt, has_covariance = call.times.diff(), covariance is not None
        propagation = propagate_errors(model, call.x0, dt, call.coefficients, call.controls, has_covariance)
        fit = calibration.interval_fit or IntervalFit.make_default(model.state_dim)
        factors = _interpolate_factors(fit, accumulate_times(dt.abs()) / calibration.time_scale)
        factors = factors * compute_system_factors(fit.system_terms.to(dt), call.coefficients.to(dt))[..., None, :]
        variance = factors.square() * (propagation.variances @ fit.source_weights.to(dt))
        if covariance is not None:
            jacobians = propagation.coefficient_jacobians.unflatten(-1, coefficients.shape[-2:]).transpose(-3, -2)
            variance = variance + ((jacobians @ covariance[..., None, :, :, :]) * jacobians).sum((-3, -1))
    if call.output_indices is not None:
        variance = variance.index_select(-2, call.output_indices)
    is_zero = variance <= 0  # where the root has no finite derivative
    std = variance.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0) * model.get_error_units()
    return mean.expand_as(std).contiguous(), std.to(mean.dtype)


def _validate_covariance(covariance: Any, coefficients: Tensor) -> Tensor:
    q, k = coefficients.shape[-2:]
    covariance = as_tensor("covariance", covariance).to(coefficients.device, get_widest_float(coefficients.device))
    if covariance.shape[-3:] != (q, k, k):
        raise make_shape_error("covariance", f"[..., {q}, {k}, {k}]", covariance)
    matrices = covariance.detach().cpu()
    if not matrices.isfinite().all():
        raise ValueError(f"covariance must be finite, got {int((~matrices.isfinite()).sum())} NaN or inf values")
    tolerance = COVARIANCE_TOLERANCE * matrices.abs().amax((-2, -1))
    is_asymmetric = (matrices - matrices.mT).abs().amax((-2, -1)) > tolerance
    if (is_asymmetric | (torch.linalg.eigvalsh(matrices)[..., 0] < -tolerance)).any():
        raise ValueError("covariance must be symmetric and positive semidefinite, as adapt and online return it")
    return covariance


def get_horizon_positions(horizons: Tensor) -> Tensor:
    """Fractional row indices of `IntervalFit.factors`, for `horizons` in units of the time scale."""
    return (horizons.nan_to_num(0) / FIRST_HORIZON).clamp(1, 2 ** (HORIZON_COUNT - 1)).log2()


def _interpolate_factors(fit: IntervalFit, horizons: Tensor) -> Tensor:
    positions, log_factors = get_horizon_positions(horizons), fit.factors.to(horizons).log()
    rows = positions.detach().long().clamp(max=HORIZON_COUNT - 2)
    return log_factors[rows].lerp(log_factors[rows + 1], (positions - rows)[..., None]).exp()


def compute_system_factors(system_terms: Tensor, coefficients: Tensor) -> Tensor:
    """`[..., d]`, for `IntervalFit.system_terms` and coefficients `[..., q, k]`."""
    (minimum, maximum, intercept), slopes = system_terms[:3], system_terms[3:]
    return (intercept + coefficients.flatten(-2)[..., : len(slopes)] @ slopes).clamp(minimum, maximum).exp()


def propagate_errors(
    model: Dynamics, x0: Tensor, dt: Tensor, coefficients: Tensor, controls: Tensor | None, has_covariance: bool = False
) -> Propagation:
    """For a scaled rollout. The result has Jacobians by the coefficients only if `has_covariance`."""
    dt, controls, output_indices = split_intervals(dt, controls, model.calibration.max_step)
    states = model.integrate(x0, dt, coefficients, controls)
    d, wide = model.state_dim, get_widest_float(states.device)
    dt = dt.expand(*states.shape[:-2], -1)
    jacobians = _linearize_steps(model, states[..., :-1, :], dt, coefficients, controls, has_covariance).to(wide)
    transitions, dt = jacobians[..., :d], dt[..., None].to(wide)

    noise, interval = model.calibration.get_noise(), model.calibration.sample_interval
    step_variance, measurement = noise.get_variance(interval).to(wide), noise.measurement.to(wide)
    process = noise.process.to(wide).maximum(MIN_PROCESS_FRACTION * step_variance / interval)
    rate_std = step_variance.sqrt() / interval
    # Errors enter throughout a step, which the trapezoid rule approximates.
    step_covariances = ((transitions * process) @ transitions.mT + process.diag()) * dt.abs()[..., None] / 2
    mean_transitions = (transitions + torch.eye(d, dtype=wide, device=dt.device)) * rate_std / 2
    changes = states.diff(dim=-2) / model.scaling.gain
    inputs = [mean_transitions * dt[..., None], mean_transitions * changes[..., None, :], jacobians[..., d:]]
    transitions, responses, covariances = _accumulate_steps(transitions, torch.cat(inputs, dim=-1), step_covariances)

    sources = [
        transitions.square() @ measurement + measurement,
        covariances.diagonal(dim1=-2, dim2=-1),
        responses[..., :d].square().sum(-1),
        responses[..., d : 2 * d].square().sum(-1),
    ]
    variances, responses = torch.stack(sources, dim=-1), responses[..., 2 * d :]
    if output_indices is None:
        return Propagation(states, variances, responses)
    return Propagation(
        *(states[..., output_indices, :], *(part[..., output_indices, :, :] for part in (variances, responses)))
    )


def _linearize_steps(
    model: Dynamics, states: Tensor, dt: Tensor, coefficients: Tensor, controls: Tensor | None, has_covariance: bool
) -> Tensor:
    """Each step's Jacobian by the state and then by the coefficients, `[..., N, d, d + q k]`, in units of the gain."""
    d, gain, shape = model.state_dim, model.scaling.gain, coefficients.shape[-2:]
    seeds = torch.eye(d + (shape.numel() if has_covariance else 0), dtype=gain.dtype, device=gain.device)
    coefficient_seeds = seeds[d:].unflatten(0, shape) if has_covariance else None
    if controls is not None:
        controls = controls.expand(*dt.shape, -1)[..., None, :]
    step_operands = states, dt[..., None], coefficients[..., None, :, :], controls
    _, tangents = model.integrate_tangents(*step_operands, gain[:, None] * seeds[:d], coefficient_seeds)
    return tangents[..., 1, :, :] / gain[:, None]


def _accumulate_steps(transitions: Tensor, inputs: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For N steps e -> A e + B p + w with constant p and cov(w) = Q: the A, B and Q from the start to N + 1 points.

    Composing such steps is associative, so a scan takes log2(N) rounds of batched products.
    """
    identity = torch.eye(transitions.shape[-1], dtype=transitions.dtype, device=transitions.device)
    transitions = torch.cat([identity.expand(*transitions.shape[:-3], 1, -1, -1), transitions], dim=-3)
    inputs, covariances = (torch.nn.functional.pad(part, (0, 0, 0, 0, 1, 0)) for part in (inputs, covariances))
    parts, shift = [part.movedim(-3, 0) for part in (transitions, inputs, covariances)], 1
    while shift < len(parts[0]) - 1:
        (a, b, q), (earlier_a, earlier_b, earlier_q) = (
            [part[shift:] for part in parts],
            [part[:-shift] for part in parts],
        )
        composed = a @ earlier_a, a @ earlier_b + b, a @ earlier_q @ a.mT + q
        parts = [torch.cat([part[:shift], rest]) for part, rest in zip(parts, composed, strict=True)]
        shift *= 2
    transitions, inputs, covariances = (part.movedim(0, -3) for part in parts)
    return transitions, inputs, covariances
