"""How an integration, its tangents and its backward pass behave under torch.func and forward-mode gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..backends.selection import TORCH, select_route
from ..core.architecture import Architecture
from ..core.operands import INPUT_NAMES, NO_SEEDS, NeedsInputGrad, Operands, Seeds
from ..core.problem import Problem, Sensitivity, VectorField
from .autograd import disable_autocast
from .schema import describe_problem
from .torch_route import integrate_in_torch, integrate_tangents_in_torch, run_tangent_kernel, split_inputs
from .transforms import BatchDims, KernelRules, Tensors, fold_into_batch, pull_back_in_torch

# Many rows of a Jacobian come from tangents, if a sample's inputs have at most this many entries.
MAX_JACOBIAN_COLUMNS = 64


@dataclass(frozen=True)
class _Description:
    backend_name: str  # as in `use_backend`
    architecture: Architecture
    problem: Problem

    def _fold_inputs(self, size: int, dims: BatchDims, tensors: Tensors) -> tuple[Problem, list[Any]]:
        """`tensors` are the weight, which is not batched, the operands and perhaps the seeds."""
        batch, steps_ndim = (size, *self.problem.batch), int(self.problem.mix != "none")
        core_ndims = (1, steps_ndim, steps_ndim, steps_ndim + 1, 2, 2, steps_ndim + 2, 3)
        inputs = zip(tensors[1:], dims[1:], core_ndims, strict=False)
        folded = [fold_into_batch(tensor, dim, core_ndim, batch, may_share=True) for tensor, dim, core_ndim in inputs]
        return self.problem._replace(batch=batch), [tensors[0], *folded]


class IntegrationRules(_Description, KernelRules):
    """Maps the weight, the operands and the seeds to the result and, if there are seeds, its tangents.

    Without seeds, a call that has a backward pass must save every step.
    """

    def run_kernel(self, *tensors: Any) -> Tensors:
        weight, operands, seeds = split_inputs(tensors)
        if seeds.is_empty():
            description = describe_problem(self.backend_name, self.architecture, self.problem)
            return [torch.ops.fe_fast.integrate(weight, *operands, *description)]
        call = Sensitivity(VectorField(self.architecture, weight), self.problem, operands, seeds)
        route = select_route(self.backend_name, call)
        return self.run_in_torch(*tensors) if route.backend is TORCH else run_tangent_kernel(route, call)

    def run_in_torch(self, *tensors: Any) -> Tensors:
        weight, operands, seeds = split_inputs(tensors)
        field = VectorField(self.architecture, weight)
        if seeds.is_empty():
            return [integrate_in_torch(field, self.problem, operands)]
        return integrate_tangents_in_torch(field, self.problem, operands, seeds)

    def run_batched(self, size: int, dims: BatchDims, tensors: Tensors) -> tuple[Tensors, BatchDims]:
        input_count = len(INPUT_NAMES)
        if any(dim is not None for dim in dims[:input_count]):
            problem, folded = self._fold_inputs(size, dims, tensors)
            outputs = replace(self, problem=problem).apply(*folded)
            return outputs, [0] * len(outputs)
        # Only seeds are batched, as in `jacfwd`. They become more directions of one call.
        seeds = [
            _fold_into_directions(*pair, size) for pair in zip(tensors[input_count:], dims[input_count:], strict=True)
        ]
        result, tangents = self.apply(*tensors[:input_count], *seeds)
        direction_count = tangents.shape[-1] // max(size, 1)
        return [result, tangents.unflatten(-1, (size, direction_count))], [None, result.ndim]

    def push_forward(self, tensors: Tensors, outputs: Tensors, tangents: Tensors) -> Tensors:
        _, operand_tangents, _ = split_inputs(tangents)
        seeds = [getattr(operand_tangents, name) for name in Seeds._fields]
        seeds = [seed if seed is None else seed[..., None] for seed in seeds]
        return [self.apply(*tensors[: len(INPUT_NAMES)], *seeds)[1][..., 0]]

    def pull_back(self, tensors: Tensors, outputs: Tensors, needs_grad: Sequence[bool], grads: Tensors) -> Tensors:
        if len(outputs) > 1:
            return super().pull_back(tensors, outputs, needs_grad, grads)
        is_needed = dict(zip(INPUT_NAMES, needs_grad, strict=False))
        needs = NeedsInputGrad(*(is_needed[name] for name in NeedsInputGrad._fields))
        rules = _BackwardRules(self.backend_name, self.architecture, self.problem, needs)
        gradients = iter(rules.apply(grads[0], outputs[0].detach(), *tensors[: len(INPUT_NAMES)]))
        inputs = zip(tensors, needs_grad, strict=True)
        return [next(gradients).sum_to_size(tensor.shape) if is_needed else None for tensor, is_needed in inputs]


def _fold_into_directions(seed: Tensor | None, dim: int | None, size: int) -> Tensor | None:
    if seed is None:
        return None
    if dim is None:
        return seed[..., None, :].expand(*seed.shape[:-1], size, -1).flatten(-2)
    return seed.movedim(dim, -2).flatten(-2)


@dataclass(frozen=True)
class _BackwardRules(_Description, KernelRules):
    """Maps grad_output, the result, the weight and the operands to the needed `Gradients`."""

    needs: NeedsInputGrad

    def run_kernel(self, grad_output: Tensor, result: Tensor, *inputs: Any) -> Tensors:  # type: ignore[override]
        description = describe_problem(self.backend_name, self.architecture, self.problem)
        states = None if self.problem.mix == "none" else result
        return torch.ops.fe_fast.integrate_backward(grad_output, states, list(self.needs), *inputs, *description)

    def run_in_torch(self, grad_output: Tensor, _: Tensor, *inputs: Any) -> Tensors:  # type: ignore[override]
        weight, operands, _seeds = split_inputs(inputs)
        batch, shapes = self.problem.batch, self._get_core_shapes(operands)
        expanded = operands._replace(
            **{name: getattr(operands, name).expand(*batch, *shape) for name, shape in shapes.items()}
        )
        needs_grad = [getattr(self.needs, name, False) for name in INPUT_NAMES]
        function = IntegrationRules(self.backend_name, self.architecture, self.problem).run_in_torch
        gradients = pull_back_in_torch(function, (weight, *expanded), needs_grad, [grad_output])
        return [gradient for gradient in gradients if gradient is not None]

    def _get_core_shapes(self, operands: Operands) -> dict[str, tuple[int, ...]]:
        """One sample's shape, for each operand whose gradient is needed."""
        core_ndims = {"x": 1, "controls": 1 if self.problem.mix == "none" else 2, "coefficients": 2}
        needed = [name for name in core_ndims if getattr(self.needs, name)]
        return {name: tuple(getattr(operands, name).shape[-core_ndims[name] :]) for name in needed}

    def run_batched(self, size: int, dims: BatchDims, tensors: Tensors) -> tuple[Tensors, BatchDims]:
        out_dims = [0] * sum(self.needs)
        if self.needs.weight and size > 0:  # the kernels sum this gradient over their batch
            entries = [
                self.apply(
                    *(
                        tensor if dim is None else tensor.select(dim, entry)
                        for tensor, dim in zip(tensors, dims, strict=True)
                    )
                )
                for entry in range(size)
            ]
            return [torch.stack(gradients) for gradients in zip(*entries, strict=True)], out_dims
        if size > 1 and all(dim is None for dim in dims[1:]):
            gradients = self._multiply_by_jacobian(tensors[0].movedim(dims[0], 0), tensors[2:])
            if gradients is not None:
                return gradients, out_dims
        problem, inputs = self._fold_inputs(size, dims[2:], tensors[2:])
        results = [fold_into_batch(tensors[index], dims[index], 2, problem.batch) for index in (0, 1)]
        outputs = list(replace(self, problem=problem).apply(*results, *inputs))
        if self.needs.weight:
            outputs[0] = outputs[0].expand(0, -1, -1)
        return outputs, out_dims

    def _multiply_by_jacobian(self, grad_outputs: Tensor, inputs: Tensors) -> Tensors | None:
        """The gradients for many `grad_outputs` of one call, as in `jacrev`. None if tangents would take longer."""
        weight, operands, _ = split_inputs(inputs)
        shapes = self._get_core_shapes(operands)
        sizes = [prod(shape) for shape in shapes.values()]
        column_count = sum(sizes)
        # A backward pass evaluates the nets again, so it costs two passes through them.
        tangent_passes = 1 + min(column_count, self.architecture.n_outputs)
        if column_count > MAX_JACOBIAN_COLUMNS or tangent_passes >= 2 * grad_outputs.shape[0]:
            return None
        blocks = torch.eye(column_count, dtype=weight.dtype, device=weight.device).split(sizes)
        seeds = {name: block.unflatten(0, shape) for (name, shape), block in zip(shapes.items(), blocks, strict=True)}
        rules = IntegrationRules(self.backend_name, self.architecture, self.problem)
        jacobian = rules.apply(*inputs, *NO_SEEDS._replace(**seeds))[1].flatten(-3, -2)
        with disable_autocast(weight):
            gradients = (grad_outputs.flatten(-2).movedim(0, -2) @ jacobian).movedim(-2, 0)
        return [
            part.unflatten(-1, shape) for part, shape in zip(gradients.split(sizes, -1), shapes.values(), strict=True)
        ]
