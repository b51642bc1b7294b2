"""Rollouts in the data's units."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core._compat import is_traced, is_transformed
from ..data.arrays import as_tensor, as_vectors, check_controls_presence, get_elapsed_times, to_widest_float
from ..data.history import append_history
from ..data.trajectories import accumulate_times
from ..ops.rollout import rollout, validate_controls
from ..ops.step_limit import MAX_ADDED_STEPS, STEP_TOLERANCE
from ..ops.validation import broadcast, make_shape_error
from . import fused
from .dynamics import Dynamics

# Times that repeat are taken for rounded ones if their dtype cannot resolve this fraction of the time scale.
MIN_TIME_RESOLUTION = 1e-3


class ScaledCall(NamedTuple):
    """The arguments of a rollout in scaled units."""

    origin: Tensor  # x0 in the data's units, in the dtype of the result
    x0: Tensor
    times: Tensor  # with a control history, these may be more than the caller's
    coefficients: Tensor
    controls: Tensor | None  # with their history
    output_indices: Tensor | None  # of the caller's times, if there are more

    def unscale_states(self, model: Dynamics, states: Tensor, has_time_axis: bool) -> Tensor:
        """The change is added to x0, so that a large offset in float64 keeps its digits."""
        x0, origin = (self.x0[..., None, :], self.origin[..., None, :]) if has_time_axis else (self.x0, self.origin)
        return torch.addcmul(origin, states - x0, model.scaling.scale[: model.state_dim].to(origin.dtype))


def roll_out(
    model: Dynamics, x0: Any, times: Any, coefficients: Any, controls: Any, past_controls: Any = None, **options: Any
) -> Tensor:
    inputs = fused.Inputs(x0, times, controls, past_controls, coefficients)
    if fused.is_enabled() and options.keys() <= {"final_only"}:
        with suppress(fused.Declined):
            return fused.roll_out(model, inputs, partial(_roll_out_in_torch, options=options), **options)
    return _roll_out_in_torch(model, inputs, options)[0]


def _roll_out_in_torch(model: Dynamics, inputs: fused.Inputs, options: dict[str, Any]) -> tuple[Tensor]:
    x0, times, controls, past_controls, coefficients, _ = inputs
    call = scale_call(model, x0, times, model.validate_coefficients(coefficients), controls, past_controls)
    return (integrate_call(model, call, options),)


def integrate_call(model: Dynamics, call: ScaledCall, options: dict[str, Any]) -> Tensor:
    """The states in the data's units."""
    operands = model.bind_coefficients(call.coefficients, call.controls, call.times.shape[-1] - 1)
    states = rollout(model.net, call.x0, call.times, *operands, **model.get_solver_options(options))
    has_time_axis = not options.get("final_only")
    if has_time_axis and call.output_indices is not None:
        states = states.index_select(-2, call.output_indices)
    return call.unscale_states(model, states, has_time_axis)


def scale_call(
    model: Dynamics,
    x0: Any,
    times: Any,
    coefficients: Tensor,
    controls: Any,
    past_controls: Any,
    state_name: str = "x0",
) -> ScaledCall:
    check_controls_presence("controls", controls, model.control_dim)
    device, scaling = model.net.weight.device, model.scaling
    x0 = as_tensor(state_name, x0)
    origin = as_vectors(state_name, x0, model.state_dim, device)
    scaled_x0 = model.zero_free_dims(scaling.scale_states(origin))
    times, output_indices = read_times(model, times) / scaling.time, None
    if controls is not None:
        controls = scaling.scale_controls(as_vectors("controls", controls, model.control_dim, device))
        controls = validate_controls(controls, scaled_x0, times.shape[-1] - 1)
    if model.structure.control_history:
        times, controls, output_indices = _add_history(model, times, controls, past_controls)
    elif past_controls is not None:
        raise ValueError("past_controls is for a model with control_history, and this one has control_history=0")
    if coefficients.ndim == 2:  # shared by all samples, so they get batch axes of size 1
        control_batch_ndim = 0 if controls is None else controls.ndim - 2
        coefficients = coefficients[(None,) * (scaled_x0.ndim - 1 or max(times.ndim - 1, control_batch_ndim))]
    dtype = torch.promote_types(x0.dtype, scaled_x0.dtype) if origin.dtype is torch.float64 else scaled_x0.dtype
    return ScaledCall(origin.to(dtype), scaled_x0, times, coefficients, controls, output_indices)


