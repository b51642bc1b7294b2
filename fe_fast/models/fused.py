"""A model's `rollout`, `linearize` and `predict` as one C++ call each, from the data's units to the data's units.

On a small batch, scaling and validation in torch take longer than the integration. The kernels take only regular
calls. For any other these functions raise `Declined`, and the torch code runs instead. That code defines the results,
and raises every error. Few calls are differentiated, so a backward pass first repeats the call in the torch code.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.selection import CPP, allows_cpp_shortcut
from ..core._compat import get_submodules
from ..ops.autograd import requires_gradient
from ..ops.torch_route import run_with_recomputation
from .calibration import FIRST_HORIZON, IntervalFit
from .dynamics import Dynamics
from .native_model import ABSENT_INPUT, Arguments, get_native_model, list_model_tensors
from .native_model import Declined as Declined
from .replicas import replace_weight, replicate_module

MAX_SAMPLE_STEPS = 2**18  # beyond this, the torch code's cost is negligible
# In states times weights. A larger rollout with gradients costs more to repeat than the torch code adds to it.
MAX_REPEATED_WORK = 2**22

is_enabled = allows_cpp_shortcut


class Inputs(NamedTuple):
    """A call's arguments as the user gave them, in the order of RolloutArguments in csrc/scaled_call.h."""

    x: Any
    times: Any  # or the length of one step
    controls: Any
    past_controls: Any
    coefficients: Any
    covariance: Any = None


TorchCode = Callable[[Dynamics, Inputs], Sequence[Tensor]]


class _Call:
    """With `is_one_step`, neither the times nor the controls have an axis of time."""

    def __init__(self, model: Dynamics, inputs: Inputs, is_one_step: bool = False) -> None:
        self.model, self.inputs, self.model_tensors = model, inputs, list_model_tensors(model)
        self.native_model = get_native_model(model, self.model_tensors)
        self.arguments = arguments = Arguments()
        d, m, history = model.state_dim, model.control_dim, model.structure.control_history
        if inputs.x is None or inputs.times is None or inputs.coefficients is None:
            raise Declined
        if (inputs.controls is None) != (m == 0) or (inputs.past_controls is not None and not history):
            raise Declined
        is_number = is_one_step and isinstance(inputs.times, (int, float))
        values = inputs._replace(times=None) if is_number else inputs
        self.tensors = Inputs._make([None if value is None else arguments.to_tensor(value) for value in values])

        self.point_count = point_count = 2 if is_one_step else _get_size(self.tensors.times, -1)
        time_shape: tuple[int, ...] = ()
        control_shape: tuple[int, ...] = (m,)
        if not is_one_step:
            has_last_control = _get_size(self.tensors.controls, -2) == point_count
            time_shape, control_shape = (point_count,), (point_count if has_last_control else point_count - 1, m)
        q, k = self.native_model.coefficient_shape
        pairs = list(zip(self.tensors, ((d,), time_shape, control_shape, (history, m), (q, k), (q, k, k)), strict=True))
        for tensor, core_shape in pairs:
            if tensor is not None:
                arguments.include_batch(tensor, core_shape)
        self.batch_size = prod(arguments.batch)
        if point_count < 2 or not 0 < self.batch_size * point_count <= MAX_SAMPLE_STEPS:
            raise Declined
        self.arrays = [
            ABSENT_INPUT if tensor is None else arguments.describe_tensor(tensor, shape) for tensor, shape in pairs
        ]
        if is_number:
            self.arrays[1] = arguments.describe_number(inputs.times)
        self.needs_gradients = requires_gradient(self.model_tensors + self.tensors)

    def allocate_result(self, *core_shape: int) -> Tensor:
        x = self.tensors.x
        dtype = torch.float64 if x.dtype is torch.float64 else self.native_model.dtype
        return x.new_empty(*self.arguments.batch, *core_shape, dtype=dtype)

    def run_kernel(self, kernel: Callable[..., bool], *arguments: Any) -> None:
        if not kernel(self.arrays, self.batch_size, self.point_count - 1, torch.get_num_threads(), *arguments):
            raise Declined

    def attach_backward(self, torch_code: TorchCode, *results: Tensor) -> Sequence[Tensor]:
        """Makes `results` differentiable, if the call needs that."""
        if not self.needs_gradients:
            return results
        if requires_gradient(self.model_tensors[1:]):  # the replica would not read their aliases
            raise Declined
        replica, count = replicate_module(self.model), len(self.tensors)
        number = self.inputs.times if self.tensors.times is None else None

        def repeat_call(weight: Tensor, *tensors: Tensor | None) -> Sequence[Tensor]:
            inputs = Inputs._make(tensors[:count])
            return torch_code(
                replace_weight(replica, weight), inputs if number is None else inputs._replace(times=number)
            )

        # The caller may overwrite its tensors. The model's are saved too, so that autograd notices changes to them.
        copies = [None if tensor is None else tensor.clone() for tensor in self.tensors]
        weight, *buffers = self.model_tensors
        return run_with_recomputation(weight, *copies, *buffers, lambda *_: results, repeat_call)


def _get_size(tensor: Tensor | None, axis: int) -> int:
    return tensor.shape[axis] if tensor is not None and tensor.ndim >= -axis else 0


def roll_out(model: Dynamics, inputs: Inputs, torch_code: TorchCode, final_only: bool = False) -> Tensor:
    call, d = _Call(model, inputs), model.state_dim
    if call.needs_gradients and call.batch_size * call.point_count * call.model_tensors[0].numel() > MAX_REPEATED_WORK:
        raise Declined
    states = call.allocate_result(d) if final_only else call.allocate_result(call.point_count, d)
    call.run_kernel(call.native_model.with_solver.roll_out, bool(final_only), states.data_ptr())
    return call.attach_backward(torch_code, states)[0]


def linearize(model: Dynamics, inputs: Inputs, torch_code: TorchCode) -> tuple[Tensor, Tensor, Tensor]:
    call, d, m = _Call(model, inputs, is_one_step=True), model.state_dim, model.control_dim
    x_next, a, b = call.allocate_result(d), call.allocate_result(d, d), call.allocate_result(d, m)
    call.run_kernel(call.native_model.with_solver.linearize, x_next.data_ptr(), a.data_ptr(), b.data_ptr())
    x_next, a, b = call.attach_backward(torch_code, x_next, a, b)
    return x_next, a, b


def predict(model: Dynamics, inputs: Inputs, torch_code: TorchCode, **constants: float) -> tuple[Tensor, Tensor]:
    """`constants` are those of uncertainty.py."""
    call, d, calibration = _Call(model, inputs), model.state_dim, get_submodules(model)["calibration"]
    if not calibration.is_trained:
        raise Declined
    source_weights, factors, system_terms = calibration.interval_fit or IntervalFit.make_default(d)
    error_model = CPP.kernel.launcher.ErrorModel(
        source_weights=source_weights.tolist(),
        factors=factors.tolist(),
        system_terms=system_terms.tolist(),
        first_horizon=FIRST_HORIZON * calibration.time_scale,
        **constants,
    )
    mean, std = call.allocate_result(call.point_count, d), call.allocate_result(call.point_count, d)
    call.run_kernel(call.native_model.with_rk4.predict, error_model, mean.data_ptr(), std.data_ptr())
    if call.native_model.with_solver is not call.native_model.with_rk4:
        call.run_kernel(call.native_model.with_solver.roll_out, False, mean.data_ptr())
    mean, std = call.attach_backward(torch_code, mean, std)
    return mean, std
