"""Several steps between two time points, equal or adaptive, as a fixed-step rollout on a finer grid.

Adaptive steps are chosen without gradients. The rollout on the accepted grid then has the usual backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import pure_torch_adaptive
from ..backends.pure_torch import Nets, as_basis, compute_stage_derivatives, get_widest_float, unbind_steps
from ..backends.transform_support import requires_gradient_at_any_level
from ..core._compat import count_derivative_transforms, enable_autograd_in_op, is_traced, is_transformed
from ..core.arguments import check_element_count
from ..core.operands import NO_SEEDS, Operands, Seeds
from ..core.problem import Grid, Problem, VectorField
from ..core.tableaus import EULER
from .autograd import OPERANDS_SCHEMA, disable_autocast, requires_gradient
from .schema import PROBLEM_SCHEMA, describe_problem, parse_problem

MAX_STEP_COUNT = 10**8  # of one sample, with its substeps

FixedIntegrator = Callable[[Nets, Problem, Operands], Tensor]
# Returns the states and, if there are seeds, their tangents.
Solver = Callable[[Problem, Operands, Seeds], Sequence[Tensor]]


def split_into_substeps(problem: Problem, operands: Operands, substeps: int) -> tuple[Problem, Operands]:
    if substeps == 1:
        return problem, operands
    x, dt, start, controls, coefficients = operands
    assert dt is not None
    if not torch.compiler.is_exporting() and problem.steps * substeps > MAX_STEP_COUNT:
        raise ValueError(
            f"substeps={substeps:,} for each of {problem.steps:,} intervals makes {problem.steps * substeps:,} steps, "
            f"and the limit is {MAX_STEP_COUNT:,}; pass fewer substeps"
        )
    control_size = 0 if controls is None else controls.numel()
    shape = (substeps, dt.numel() + control_size)
    check_element_count("the step sizes and controls of all substeps", shape, "pass fewer substeps", x)
    dt = dt / substeps
    if start is not None:
        start = (start[..., None] + dt[..., None] * torch.arange(substeps, dtype=x.dtype, device=x.device)).flatten(-2)
    controls = None if controls is None else controls.repeat_interleave(substeps, dim=-2)
    operands = Operands(x, dt.repeat_interleave(substeps, dim=-1), start, controls, coefficients)
    max_step = None if problem.max_step is None else problem.max_step / substeps
    steps, save_every = problem.steps * substeps, problem.save_every * substeps
    return problem._replace(steps=steps, save_every=save_every, max_step=max_step), operands


def repeat_control_seeds(seeds: Seeds, substeps: int) -> Seeds:
    if substeps <= 1 or seeds.controls is None or seeds.controls.shape[-3] == 1:
        return seeds
    return seeds._replace(controls=seeds.controls.repeat_interleave(substeps, dim=-3))


def integrate_adaptively(nets: Nets, problem: Problem, operands: Operands, integrate_fixed: FixedIntegrator) -> Tensor:
    """For backends that do not choose their own steps. As on the others, the values do not depend on grad mode."""
    assert problem.control is not None

    def replay(is_differentiated: bool) -> Tensor:
        def solve(fixed_problem: Problem, fixed_operands: Operands, _: Seeds) -> list[Tensor]:
            return [integrate_fixed(nets, fixed_problem, fixed_operands)]

        grid = choose_grid(nets, problem, operands, is_differentiated)
        return solve_on_adaptive_grid(solve, problem, operands, NO_SEEDS, grid)[0]

    with torch.no_grad(), disable_autocast(operands.x):
        if is_transformed() or (isinstance(nets, VectorField) and is_traced()):
            states = replay(False)
        else:
            states = pure_torch_adaptive.solve_adaptive(as_basis(nets), problem, operands, problem.control)
    if not _is_differentiated(nets, problem, operands):
        return states
    refined = replay(True)
    return states.detach() + (refined - refined.detach())


def _is_differentiated(nets: Nets, problem: Problem, operands: Operands) -> bool:
    if is_transformed():
        if torch.compiler.is_compiling() or count_derivative_transforms():
            return True
        if not isinstance(nets, VectorField):
            return torch.is_grad_enabled()
        return torch.is_grad_enabled() and any(map(requires_gradient_at_any_level, (nets.weight, *operands)))
    if isinstance(nets, VectorField):
        return requires_gradient((nets.weight, *operands))
    if not torch.is_grad_enabled() or requires_gradient(operands):
        return torch.is_grad_enabled()
    # Only an evaluation shows whether a callable has parameters that require grad.
    x = operands.x.expand(1, *problem.batch, -1)
    return compute_stage_derivatives(nets, EULER, x, *unbind_steps(problem, operands)[0])[0].requires_grad


def choose_grid(nets: Nets, problem: Problem, operands: Operands, is_differentiated: bool = True) -> Grid:
    """With `is_differentiated`, the steps are accurate for the solution's derivatives too."""
    if isinstance(nets, VectorField) and (is_traced() or is_transformed()):
        detached = [tensor if tensor is None else tensor.detach() for tensor in (nets.weight, *operands)]
        description = describe_problem("torch", nets.architecture, problem)
        return Grid(*choose_steps_op(*detached, is_differentiated, *description))
    return _choose_grid_eagerly(nets, problem, operands, is_differentiated)