def read_times(model: Dynamics, times: Any) -> Tensor:
    """`[..., T]`: the time since the first entry, in the data's unit, on the model's device."""
    times = as_tensor("times", times)
    if times.ndim == 0 or times.shape[-1] == 0:
        raise make_shape_error("times", "[..., T] with T at least 1", times)
    _check_time_resolution(model, times)
    return to_widest_float(get_elapsed_times(times), model.net.weight.device)


def _check_time_resolution(model: Dynamics, times: Tensor) -> None:
    """It reads the times, and so is left out where that would break a graph or a CUDA capture."""
    if not times.is_floating_point() or times.dtype is torch.float64 or is_traced() or is_transformed():
        return
    if times.numel() == 0 or (times.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    resolution = torch.finfo(times.dtype).eps * float(torch.linalg.vector_norm(times.detach(), torch.inf))
    if resolution > MIN_TIME_RESOLUTION * model.time_scale:
        for *_, row in (times.diff() == 0).nonzero()[:1].tolist():
            raise ValueError(
                f"times: row {row + 1} repeats row {row}, and {times.dtype} resolves only {resolution:.2g} there; "
                "keep Unix times out of float32"
            )


def _add_history(
    model: Dynamics, times: Tensor, controls: Tensor, past_controls: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Splits intervals that are longer than the delay between controls, since the history changes within them."""
    count, interval, m = model.structure.control_history, model.calibration.sample_interval, model.control_dim
    dt = times.diff()
    if dt.shape[-1] == 0:
        return times, controls.repeat_interleave(count + 1, dim=-1), None
    if past_controls is None:
        past_controls = controls[..., :1, :].expand(*controls.shape[:-2], count, m)
    else:
        past_controls = model.scaling.scale_controls(as_vectors("past_controls", past_controls, m, dt.device))
        if past_controls.shape[-2:-1] != (count,):
            raise make_shape_error("past_controls", f"[..., {count}, {m}]", past_controls)
    dt, split_controls, output_indices = split_intervals(dt, controls, interval, count)
    if split_controls is not None and output_indices is not None:
        times, controls = accumulate_times(dt), split_controls

    batch, _ = broadcast(("times", "controls", "past_controls"), (dt, controls, past_controls), (1, 2, 2))
    all_controls = torch.cat([past_controls.expand(*batch, -1, -1), controls.expand(*batch, -1, -1)], dim=-2)
    all_dt = torch.nn.functional.pad(dt, (count, 0), value=interval)[(None,) * (len(batch) + 1 - dt.ndim)]
    return times, append_history(all_controls, all_dt, count, interval)[..., count:, :], output_indices


def split_intervals(
    dt: Tensor, controls: Tensor | None, max_step: float, control_history: int = 0
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Divides each interval equally for all samples. Also returns the old time points' indices, if any is divided."""
    if dt.numel() == 0:
        return dt, controls, None
    splits = (_count_splits_op if is_traced() else _count_splits)(dt.detach(), max_step, control_history)
    if not is_traced() and splits.max() == 1:
        return dt, controls, None
    intervals = torch.repeat_interleave(splits)
    torch._check(intervals.shape[0] >= 1)
    controls = None if controls is None else controls.index_select(-2, intervals)
    return (dt / splits).index_select(-1, intervals), controls, torch.nn.functional.pad(splits.cumsum(0), (1, 0))


def _count_splits(dt: Tensor, max_step: float, control_history: int) -> Tensor:
    """The number of parts of each interval. It reads `dt`, so a tracer sees it as one op."""
    if control_history and (dt < 0).any():
        raise ValueError(f"times must not decrease for a model with control_history={control_history}")
    ratios = (dt.abs().nan_to_num(0, 0) / max_step).reshape(-1, dt.shape[-1]).amax(0)
    splits = (ratios - STEP_TOLERANCE).ceil().clamp(min=1)
    if splits.sum() - len(splits) > MAX_ADDED_STEPS:
        raise ValueError(
            f"times span {ratios.sum():,.0f} of the model's steps, and the limit is {MAX_ADDED_STEPS:,}; "
            "they are probably in another unit than in training, such as ms instead of s"
        )
    return splits.long()


_count_splits_op = torch.library.custom_op("fe_fast::count_splits", _count_splits, mutates_args=())
_count_splits_op.register_fake(lambda dt, *_: dt.new_empty(dt.shape[-1], dtype=torch.int64))
