"""Selects the backend and the kernel that run a call."""

import os
import threading
import warnings
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..core._compat import is_traced, is_transformed
from ..core.problem import Integration, Regression, Sensitivity, VectorField, get_input_and_field
from .cpp import CppBackend
from .gpu import TritonBackend
from .interface import CompiledBackend, Kernel, Route
from .pure_torch import TorchBackend
from .transform_support import PLAIN_TYPES, get_transform_reason

TORCH, CPP, TRITON = TorchBackend(), CppBackend(), TritonBackend()
BACKENDS = (TORCH, CPP, TRITON)
_COMPILED: dict[str, CompiledBackend] = {CPP.name: CPP, TRITON.name: TRITON}
_NAMES = ("auto", *(backend.name for backend in BACKENDS))

_TORCH_KERNEL = Kernel("torch")
# Under tracing, the registered op selects the kernel when it runs and knows the sizes.
REGISTERED_OP = Kernel("registered op")
# Under torch.func and forward-mode gradients, the op's rules select it once they have unwrapped the tensors.
TRANSFORM_RULES = Kernel("transform rules")
CALLABLE_REASON = "only a GroupedMLP can be fused, and the field is another callable"

Call = Integration | Sensitivity | Regression


class Dispatch(NamedTuple):
    """One entry of `trace_dispatch`."""

    op: str  # "evaluate", "increments", "rollout", "sensitivities" or "least_squares"
    backend: str
    kernel: str
    fallback_reason: str | None


def _validate_name(name: str, source: str) -> str:
    if name not in _NAMES:
        raise ValueError(f"{source} must be one of {list(_NAMES)}, got {name!r}")
    return name


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.backend_name = _DEFAULT_NAME
        self.traces: tuple[list[Dispatch], ...] = ()


_DEFAULT_NAME = _validate_name(os.environ.get("FE_FAST_BACKEND") or "auto", "FE_FAST_BACKEND")
_state = _ThreadState()
if CPP.unavailable_reason and _DEFAULT_NAME == "auto":
    warnings.warn(f"{CPP.unavailable_reason}. Until then the slower torch backend runs on the CPU.", stacklevel=2)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on "torch", "cpp" or "triton", raising where that cannot be done, or on "auto"."""
    previous, _state.backend_name = _state.backend_name, _validate_name(name, "backend")
    try:
        yield
    finally:
        _state.backend_name = previous


def get_backend_name() -> str:
    return _state.backend_name


@contextmanager
def trace_dispatch() -> Iterator[list[Dispatch]]:
    """Gives a list that gains each op's backend, kernel and fallback reason, for the ops that this thread calls."""
    calls: list[Dispatch] = []
    previous, _state.traces = _state.traces, (*_state.traces, calls)
    try:
        yield calls
    finally:
        _state.traces = previous


def get_selection_state() -> Hashable | None:
    """What `select_backend` depends on, apart from the call. None while each call must go through it."""
    if is_traced() or is_transformed() or _state.traces:
        return None
    return _state.backend_name, CPP.kernel, TRITON.get_selection_state()


def allows_cpp_shortcut() -> bool:
    """Whether a caller may run a C++ kernel on plain CPU tensors without going through `select_backend`."""
    if is_traced() or is_transformed() or _state.traces:
        return False
    return _state.backend_name in ("auto", CPP.name) and CPP.unavailable_reason is None


def select_backend(call: Call, tensors: Iterable[Tensor | None], fallback_reason: str | None = None) -> Route:
    """The route of a call with these tensors. A `fallback_reason` rules out every compiled backend."""
    name = _state.backend_name
    has_transform = is_transformed()
    if name != "torch" and fallback_reason is None:
        fallback_reason = get_transform_reason(call, tensors) if has_transform else _get_subclass_reason(tensors)
    if name == "torch" or fallback_reason is not None or not (has_transform or is_traced()):
        return select_route(name, call, fallback_reason)
    like, field = get_input_and_field(call)
    backend = _get_compiled_backend(name, like)
    fallback_reason = backend.get_unsupported_reason(like, field)
    if fallback_reason is not None or (has_transform and not isinstance(call, Regression) and call.is_empty()):
        return select_route(name, call, fallback_reason)
    return Route(backend, TRANSFORM_RULES if has_transform else REGISTERED_OP)


def select_route(name: str, call: Call, fallback_reason: str | None = None) -> Route:
    """For plain tensors, with `name` as in `use_backend`."""
    like, _ = get_input_and_field(call)
    if name == "torch":
        route = Route(TORCH, _TORCH_KERNEL)
    elif fallback_reason is not None:
        route = _fall_back(name, fallback_reason)
    elif like.numel() == 0 or (not isinstance(call, Regression) and call.is_empty()):
        route = Route(TORCH, _TORCH_KERNEL, "the call is empty")
    else:
        backend, allows_torch = _get_compiled_backend(name, like), name == "auto"
        if isinstance(call, Regression):
            kernel = backend.select_kernel(call, allows_torch)
        elif (reason := backend.get_missing_feature_reason(call.field, call.problem)) is not None:
            kernel = reason
        elif isinstance(call, Integration):
            kernel = backend.select_kernel(call, allows_torch)
        else:
            kernel = backend.select_tangent_kernel(call, allows_torch)
        route = _fall_back(name, kernel) if isinstance(kernel, str) else Route(backend, kernel)
    if not torch.compiler.is_compiling():
        for calls in _state.traces:
            calls.append(Dispatch(_get_op_name(call), route.backend.name, route.kernel.name, route.fallback_reason))
    return route


def supports_fusion(like: Tensor, field: VectorField, tensors: Iterable[Tensor | None]) -> bool:
    """Whether a compiled backend takes such a call. Like the call, this raises if a forced backend does not."""
    name = _state.backend_name
    if name == "torch" or is_transformed():
        return False
    reason = _get_subclass_reason(tensors) or _get_compiled_backend(name, like).get_unsupported_reason(like, field)
    return reason is None or _fall_back(name, reason).backend is not TORCH


def _get_compiled_backend(name: str, like: Tensor) -> CompiledBackend:
    if name == "auto":
        return TRITON if like.is_cuda else CPP
    return _COMPILED[name]


def _fall_back(name: str, reason: str) -> Route:
    if name != "auto":
        raise RuntimeError(f"the {name} backend cannot run this call: {reason}")
    return Route(TORCH, _TORCH_KERNEL, reason)


def _get_subclass_reason(tensors: Iterable[Tensor | None]) -> str | None:
    for tensor in tensors:
        if tensor is not None and type(tensor) not in PLAIN_TYPES and not is_traced():
            return f"kernels read plain tensors, and got a {type(tensor).__name__}"
    return None


def _get_op_name(call: Call) -> str:
    if isinstance(call, Regression):
        return "least_squares"
    if isinstance(call, Sensitivity):
        return "sensitivities"
    if call.problem.mix != "none":
        return "rollout"
    return "evaluate" if call.operands.dt is None else "increments"