def _choose_grid_eagerly(nets: Nets, problem: Problem, operands: Operands, is_differentiated: bool) -> Grid:
    assert problem.control is not None
    # The probe uses autograd, which cannot save tensors that were made in inference mode.
    with torch.inference_mode(False), torch.no_grad(), disable_autocast(operands.x):
        if isinstance(nets, VectorField):
            nets = nets._replace(weight=nets.weight.clone())
        if operands.coefficients is not None:
            operands = operands._replace(coefficients=operands.coefficients.clone())
        return pure_torch_adaptive.choose_steps(as_basis(nets), problem, operands, problem.control, is_differentiated)


def solve_on_adaptive_grid(
    solve: Solver, problem: Problem, operands: Operands, seeds: Seeds, grid: Grid
) -> list[Tensor]:
    steps = grid.intervals.shape[0]
    fixed_problem = problem._replace(tableau=problem.tableau.fixed, steps=steps, save_every=1, control=None)
    if seeds.controls is not None and seeds.controls.shape[-3] > 1:
        seeds = seeds._replace(controls=seeds.controls.index_select(-3, grid.intervals))
    results = solve(fixed_problem, _resample_operands(operands, grid), seeds)
    return [result.index_select(len(problem.batch), grid.ends[:: problem.save_every]) for result in results]


def _resample_operands(operands: Operands, grid: Grid) -> Operands:
    x, dt, start, controls, coefficients = operands
    assert dt is not None
    spans = dt.index_select(-1, grid.intervals)
    if start is not None:
        # Summed in float64 and within each interval, so that long rollouts lose nothing to rounding.
        fractions = grid.fractions.nan_to_num().to(get_widest_float(x.device))
        elapsed = fractions.cumsum(-1) - fractions
        elapsed_in_interval = elapsed - elapsed.index_select(-1, grid.ends.index_select(0, grid.intervals))
        start = start.index_select(-1, grid.intervals) + elapsed_in_interval.to(x.dtype) * spans
    controls = None if controls is None else controls.index_select(-2, grid.intervals)
    return Operands(x, grid.fractions * spans, start, controls, coefficients)


@torch.library.custom_op(
    "fe_fast::choose_steps",
    mutates_args=(),
    schema=f"({OPERANDS_SCHEMA}, bool is_differentiated, {PROBLEM_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
def choose_steps_op(weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    x, dt, start, controls, coefficients, is_differentiated, *description = arguments
    _, architecture, problem = parse_problem(description)
    operands = Operands(x, dt, start, controls, coefficients)
    with enable_autograd_in_op():
        return tuple(_choose_grid_eagerly(VectorField(architecture, weight), problem, operands, is_differentiated))


@choose_steps_op.register_fake
def _(weight: Tensor, x: Tensor, dt: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _start, _controls, _coefficients, _is_differentiated, *description = arguments
    steps = torch.library.get_ctx().new_dynamic_size(min=1)
    indices = [x.new_empty(size, dtype=torch.int64) for size in (steps, dt.shape[-1] + 1)]
    return x.new_empty((*parse_problem(description)[2].batch, steps)), *indices


@choose_steps_op.register_vmap
def _(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
    """Chooses each entry's steps, then pads them to one grid."""
    grids = []
    for entry in range(info.batch_size):
        entry_inputs = [
            tensor if dim is None else tensor.select(dim, entry)
            for tensor, dim in zip(arguments[:6], in_dims, strict=False)
        ]
        grids.append(Grid(*choose_steps_op(*entry_inputs, *arguments[6:])))
    counts = torch.stack([grid.ends.diff() for grid in grids]).amax(0)
    ends, intervals = torch.cat([counts.new_zeros(1), counts.cumsum(0)]), torch.repeat_interleave(counts)
    padded = []
    for grid in grids:
        indices = torch.arange(len(grid.intervals), device=ends.device) + (ends - grid.ends)[grid.intervals]
        zeros = grid.fractions.new_zeros((*grid.fractions.shape[:-1], len(intervals)))
        padded.append(zeros.index_copy(-1, indices, grid.fractions))
    return (torch.stack(padded), intervals, ends), (0, None, None)
