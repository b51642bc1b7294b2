"""Runs a validated rollout that has a `max_step`, seeds or both.

A tracer cannot follow a number of steps that depends on the times. So it sees one registered op, which makes the eager
call when it runs. That op's backward pass is another op, which repeats the eager call under autograd.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.pure_torch import Nets
from ..backends.selection import get_backend_name, use_backend
from ..core._compat import enable_autograd_in_op, is_traced, is_transformed
from ..core.operands import INPUT_NAMES, NO_SEEDS, Operands, Seeds
from ..core.problem import Problem, VectorField
from .autograd import OPERANDS_SCHEMA, run_torch_backward
from .integration import integrate
from .schema import PROBLEM_SCHEMA, describe_problem, parse_problem
from .step_limit import solve_in_short_steps
from .tangents import integrate_tangents
from .torch_route import split_inputs

_TENSOR_COUNT = len(INPUT_NAMES) + len(Seeds._fields)


def solve(nets: Nets, problem: Problem, operands: Operands, seeds: Seeds = NO_SEEDS) -> Sequence[Tensor]:
    """The states and, if there are seeds, their tangents."""
    if isinstance(nets, VectorField) and is_traced() and not is_transformed():
        description = describe_problem(get_backend_name(), nets.architecture, problem)
        return solve_op(nets.weight, *operands, *seeds, *description)
    return _solve_eagerly(nets, problem, operands, seeds)


def _solve_eagerly(nets: Nets, problem: Problem, operands: Operands, seeds: Seeds) -> Sequence[Tensor]:
    if problem.max_step is not None:
        return solve_in_short_steps(partial(_solve_eagerly, nets), problem, operands, seeds)
    if seeds.is_empty():
        return [integrate(nets, problem, operands)]
    return integrate_tangents(nets, problem, operands, seeds)


def _solve_described(description: Sequence[Any], *tensors: Any) -> Sequence[Tensor]:
    backend_name, architecture, problem = parse_problem(description)
    weight, operands, seeds = split_inputs(tensors)
    with use_backend(backend_name):
        return _solve_eagerly(VectorField(architecture, weight), problem, operands, seeds)


_SCHEMA = f"{OPERANDS_SCHEMA}, Tensor? x_seed, Tensor? control_seed, Tensor? coefficient_seed, {PROBLEM_SCHEMA}"


@torch.library.custom_op("fe_fast::solve", mutates_args=(), schema=f"({_SCHEMA}) -> Tensor[]")
def solve_op(*arguments: Any) -> list[Tensor]:
    with torch.no_grad():
        results = _solve_described(arguments[_TENSOR_COUNT:], *arguments[:_TENSOR_COUNT])
    return [result.contiguous() for result in results]


@solve_op.register_fake
def _(*arguments: Any) -> list[Tensor]:
    weight, _, seeds = split_inputs(arguments[:_TENSOR_COUNT])
    _, architecture, problem = parse_problem(arguments[_TENSOR_COUNT:])
    shape = problem.get_result_shape(architecture.n_outputs, weight.shape[0])
    shapes = [shape] if seeds.is_empty() else [shape, (*shape, seeds.get_tangent_count())]
    return [weight.new_empty(shape) for shape in shapes]


@torch.library.custom_op(
    "fe_fast::solve_backward",
    mutates_args=(),
    schema=f"(Tensor[] grad_outputs, bool[] needs_grad, {_SCHEMA}) -> Tensor[]",
)
def solve_backward_op(grad_outputs: list[Tensor], needs_grad: list[bool], *arguments: Any) -> list[Tensor]:
    tensors, description = arguments[:_TENSOR_COUNT], arguments[_TENSOR_COUNT:]
    with enable_autograd_in_op():
        inputs = [
            tensor if tensor is None else tensor.detach().requires_grad_(is_needed)
            for tensor, is_needed in zip(tensors, needs_grad, strict=True)
        ]
        with torch.no_grad():
            gradients = run_torch_backward(partial(_solve_described, description), inputs, needs_grad, grad_outputs)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients if gradient is not None]


@solve_backward_op.register_fake
def _(grad_outputs: list[Tensor], needs_grad: list[bool], *arguments: Any) -> list[Tensor]:
    return [
        tensor.new_empty(tensor.shape) for tensor, is_needed in zip(arguments, needs_grad, strict=False) if is_needed
    ]


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.description = inputs[_TENSOR_COUNT:]
    ctx.save_for_backward(*inputs[:_TENSOR_COUNT])


def _run_backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    tensors, needs_grad = ctx.saved_tensors, list(ctx.needs_input_grad[:_TENSOR_COUNT])
    if is_traced() and not torch.is_grad_enabled():
        outputs = iter(solve_backward_op(grad_outputs, needs_grad, *tensors, *ctx.description))
        gradients = [next(outputs) if is_needed else None for is_needed in needs_grad]
    else:
        gradients = run_torch_backward(partial(_solve_described, ctx.description), tensors, needs_grad, grad_outputs)
    return *gradients, *[None] * len(ctx.description)


solve_op.register_autograd(_run_backward, setup_context=_save_context)
