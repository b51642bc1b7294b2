"""The C++ kernels' view of a model, and of a call's arguments.

The view holds addresses and no values, so a kernel always reads the model's current numbers. It is reused while the
model's fingerprint stays the same, which covers every address, shape and setting that it was built from.
"""

import ctypes
from math import inf, prod
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..backends.cpp import MIX_CODES, convert_descriptions, convert_physics
from ..backends.selection import CPP
from ..backends.transform_support import PLAIN_TYPES
from ..core._compat import get_buffers, get_parameters, get_submodules
from ..core.operands import make_dense
from ..core.problem import Problem, VectorField
from ..core.tableaus import get_tableau
from ..data.arrays import as_tensor
from ..ops.rollout import ATOL, MAX_STEPS, RTOL, validate_step_control
from ..ops.step_limit import STEP_TOLERANCE
from .dynamics import Dynamics

# An address, the stride between samples, and whether the values are float64.
InputArray = tuple[int, int, bool]
ABSENT_INPUT = (0, 0, False)

_get_model_settings = attrgetter("structure", "scaled_physics", "mix", "free_dims", "solver")
_get_calibration_settings = attrgetter("time_scale", "sample_interval", "max_step", "is_trained")
_get_metadata = attrgetter("shape", "dtype")
_PLAIN_TYPES = frozenset(PLAIN_TYPES)
_SCALING_BUFFERS = ("center", "scale", "time", "gain", "is_fitted")
_NOISE_BUFFERS = ("process_variance", "measurement_variance")


class Declined(Exception):
    """The kernel has changed nothing, and leaves the call to the torch code."""


class NativeModel(NamedTuple):
    fingerprint: tuple[Any, ...]
    with_solver: Any  # integrates by the model's own solver
    with_rk4: Any  # the same object, if that is RK4
    dtype: torch.dtype
    coefficient_shape: tuple[int, ...]
    # What the addresses point to. A kernel releases the GIL, and another thread may then replace the model's tensors.
    storages: list[torch.UntypedStorage]
    is_reusable: bool  # False if it reads a copy of a tensor that is not contiguous


_native_models: WeakKeyDictionary[Dynamics, NativeModel] = WeakKeyDictionary()


def list_model_tensors(model: Dynamics) -> tuple[Tensor, ...]:
    """Those that the kernels read, with the weight first."""
    modules = get_submodules(model)
    net, scaling, calibration = modules["net"], modules["scaling"], modules["calibration"]
    # An entry is None if it is parametrized, or if a buffer was replaced by a Parameter.
    tensors = (
        get_parameters(net).get("weight"),
        *map(get_buffers(scaling).get, _SCALING_BUFFERS),
        *map(get_buffers(calibration).get, _NOISE_BUFFERS),
    )
    if "prior" in modules:
        tensors += (get_buffers(modules["prior"]).get("root"),)
    if not _PLAIN_TYPES.issuperset(map(type, tensors)) or not tensors[0].is_cpu:
        raise Declined
    return tensors


def get_native_model(model: Dynamics, tensors: tuple[Tensor, ...]) -> NativeModel:
    """`tensors` come from `list_model_tensors`."""
    modules = get_submodules(model)
    *settings, solver = _get_model_settings(model)
    fingerprint = (
        CPP.kernel,
        modules["net"].architecture,
        settings,
        dict(solver),
        _get_calibration_settings(modules["calibration"]),
        list(map(Tensor.data_ptr, tensors)),
        list(map(Tensor.is_contiguous, tensors)),
        list(map(_get_metadata, tensors)),
    )
    native_model = _native_models.get(model)
    if native_model is None or native_model.fingerprint != fingerprint or not native_model.is_reusable:
        native_model = _native_models[model] = _build_native_model(model, tensors, fingerprint)
    return native_model


