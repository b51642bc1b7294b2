"""A fixed-step rollout with tangents and one launch for each sum over the nets, which PyTorch computes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..core.operands import Operands, Seeds
from ..core.problem import Problem, Sensitivity
from ..core.tableaus import EULER, Tableau
from .pure_torch_tangents import integrate_duals

# Runs a problem of mix "none", and returns its result and tangents.
RoundKernel = Callable[[Problem, Operands, Seeds], tuple[Tensor, Tensor]]


def integrate_tangents_per_round(run_kernel: RoundKernel, call: Sensitivity) -> tuple[Tensor, Tensor]:
    """Dual tensors are as in `pure_torch_tangents`."""
    problem = call.problem

    def run_round(tableau: Tableau, operands: Operands, seeds: Seeds) -> Tensor:
        """The dual `[k, 1 + n, ..., d]`."""
        values, tangents = run_kernel(Problem(tableau, "none", problem.batch), operands, seeds)
        return torch.cat([values[..., None], tangents], dim=-1).movedim((-2, -1), (0, 1))

    def evaluate_nets(inputs: Tensor) -> Tensor:
        tangents = inputs[0, 1:]
        if call.operands.start is not None:  # the time input is a constant
            tangents = functional.pad(tangents[..., 1:], (1, 0))
        return run_round(EULER, Operands(inputs[0, 0]), Seeds(tangents.movedim(0, -1)))

    def compute_increments(x: Tensor, dt: Tensor, start: Tensor | None, control: Tensor | None) -> Tensor:
        start = None if start is None else start[..., 0]
        operands = Operands(x[0, 0], dt[..., 0], start, None if control is None else control[0])
        seeds = Seeds(x[0, 1:].movedim(0, -1), None if control is None else control[1:].movedim(0, -1))
        return run_round(problem.tableau, operands, seeds)

    return integrate_duals(evaluate_nets, compute_increments, problem, call.operands, call.seeds)
