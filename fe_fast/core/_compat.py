"""Every use of torch's private API. tests/test_compat.py has a test for each, to run against a new torch."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

_HOOK_KINDS = ("forward", "forward_pre", "backward", "backward_pre")


def is_transformed() -> bool:
    """Whether a transform is active that can follow only torch's own operations."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def count_derivative_transforms() -> int:
    """How many levels of torch.func's `grad` and `jvp` are active. A plain forward-mode level counts as one."""
    kinds = [interpreter.key() for interpreter in torch._C._functorch.get_interpreter_stack() or ()]
    jvp_count = kinds.count(torch._C._functorch.TransformType.Jvp) or int(forward_ad._current_level >= 0)
    return jvp_count + kinds.count(torch._C._functorch.TransformType.Grad)


def is_forward_mode() -> bool:
    """Whether `torch.func.jvp` or a plain forward-mode level is active."""
    return forward_ad._current_level >= 0


def is_functionalized() -> bool:
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(interpreter.key() == torch._C._functorch.TransformType.Functionalize for interpreter in stack)


def is_traced() -> bool:
    """Whether kernels must be called as registered ops."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def unwrap_transforms(tensor: Tensor) -> Tensor:
    """The plain tensor inside one of torch.func, with the axes of every enclosing `vmap` in an unspecified order."""
    return get_transform_levels(tensor)[-1]


def get_transform_levels(tensor: Tensor) -> list[Tensor]:
    """The tensor, and each that torch.func has wrapped inside it. The last is a plain tensor."""
    levels = [tensor]
    while torch._C._functorch.is_functorch_wrapped_tensor(levels[-1]):
        levels.append(torch._C._functorch.get_unwrapped(levels[-1]))
    return levels


def unwrap_if_expired(tensor: Tensor | None) -> Tensor | None:
    """Removes the wrapper of a transform that has ended, as on the tensors that `torch.func.vjp` has saved."""
    return None if tensor is None else torch._C._functorch.unwrap_if_dead(tensor)


def is_batched(tensor: Tensor) -> bool:
    """Whether any enclosing `vmap` maps over the tensor."""
    return any(map(torch._C._functorch.is_batchedtensor, get_transform_levels(tensor)))


def get_tangent(tensor: Tensor | None) -> Tensor | None:
    """The tensor's tangent in the innermost forward-mode level, also from inside `vmap`."""
    if tensor is None or not is_forward_mode():
        return None
    unbatched = next(level for level in get_transform_levels(tensor) if not torch._C._functorch.is_batchedtensor(level))
    return forward_ad.unpack_dual(unbatched).tangent


def get_sequence_number() -> int:
    """Each autograd node that this thread creates from now on has at least this `get_node_number`."""
    return torch._C._autograd._get_sequence_nr()


def get_node_number(node: Any) -> int:
    return node._sequence_nr()


def is_gradient_used(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that flows into `node`.

    `torch.autograd.grad` and `backward(inputs=...)` skip the nodes that lead to none of their inputs.
    """
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # `node` belongs to a leaf that torch.autograd.grad returns, or no backward pass is running
        return True


def has_readable_storage(tensor: Tensor) -> bool:
    """False for the batched and the symbolic zero tensors that autograd can pass to a backward function."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def get_direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preparations for torch.func, under which no kernel runs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@contextmanager
def enable_autograd_in_op() -> Iterator[None]:
    """The dispatcher runs a registered op with autograd excluded, which `torch.enable_grad` alone does not undo."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def fill_empty_with_nan(is_enabled: bool = True) -> Iterator[None]:
    """Makes `torch.empty` return NaN. The public switch for deterministic mode would also import the compiler."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(is_enabled, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_enabled, warn_only=was_warn_only)


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates the flattened tensors in one differentiable call."""
    return _flatten_dense_tensors(tensors)


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source to its target. On a GPU, tensors of one dtype share a launch."""
    torch._foreach_copy_(targets, sources)


def get_parallel_for_address() -> int | None:
    """Of `torch_parallel_for`, the C entry point to torch's thread pool."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value


def get_cuda_device_index() -> int:
    """Like `torch.cuda.current_device`, for a process that has initialised CUDA, and faster."""
    return torch._C._cuda_getDevice()


def get_cuda_stream_handle(device_index: int) -> int:
    """Like `torch.cuda.current_stream(device_index).cuda_stream`, without building a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


# A module's live dictionaries. Attribute access takes ten times as long, because it first fails to find the name.
get_submodules, get_parameters, get_buffers = attrgetter("_modules"), attrgetter("_parameters"), attrgetter("_buffers")


def get_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """The module's live dictionaries of forward and backward hooks."""
    return [getattr(module, f"_{kind}_hooks") for kind in _HOOK_KINDS]


def get_global_hooks() -> list[dict[int, Any]]:
    """The live dictionaries of the hooks that apply to every module."""
    return [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in _HOOK_KINDS]