def _build_native_model(model: Dynamics, tensors: tuple[Tensor, ...], fingerprint: tuple[Any, ...]) -> NativeModel:
    weight, center, scale, time_unit, gain, is_fitted, process_variance, measurement_variance, *prior_root = tensors
    architecture, structure, calibration = model.net.architecture, model.structure, model.calibration
    dtype, d, m, net_count = weight.dtype, model.state_dim, model.control_dim, len(weight)
    context_dim = architecture.n_inputs - d - m * (structure.control_history + 1)
    row_count, row_length = model.get_mean_coefficients().shape
    has_valid_sizes = row_length == (context_dim or net_count) and row_count in (1, 1 if context_dim else d)
    if dtype not in (torch.float32, torch.float64) or architecture.n_outputs != d or not has_valid_sizes:
        raise Declined
    storages: list[torch.UntypedStorage] = []

    def get_address(tensor: Tensor, expected_dtype: torch.dtype, *expected_shape: int) -> int:
        if not tensor.is_cpu or tensor.dtype is not expected_dtype or tensor.shape != expected_shape:
            raise Declined
        dense = make_dense(tensor)
        storages.append(dense.untyped_storage())
        return dense.data_ptr()

    module = CPP.kernel.launcher
    fields = {
        "physics": _convert_physics(model),
        "mix": MIX_CODES[model.mix],
        "is_double": dtype is torch.float64,
        "n_nets": net_count,
        "state_dim": d,
        "control_dim": m,
        "control_history": structure.control_history,
        "context_dim": context_dim,
        "coefficient_rows": row_count,
        "angles": model.scaling.angles,
        "free_dims": model.free_dims,
        "learned": structure.learned,
        "ignored": structure.ignored,
        "weight": get_address(weight, dtype, net_count, architecture.n_parameters),
        "gain": get_address(gain, dtype, d),
        "process_variance": get_address(process_variance, dtype, d),
        "measurement_variance": get_address(measurement_variance, dtype, d),
        "prior_root": get_address(prior_root[0], dtype, row_count, row_length, row_length) if prior_root else 0,
        "center": get_address(center, torch.float64, d + m),
        "scale": get_address(scale, torch.float64, d + m),
        "time_unit": get_address(time_unit, torch.float64),
        "is_fitted": get_address(is_fitted, torch.bool),
        "sample_interval": calibration.sample_interval,
        "step_tolerance": STEP_TOLERANCE,
    }

    def bind_solver(
        method: Any = "rk4", rtol: float = RTOL, atol: float = ATOL, max_steps: int = MAX_STEPS, **other_options: Any
    ) -> Any:
        if other_options:
            raise Declined
        tableau = get_tableau(method)
        control = validate_step_control(model.mix, 1, rtol, atol, max_steps) if tableau.error else None
        max_step = calibration.max_step if calibration.is_trained and control is None else inf
        descriptions = convert_descriptions(module, architecture.key, tableau.key, control)
        return module.ScaledModel(*descriptions, max_step=max_step, **fields)

    with_rk4 = bind_solver()
    with_solver = with_rk4 if model.solver == {"method": "rk4"} else bind_solver(**model.solver)
    is_reusable = all(make_dense(tensor) is tensor for tensor in tensors)
    return NativeModel(fingerprint, with_solver, with_rk4, dtype, (row_count, row_length), storages, is_reusable)


def _convert_physics(model: Dynamics) -> Any:
    physics, field = model.scaled_physics, VectorField(model.net.architecture, model.net.weight)
    if physics is None:
        return None
    reason = CPP.get_missing_feature_reason(field, Problem(get_tableau("rk4"), model.mix, (), physics=physics))
    if reason is not None or model.mix != "field" or physics.n_inputs != field.architecture.n_inputs:
        raise Declined
    return convert_physics(CPP.kernel.launcher, physics.key)


class Arguments:
    """Describes the arguments of one call, finds their batch shape, and keeps alive what the addresses point to."""

    __slots__ = ("batch", "keep_alive")

    def __init__(self) -> None:
        self.batch: tuple[int, ...] = ()
        self.keep_alive: list[Any] = []

    @staticmethod
    def to_tensor(value: Any) -> Tensor:
        if type(value) in _PLAIN_TYPES and not value.is_nested:
            return value
        if value is None or isinstance(value, Tensor):
            raise Declined
        try:
            return as_tensor("value", value)
        except TypeError:
            raise Declined from None

    def include_batch(self, tensor: Tensor, core_shape: tuple[int, ...]) -> None:
        """The last axes must be `core_shape`. The others, if there are any, broadcast with `batch`."""
        shape = tuple(tensor.shape)
        batch_ndim = len(shape) - len(core_shape)
        if batch_ndim < 0 or shape[batch_ndim:] != core_shape:
            raise Declined
        batch = shape[:batch_ndim]
        if not self.batch:
            self.batch = batch
        elif batch and batch != self.batch:
            pairs = list(zip(batch, self.batch, strict=False))
            if len(batch) != len(self.batch) or any(a != b and 1 not in (a, b) for a, b in pairs):
                raise Declined
            self.batch = tuple(b if a == 1 else a for a, b in pairs)

    def describe_tensor(self, tensor: Tensor, core_shape: tuple[int, ...]) -> InputArray:
        """For a tensor whose shape is known to broadcast to `(*batch, *core_shape)`."""
        sample_size, size = prod(core_shape), tensor.numel()
        if size == sample_size:
            return self.describe_rows(tensor, 0)
        if size != sample_size * prod(self.batch) and tensor.layout is torch.strided:
            tensor = tensor.expand(*self.batch, *core_shape)
        return self.describe_rows(tensor, sample_size)

    def describe_rows(self, tensor: Tensor, stride: int) -> InputArray:
        dtype = tensor.dtype
        if (dtype is not torch.float32 and dtype is not torch.float64) or not tensor.is_cpu:
            raise Declined
        if tensor.layout is not torch.strided:
            raise Declined
        tensor = make_dense(tensor)
        self.keep_alive.append(tensor)
        return tensor.data_ptr(), stride, dtype is torch.float64

    def describe_number(self, value: float) -> InputArray:
        number = ctypes.c_double(value)
        self.keep_alive.append(number)
        return ctypes.addressof(number), 0, True
