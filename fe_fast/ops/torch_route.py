"""Runs a validated integration on the torch backend, in full precision and with bounded memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import pure_torch, pure_torch_tangents
from ..backends.interface import Route
from ..backends.pure_torch import Nets
from ..core._compat import get_direct_apply, is_traced, is_transformed
from ..core.operands import INPUT_NAMES, NO_SEEDS, Operands, Seeds
from ..core.problem import Problem, Sensitivity, VectorField
from .autograd import disable_autocast, requires_gradient, run_torch_backward
from .subdivision import choose_grid, integrate_adaptively, solve_on_adaptive_grid

# A rollout whose autograd graph would take more bytes is cut into segments, which the backward pass recomputes.
GRAPH_BUDGET_ON_CPU, GRAPH_BUDGET_ON_GPU = 2**27, 2**31
_NODE_BYTES_PER_LAYER = 2**14  # autograd's own records of one layer at one stage, roughly


def integrate_in_torch(field: Nets, problem: Problem, operands: Operands) -> Tensor:
    if problem.control and problem.steps:
        return integrate_adaptively(field, problem, operands, integrate_in_torch)
    return _solve_fixed(field, problem, operands, NO_SEEDS)[0]


def integrate_tangents_in_torch(field: Nets, problem: Problem, operands: Operands, seeds: Seeds) -> Sequence[Tensor]:
    if problem.control and problem.steps:
        grid = choose_grid(field, problem, operands)
        return solve_on_adaptive_grid(partial(_solve_fixed, field), problem, operands, seeds, grid)
    return _solve_fixed(field, problem, operands, seeds)


def run_tangent_kernel(route: Route, call: Sensitivity) -> Sequence[Tensor]:
    """The torch backend chooses the adaptive steps for a kernel that runs one round at a time."""
    backend: Any = route.backend
    field, problem, operands, seeds = call
    if not (route.kernel.per_round and problem.control):
        return backend.integrate_tangents(route.kernel, call)

    def solve(*fixed_call: Any) -> Sequence[Tensor]:
        return backend.integrate_tangents(route.kernel, Sensitivity(field, *fixed_call))

    return solve_on_adaptive_grid(solve, problem, operands, seeds, choose_grid(field, problem, operands))


def split_inputs(tensors: Sequence[Any]) -> tuple[Tensor, Operands, Seeds]:
    """The weight, the operands and the seeds, from the flat arguments of a Function or an op."""
    weight, *operands = tensors[: len(INPUT_NAMES)]
    return weight, Operands(*operands), Seeds(*tensors[len(INPUT_NAMES) :])


def _solve_fixed(field: Nets, problem: Problem, operands: Operands, seeds: Seeds) -> Sequence[Tensor]:
    is_eager = not (is_traced() or is_transformed())
    if isinstance(field, VectorField) and is_eager and requires_gradient((field.weight, *operands, *seeds)):
        segment_steps = _count_segment_steps(field, problem, seeds)
        if segment_steps < problem.steps:
            return _solve_in_segments(field, problem, operands, seeds, segment_steps)
    return _solve_whole(field, problem, operands, seeds)


def _solve_whole(field: Nets, problem: Problem, operands: Operands, seeds: Seeds) -> Sequence[Tensor]:
    with disable_autocast(operands.x):
        if seeds.is_empty():
            return [pure_torch.integrate(field, problem, operands)]
        return pure_torch_tangents.integrate_tangents(field, problem, operands, seeds)


def _count_segment_steps(field: VectorField, problem: Problem, seeds: Seeds) -> int:
    architecture, weight = field
    rows = torch.Size(problem.batch).numel() * weight.shape[0] * (1 + 2 * seeds.get_tangent_count())
    activation_bytes = 2 * rows * sum(architecture.layer_sizes) * weight.element_size()
    node_count = len(architecture.layer_sizes) + len(architecture.features)
    if problem.physics is not None:
        node_count += len(problem.physics.nodes) // 4
    step_bytes = len(problem.tableau.b) * (activation_bytes + node_count * _NODE_BYTES_PER_LAYER)
    return max((GRAPH_BUDGET_ON_CPU if weight.is_cpu else GRAPH_BUDGET_ON_GPU) // step_bytes, 1)


def _solve_in_segments(
    field: VectorField, problem: Problem, operands: Operands, seeds: Seeds, segment_steps: int
) -> list[Tensor]:
    segment_count, time_axis = -(-problem.steps // segment_steps), len(problem.batch)

    def split_steps(tensor: Tensor | None, axis: int) -> Sequence[Any]:
        return (
            [tensor] * segment_count if tensor is None or tensor.shape[axis] == 1 else tensor.split(segment_steps, axis)
        )

    def solve_segment(segment_problem: Problem, *tensors: Any) -> Sequence[Tensor]:
        weight, segment_operands, segment_seeds = split_inputs(tensors)
        return _solve_whole(field._replace(weight=weight), segment_problem, segment_operands, segment_seeds)

    x, dt, start, controls, coefficients = operands
    x_seed = seeds.x
    segments: list[list[Tensor]] = []
    steps = split_steps(dt, -1), split_steps(start, -1), split_steps(controls, -2), split_steps(seeds.controls, -3)
    for segment_dt, segment_start, segment_controls, control_seed in zip(*steps, strict=True):
        solve = partial(solve_segment, problem._replace(steps=segment_dt.shape[-1], save_every=1))
        segment_operands = Operands(x, segment_dt, segment_start, segment_controls, coefficients)
        results = run_with_recomputation(
            field.weight, *segment_operands, x_seed, control_seed, seeds.coefficients, solve, solve
        )
        x = results[0].select(time_axis, -1)
        x_seed = None if seeds.is_empty() else results[1].select(time_axis, -1)
        first = 1 if segments else 0  # a later segment begins with the last state of the one before
        segments.append([result.narrow(time_axis, first, result.shape[time_axis] - first) for result in results])
    saved = (*[slice(None)] * time_axis, slice(None, None, problem.save_every))
    return [torch.cat(parts, time_axis)[saved].contiguous() for parts in zip(*segments, strict=True)]


class _Recompute(torch.autograd.Function):
    """Its arguments are tensors and two equal functions of them: one to run, and one that autograd can follow."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, run_forward, ctx.run_in_torch = arguments
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(run_forward(*tensors))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad[:-2]
        return *run_torch_backward(ctx.run_in_torch, ctx.saved_tensors, needs_grad, grad_outputs), None, None


run_with_recomputation: Callable[..., tuple[Tensor, ...]] = get_direct_apply(_Recompute)
