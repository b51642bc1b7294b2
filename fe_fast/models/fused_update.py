"""`OnlineEstimator.update` as one C++ call, under the rules of fused.py."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..backends.selection import CPP
from ..data.trajectories import Segments
from .native_model import ABSENT_INPUT, Arguments, Declined, InputArray, NativeModel

if TYPE_CHECKING:
    from .online import OnlineEstimator

# In the order of UpdateStatus in csrc/online_update.h.
_DONE, _NEEDS_LONGER_HISTORY, _DECLINED = range(3)
_NO_HISTORY = (0, 0, 0)


class EstimatorConstants(NamedTuple):
    """Times are scaled."""

    window_count: int
    max_history_steps: int
    gap_threshold: float
    max_scaled_input: float
    window_duration: float
    max_window_fraction: float  # that one step covers
    min_error_duration: float
    points_per_window: float
    outlier_threshold: float
    min_noise_ratio: float
    min_variance: float  # of the filter
    min_error_variance: float


class FusedUpdate:
    """The kernel's view of one estimator. It is valid while the model's view is the same object."""

    def __init__(self, estimator: "OnlineEstimator", native_model: NativeModel, constants: EstimatorConstants) -> None:
        weight, original_weight, start = estimator.model.net.weight, estimator._weight, estimator._start
        has_same_metadata = (
            weight.shape == original_weight.shape and weight.dtype is original_weight.dtype is start.dtype
        )
        if not (
            has_same_metadata and start.is_cpu and start.shape[1:] == native_model.coefficient_shape and len(start)
        ):
            raise Declined
        self.native_model, self.module, self.max_history_steps = (
            native_model,
            CPP.kernel.launcher,
            constants.max_history_steps,
        )
        self.constants = self.module.EstimatorConstants(**constants._asdict())
        self.fixed_tensors = original_weight.contiguous(), start.contiguous()
        self.system_count, self.batch = len(start), tuple(estimator.skipped.shape)
        self.state_shape = (*self.batch, estimator.model.state_dim)
        self.control_shape = (*self.batch, estimator.model.control_dim)
        self.coefficient_shape = (*self.batch, *native_model.coefficient_shape)

    def run(self, estimator: "OnlineEstimator", x: Any, x_next: Any, dt: Any, control: Any) -> Tensor:
        """The estimator's `coefficients` and `skipped` become new tensors, since its user may keep the earlier ones."""
        model, arguments = estimator.model, Arguments()
        if (control is None) != (model.control_dim == 0):
            raise Declined
        inputs = (
            self._describe_input(x, self.state_shape, arguments),
            self._describe_input(x_next, self.state_shape, arguments),
            self._describe_dt(dt, arguments),
            ABSENT_INPUT if control is None else self._describe_input(control, self.control_shape, arguments),
            self._describe_input(estimator.coefficients, self.coefficient_shape, arguments),
        )
        coefficients = self.fixed_tensors[1].new_empty(*self.coefficient_shape)
        history = _prepare_history(estimator) if model.structure.control_history else _NO_HISTORY
        state = estimator._state
        arguments.keep_alive.append(estimator._past)  # the kernel releases the GIL
        status, skipped_systems = self.module.update_estimator(
            self.native_model.with_rk4,
            self.constants,
            list(map(Tensor.data_ptr, self.fixed_tensors + state)),
            history,
            inputs,
            self.system_count,
            float(estimator.forgetting),
            torch.get_num_threads(),
            coefficients.data_ptr(),
        )
        if status == _NEEDS_LONGER_HISTORY:
            _extend_history(estimator, self.max_history_steps)
            return self.run(estimator, x, x_next, dt, control)
        if status == _DECLINED:
            raise Declined
        if skipped_systems:
            skipped = estimator.skipped.flatten().clone()
            skipped[skipped_systems] += 1
            estimator.skipped = skipped.view(self.batch)
        estimator.coefficients = coefficients
        return coefficients

    def _describe_input(self, value: Any, shape: tuple[int, ...], arguments: Arguments) -> InputArray:
        tensor = arguments.to_tensor(value)
        if tensor.shape != shape:
            raise Declined
        return arguments.describe_rows(tensor, tensor.numel() // self.system_count)

    def _describe_dt(self, dt: Any, arguments: Arguments) -> InputArray:
        if isinstance(dt, (int, float)):
            return arguments.describe_number(dt)
        tensor = arguments.to_tensor(dt)
        return (
            self._describe_input(tensor, self.batch, arguments) if tensor.ndim else arguments.describe_rows(tensor, 0)
        )


def _prepare_history(estimator: "OnlineEstimator") -> tuple[int, int, int]:
    """P, and the addresses of the steps `[S, P]` and the controls `[S, P, m]`, which the kernel shifts in place."""
    past, start, model = estimator._past, estimator._start, estimator.model
    if past is None:  # a step of length 0 marks the start of a run
        dt = start.new_zeros(len(start), 1)
        past = Segments(start.new_zeros(len(start), 2, model.state_dim), dt, dt.new_zeros(*dt.shape, model.control_dim))
    assert past.controls is not None
    dt, controls = past.dt.contiguous(), past.controls.contiguous()
    estimator._past = Segments(past.states, dt, controls)
    return dt.shape[1], dt.data_ptr(), controls.data_ptr()


def _extend_history(estimator: "OnlineEstimator", max_steps: int) -> None:
    """Prepends steps of length 0 that repeat the oldest control, which leaves the history's meaning as it is."""
    assert estimator._past is not None and estimator._past.controls is not None
    states, dt, controls = estimator._past.states, estimator._past.dt, estimator._past.controls
    added_count = min(dt.shape[1], max_steps - dt.shape[1])
    dt = torch.nn.functional.pad(dt, (added_count, 0))
    estimator._past = Segments(states, dt, torch.cat([controls[:, :1].expand(-1, added_count, -1), controls], dim=1))
