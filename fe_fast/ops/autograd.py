"""What the autograd Functions of all ops share."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..core._compat import has_readable_storage, is_traced, is_transformed
from .validation import is_autocast

OPERANDS_SCHEMA = "Tensor weight, Tensor x, Tensor? dt, Tensor? start, Tensor? controls, Tensor? coefficients"


def requires_gradient(tensors: Iterable[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def disable_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """Integration and normal equations lose too much in half precision, so every backend keeps the tensors' dtype."""
    return torch.autocast(like.device.type, enabled=False) if is_autocast(like) else nullcontext()


def needs_torch_backward(grad_output: Tensor) -> bool:
    """Whether this backward pass is itself differentiated or batched, which kernels cannot follow."""
    if torch.is_grad_enabled() or is_transformed():
        return True
    return not is_traced() and not has_readable_storage(grad_output)


def run_torch_backward(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needs_grad: Sequence[bool],
    grad_outputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Runs `function` again in the torch backend, and differentiates that."""
    create_graph = torch.is_grad_enabled()
    assert inputs[0] is not None
    with torch.enable_grad(), disable_autocast(inputs[0]):
        # One input may be computed from another. Aliases keep that path, which autograd adds itself, out of these.
        aliases = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        outputs, output_gradients = [], []
        for output, grad_output in zip(function(*aliases), grad_outputs, strict=True):
            if grad_output is not None and output.requires_grad:
                outputs.append(output)
                output_gradients.append(grad_output)
        sources = [
            alias for alias, is_needed in zip(aliases, needs_grad, strict=True) if is_needed and alias is not None
        ]
        options = {"create_graph": create_graph, "materialize_grads": True}
        gradients = iter(torch.autograd.grad(outputs, sources, output_gradients, **options))
    return [next(gradients) if is_needed else None for is_needed in needs_grad]
