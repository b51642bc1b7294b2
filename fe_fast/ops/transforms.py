"""The one autograd Function through which torch.func and forward-mode gradients reach the kernels.

Plain eager calls never come here, because a Function that torch.func can follow takes longer than a small kernel.
`select_backend` has already sent to the torch backend whatever the rules do not cover.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..core._compat import (
    count_derivative_transforms,
    has_readable_storage,
    is_forward_mode,
    unwrap_if_expired,
    unwrap_transforms,
)

Tensors = Sequence[Any]  # each a Tensor or None
BatchDims = Sequence[int | None]  # of `vmap`, for each tensor


class KernelRules(ABC):
    """A kernel call without its tensors, and how it behaves under each transform."""

    def apply(self, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        return _KernelCall.apply(self, *tensors)

    @abstractmethod
    def run_kernel(self, *tensors: Any) -> Tensors:
        """On plain tensors, without gradients."""

    @abstractmethod
    def run_in_torch(self, *tensors: Any) -> Tensors:
        """The same on the torch backend. Outputs that have no derivative come last, and may be left out."""

    @abstractmethod
    def run_batched(self, size: int, dims: BatchDims, tensors: Tensors) -> tuple[Tensors, BatchDims]:
        """The outputs under `vmap`, and their batch dimensions."""

    def pull_back(self, tensors: Tensors, outputs: Tensors, needs_grad: Sequence[bool], grads: Tensors) -> Tensors:
        return pull_back_in_torch(self.run_in_torch, tensors, needs_grad, grads)

    def push_forward(self, tensors: Tensors, outputs: Tensors, tangents: Tensors) -> Tensors:
        raise NotImplementedError(f"{type(self).__name__} has no forward-mode rule")


class _KernelCall(torch.autograd.Function):
    @staticmethod
    def forward(rules: KernelRules, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(rules.run_kernel(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.rules, *tensors = inputs
        ctx.input_count = len(tensors)
        # torch.func may leave inference mode, and autograd cannot save the tensors that were made in it.
        tensors = [tensor.clone() if tensor is not None and tensor.is_inference() else tensor for tensor in tensors]
        ctx.save_for_backward(*tensors, *output)
        ctx.save_for_forward(*tensors, *output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needs_grad = list(map(unwrap_if_expired, ctx.saved_tensors)), ctx.needs_input_grad[1:]
        tensors, outputs = saved[: ctx.input_count], saved[ctx.input_count :]
        present = [unwrap_transforms(grad) for grad in grads if grad is not None]
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        if is_forward_mode() or count_derivative_transforms() > 1 or not all(map(has_readable_storage, present)):
            return None, *pull_back_in_torch(ctx.rules.run_in_torch, tensors, needs_grad, grads)
        return None, *ctx.rules.pull_back(tensors, outputs, needs_grad, grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return tuple(ctx.rules.push_forward(saved[: ctx.input_count], saved[ctx.input_count :], tangents))

    @staticmethod
    def vmap(info: Any, in_dims: BatchDims, rules: KernelRules, *tensors: Any) -> tuple[Any, Any]:
        outputs, dims = rules.run_batched(info.batch_size, in_dims[1:], tensors)
        return tuple(outputs), tuple(dims)


def pull_back_in_torch(
    function: Callable[..., Tensors], tensors: Tensors, needs_grad: Sequence[bool], grads: Tensors
) -> Tensors:
    """The gradients of `function(*tensors)`, in a form that any enclosing transform can follow."""

    def evaluate(*sources: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(sources)
        inputs = [
            next(remaining) if is_needed else tensor for tensor, is_needed in zip(tensors, needs_grad, strict=True)
        ]
        return tuple(output for output, grad in zip(function(*inputs), grads, strict=False) if grad is not None)

    sources = [tensor for tensor, is_needed in zip(tensors, needs_grad, strict=True) if is_needed]
    gradients = iter(torch.func.vjp(evaluate, *sources)[1](tuple(grad for grad in grads if grad is not None)))
    return [next(gradients) if is_needed else None for is_needed in needs_grad]


def fold_into_batch(
    tensor: Any, dim: int | None, core_ndim: int, batch: tuple[int, ...], may_share: bool = False
) -> Any:
    """The tensor with the leading axes `batch`, the first of which is that of `vmap`.

    With `may_share`, a tensor that is the same for all samples stays as it is.
    """
    if tensor is None:
        return None
    if dim is not None:
        tensor = tensor.movedim(dim, 0)
    leading_ndim = tensor.ndim - core_ndim
    if dim is None and may_share and prod(tensor.shape[:leading_ndim]) == 1:
        return tensor
    if dim is not None:
        tensor = tensor[(slice(None), *[None] * (len(batch) - leading_ndim))]
    return tensor.expand(*batch, *tensor.shape[tensor.ndim - core_ndim :])
