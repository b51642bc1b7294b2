"""How least squares and its backward pass behave under torch.func and forward-mode gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends import pure_torch
from ..core.problem import Regression
from .autograd import disable_autocast
from .transforms import BatchDims, KernelRules, Tensors, fold_into_batch, pull_back_in_torch


def backpropagate_gram(regression: Regression, grad_output: Tensor) -> Tensor:
    """The features' gradient through the Gram matrix: W G (grad_output + its transpose)."""
    features, _, weights, per_dim = regression
    if weights is not None:
        weights = weights[..., None, None]
        features = torch.where(weights == 0, 0, weights * features)
    symmetric = grad_output + grad_output.mT
    with disable_autocast(features):
        if per_dim:
            return (features.transpose(-3, -2) @ symmetric).transpose(-3, -2)
        return (features.flatten(-3, -2) @ symmetric[..., 0, :, :]).unflatten(-2, features.shape[-3:-1])


def _fold_all(size: int, dims: BatchDims, tensors: Tensors, core_ndims: Sequence[int]) -> list[Any]:
    """The first tensor is the features."""
    features = tensors[0] if dims[0] is None else tensors[0].movedim(dims[0], 0)
    batch = (size, *features.shape[int(dims[0] is not None) : -3])
    return [fold_into_batch(*parts, batch) for parts in zip(tensors, dims, core_ndims, strict=True)]


@dataclass(frozen=True)
class _Description:
    per_dim: bool
    ridge: float
    backend_name: str  # as in `use_backend`


class LeastSquaresRules(_Description, KernelRules):
    """Maps the features, the targets and the weights to the coefficients, the Gram matrices and the factors."""

    def run_kernel(self, *tensors: Any) -> Tensors:
        return torch.ops.fe_fast.least_squares(*tensors, self.per_dim, self.ridge, self.backend_name)

    def run_in_torch(self, features: Tensor, targets: Tensor, weights: Tensor | None) -> Tensors:  # type: ignore[override]
        with disable_autocast(features):
            return pure_torch.least_squares(Regression(features, targets, weights, self.per_dim), self.ridge)

    def run_batched(self, size: int, dims: BatchDims, tensors: Tensors) -> tuple[Tensors, BatchDims]:
        return self.apply(*_fold_all(size, dims, tensors, (3, 2, 1))), (0, 0, 0)

    def push_forward(self, tensors: Tensors, outputs: Tensors, tangents: Tensors) -> Tensors:
        features, targets, weights = tensors
        feature_tangents, target_tangents, _ = tangents
        _, gram, factors = outputs
        if feature_tangents is None:  # the coefficients are linear in the targets
            return self.apply(features, target_tangents, weights)[0], torch.zeros_like(gram), torch.zeros_like(factors)
        if target_tangents is None:
            target_tangents = torch.zeros_like(targets)
        regression = Regression(features, targets, weights, self.per_dim)
        with disable_autocast(features):
            results = pure_torch.compute_least_squares_tangents(
                regression, self.ridge, feature_tangents, target_tangents
            )
        return *results, torch.zeros_like(factors)

    def pull_back(self, tensors: Tensors, outputs: Tensors, needs_grad: Sequence[bool], grads: Tensors) -> Tensors:
        features, targets, weights = tensors
        grad_output, grad_gram, _ = grads
        grad_features = grad_targets = None
        if grad_output is not None:
            rules = _BackwardRules(self.per_dim, self.ridge, self.backend_name)
            grad_features, grad_targets = rules.apply(*tensors, grad_output, outputs[2].detach())
        if grad_gram is not None:
            through_gram = backpropagate_gram(Regression(features, targets, weights, self.per_dim), grad_gram)
            grad_features = through_gram if grad_features is None else grad_features + through_gram
        return grad_features if needs_grad[0] else None, grad_targets if needs_grad[1] else None, None


class _BackwardRules(_Description, KernelRules):
    """Maps the features, targets, weights, grad_output and factors to the gradients of the first two."""

    def run_kernel(self, *tensors: Any) -> Tensors:
        *regression, grad_output, factors = tensors
        options = self.per_dim, self.ridge, self.backend_name
        return torch.ops.fe_fast.least_squares_backward(grad_output, factors, *regression, *options)

    def run_in_torch(self, *tensors: Any) -> Tensors:
        *regression, grad_output, _ = tensors
        function = LeastSquaresRules(self.per_dim, self.ridge, self.backend_name).run_in_torch
        return pull_back_in_torch(function, regression, (True, True, False), (grad_output, None))[:2]

    def run_batched(self, size: int, dims: BatchDims, tensors: Tensors) -> tuple[Tensors, BatchDims]:
        return self.apply(*_fold_all(size, dims, tensors, (3, 2, 1, 2, 3))), (0, 0)
