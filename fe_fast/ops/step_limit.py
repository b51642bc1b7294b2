"""`max_step`: each sample crosses each interval in ceil(|dt| / max_step) equal steps.

The result is a rollout on a finer grid, which every backend can run. The size of that grid depends on the values of
the times, so this is the one part of an op that reads values, and on a GPU waits for them.
"""

from collections.abc import Sequence
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor

from ..backends.pure_torch import get_widest_float
from ..core._compat import is_traced, is_transformed, unwrap_transforms
from ..core.arguments import check_element_count
from ..core.operands import Operands, Seeds
from ..core.problem import Problem
from .subdivision import Solver, repeat_control_seeds, split_into_substeps

# In units of max_step. It covers the rounding of float32 times up to several thousand steps from 0.
STEP_TOLERANCE = 1e-3
MAX_ADDED_STEPS = 10**6  # for each sample
_MAX_LISTED_INTERVALS = 16  # up to here, Python finds the longest interval faster than torch
# Samples with similar step counts run together if one grid for all would waste more steps than this.
_MAX_PADDING_ON_CPU, _MAX_PADDING_ON_GPU = 256, 2**20


def _has_readable_values(tensor: Tensor) -> bool:
    return tensor.is_cpu or not (tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def find_common_step_count(dt: Tensor, max_step: float) -> int | None:
    """The number of steps, if all intervals are known to take the same. The call then needs only `substeps`."""
    if is_traced() or is_transformed() or not _has_readable_values(dt):
        return None
    interval_count = dt.numel()
    if interval_count == 0:
        return 1
    is_listed = interval_count <= _MAX_LISTED_INTERVALS
    values = (dt if dt.ndim == 1 else dt.flatten()).tolist() if is_listed else [part.item() for part in dt.aminmax()]
    longest = max(map(abs, values))
    ratio = longest / max_step - STEP_TOLERANCE
    if ratio <= 1:
        return 1
    if not ratio * dt.shape[-1] <= MAX_ADDED_STEPS:
        return None
    shortest = min(map(abs, values)) if is_listed else dt.abs().min().item()
    return ceil(ratio) if ceil(shortest / max_step - STEP_TOLERANCE) == ceil(ratio) else None


def solve_in_short_steps(solve: Solver, problem: Problem, operands: Operands, seeds: Seeds) -> Sequence[Tensor]:
    """Applies `problem.max_step`. `solve` gets problems without one."""
    dt, max_step, problem = operands.dt, problem.max_step, problem._replace(max_step=None)
    assert dt is not None and max_step is not None
    if dt.numel() == 0:
        return solve(problem, operands, seeds)
    ratios = dt.detach().abs().to(get_widest_float(dt.device)) / max_step
    counts = torch.where(dt.isfinite(), (ratios - STEP_TOLERANCE).ceil().clamp(min=1), 1)
    if not _has_readable_values(dt):
        # A CUDA graph has a fixed number of steps. An interval that needs more gives NaN, not an inaccurate result.
        return solve(problem, operands._replace(dt=torch.where(counts > 1, torch.nan, dt)), seeds)

    all_counts = unwrap_transforms(counts)
    max_total = unwrap_transforms(counts.sum(-1)).max()
    min_count, max_count, step_count = torch.stack([*all_counts.aminmax(), max_total]).tolist()
    if step_count - problem.steps > MAX_ADDED_STEPS:
        raise ValueError(
            f"max_step={max_step:.6g} splits a sample's {problem.steps:,} intervals into {step_count:,.0f} steps, and "
            f"the limit is {MAX_ADDED_STEPS:,} added steps. The longest interval is about {max_count * max_step:.6g}; "
            "the times are probably in another unit than max_step, such as milliseconds instead of seconds"
        )
    if min_count == max_count and not torch.jit.is_tracing():
        substeps = int(max_count)
        return solve(*split_into_substeps(problem, operands, substeps), repeat_control_seeds(seeds, substeps))

    batch = problem.batch
    operands = Operands(*map(_flatten_batch, operands, (1, 1, 1, 2, 2)))
    seeds = Seeds(*map(_flatten_batch, seeds, (2, 3, 3)))
    problem, counts = problem._replace(batch=(prod(batch),)), _flatten_batch(counts.long(), 1)
    results: Sequence[Tensor]
    if len(counts) > 1 and not is_transformed() and _is_padding_excessive(counts, int(step_count)):
        results = _solve_in_groups(solve, problem, operands, seeds, counts)
    else:
        results = _solve_on_grid(solve, problem, operands, seeds, counts, int(step_count))
    return [result.reshape(*batch, *result.shape[1:]) for result in results]


def _flatten_batch(tensor: Any, core_ndim: int) -> Any:
    """The tensor with one leading axis, which is the whole batch or has size 1."""
    if tensor is None:
        return None
    return tensor.reshape(prod(tensor.shape[:-core_ndim]), *tensor.shape[-core_ndim:])


def _is_padding_excessive(counts: Tensor, step_count: int) -> bool:
    needed_steps = int(counts.sum())
    padding = len(counts) * step_count - needed_steps
    return padding > needed_steps // 2 + (_MAX_PADDING_ON_CPU if counts.is_cpu else _MAX_PADDING_ON_GPU)


def _solve_in_groups(solve: Solver, problem: Problem, operands: Operands, seeds: Seeds, counts: Tensor) -> list[Tensor]:
    """Runs samples together whose numbers of steps are within a factor of 2."""
    totals, order = counts.sum(-1).sort(stable=True)
    group_sizes = (totals / problem.steps).log2().ceil().unique_consecutive(return_counts=True)[1].tolist()
    group_results = []
    for samples, group_totals in zip(order.split(group_sizes), totals.split(group_sizes), strict=True):
        group_problem = problem._replace(batch=(len(samples),))
        inputs = Operands(*_select_samples(operands, samples)), Seeds(*_select_samples(seeds, samples))
        group_results.append(_solve_on_grid(solve, group_problem, *inputs, counts[samples], int(group_totals[-1])))
    inverse_order = order.argsort()
    return [torch.cat(parts).index_select(0, inverse_order) for parts in zip(*group_results, strict=True)]


def _select_samples(tensors: Sequence[Tensor | None], samples: Tensor) -> list[Any]:
    return [tensor if tensor is None or len(tensor) == 1 else tensor.index_select(0, samples) for tensor in tensors]


def _gather_steps(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[sample, indices[sample]]`, where either may have one sample for all."""
    if indices.shape[0] == 1:
        return tensor.index_select(1, indices[0])
    sample_count, core_shape = indices.shape[0], tensor.shape[2:]
    expanded = indices.reshape(*indices.shape, *[1] * len(core_shape)).expand(-1, -1, *core_shape)
    return tensor.expand(sample_count, *tensor.shape[1:]).gather(1, expanded)


def _solve_on_grid(
    solve: Solver, problem: Problem, operands: Operands, seeds: Seeds, counts: Tensor, step_count: int
) -> Sequence[Tensor]:
    """A sample with fewer than `step_count` steps begins with steps of length 0.

    Those evaluate the field only where its first real step does, so they cannot bring in a NaN or an infinity.
    """
    x, dt, start, controls, coefficients = operands
    assert dt is not None
    shape = (*problem.batch, step_count, x.shape[-1])
    check_element_count("the states at all steps", shape, "check that the times and max_step are in the same unit", x)
    padding = step_count - counts.sum(-1, keepdim=True)
    ends = (counts.cumsum(-1) + padding).clamp(min=1)  # the number of steps up to the end of each interval
    step_indices = torch.arange(step_count, device=dt.device)
    is_boundary = ends.new_zeros((ends.shape[0], step_count)).scatter_add(1, ends[:, :-1], torch.ones_like(ends))
    intervals = is_boundary.cumsum(1)
    indices_in_interval = step_indices - _gather_steps(ends - counts, intervals)  # negative in the padding

    dt = torch.where(indices_in_interval < 0, 0, _gather_steps(dt / counts, intervals))
    if torch.jit.is_tracing():  # a later call may need more steps than were traced
        dt = torch.where(padding < 0, torch.nan, dt)
    if start is not None:
        start = _gather_steps(start, intervals) + indices_in_interval * dt
    if controls is not None:
        controls = _gather_steps(controls, intervals)
    if seeds.controls is not None and seeds.controls.shape[1] > 1:
        seeds = seeds._replace(controls=_gather_steps(seeds.controls, intervals))

    operands = Operands(x, dt, start, controls, coefficients)
    if problem.save_every == problem.steps:
        return solve(problem._replace(steps=step_count, save_every=step_count), operands, seeds)
    results = solve(problem._replace(steps=step_count, save_every=1), operands, seeds)
    saved = torch.cat([torch.zeros_like(padding), ends], dim=-1)[:, :: problem.save_every]
    return [_gather_steps(result, saved) for result in results]
