"""Which calls can stay on the kernels under torch.func and forward-mode gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..core._compat import (
    count_derivative_transforms,
    get_tangent,
    get_transform_levels,
    has_readable_storage,
    is_batched,
    is_functionalized,
    is_traced,
)
from ..core.problem import Integration, Regression, Sensitivity

PLAIN_TYPES = (Tensor, nn.Parameter)


def requires_gradient_at_any_level(tensor: Tensor | None) -> bool:
    """A tensor of torch.func shows only whether the innermost transform needs its gradient."""
    return tensor is not None and any(level.requires_grad for level in get_transform_levels(tensor))


def _is_differentiated(tensor: Tensor | None) -> bool:
    return (torch.is_grad_enabled() and requires_gradient_at_any_level(tensor)) or get_tangent(tensor) is not None


def get_transform_reason(call: Integration | Sensitivity | Regression, tensors: Iterable[Tensor | None]) -> str | None:
    """Why the ops' rules do not cover this call under the active transforms."""
    if is_traced() or torch.jit.is_tracing() or is_functionalized():
        return "torch.jit.trace, functionalize and traced torch.func transforms need the torch backend"
    if count_derivative_transforms() + isinstance(call, Sensitivity) > 1:
        return "second derivatives need the torch backend"
    if isinstance(call, Regression):
        if _is_differentiated(call.weights):
            return "gradients of weights need the torch backend"
    elif is_batched(call.field.weight):
        return "vmap over the nets' weights needs the torch backend"
    elif get_tangent(call.field.weight) is not None:
        return "tangents of the nets' weights need the torch backend"
    elif _is_differentiated(call.operands.dt) or _is_differentiated(call.operands.start):
        return "gradients of times need the torch backend"
    for tensor in tensors:
        for part in (tensor, get_tangent(tensor)):
            plain = None if part is None else get_transform_levels(part)[-1]
            if plain is not None and (type(plain) not in PLAIN_TYPES or not has_readable_storage(plain)):
                return f"kernels read plain tensors, and got a {type(plain).__name__} that is not one"
    return None
