"""The operand table: the tensors of an integration, under the names that Python, C++ and Triton all use."""

from typing import Any, NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    """Leading axes either are the problem's batch or hold one element. With mix "none" there is no axis of steps."""

    x: Tensor  # [..., d]
    dt: Tensor | None = None  # [..., steps]; None means 1
    start: Tensor | None = None  # [..., steps]: the time input as each step begins
    controls: Tensor | None = None  # [..., steps, m]
    coefficients: Tensor | None = None  # [..., q, k]


# The tensor arguments of the autograd Function and of the registered ops, in order.
INPUT_NAMES = ("weight", *Operands._fields)


class Seeds(NamedTuple):
    """The tangents of the operands of these names, along a last axis of n directions. None means zero.

    Leading axes are as in `Operands`. With mix "none" there is no axis of steps.
    """

    x: Tensor | None = None  # [..., d, n]
    controls: Tensor | None = None  # [..., steps or 1, m, n]
    coefficients: Tensor | None = None  # [..., q, k, n]

    def is_empty(self) -> bool:
        return self.x is None and self.controls is None and self.coefficients is None

    def get_tangent_count(self) -> int:
        for seed in self:
            if seed is not None:
                return seed.shape[-1]
        return 0


NO_SEEDS = Seeds()


class NeedsInputGrad(NamedTuple):
    """The inputs that kernels differentiate. Gradients of `dt` and `start` need the torch backend."""

    weight: bool = False
    x: bool = False
    controls: bool = False
    coefficients: bool = False


NO_GRADIENTS = NeedsInputGrad()


class Gradients(NamedTuple):
    """Each operand's gradient has the whole batch, also where the operand was broadcast."""

    weight: Tensor | None
    x: Tensor | None
    controls: Tensor | None
    coefficients: Tensor | None


def make_dense(tensor: Tensor | None) -> Any:
    """The tensor as kernels read it: contiguous, and without a pending negation."""
    if tensor is None or (tensor.is_contiguous() and not tensor.is_neg()):
        return tensor
    return tensor.contiguous().resolve_neg()
