"""A planner on a user's batched module at the sizes of the `mpc` workload, before and after `accelerate`."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fe_fast
from tests.foreign import BatchedBasis

from .cases import CASES


def build_planner_jobs() -> Iterator[tuple[str, Callable[[], Any], Callable[[], Any]]]:
    """Yields each job's name, and the job on the original and on the accelerated module. Neither is frozen."""
    case = CASES["mpc"]
    data = case.data
    controls = data.controls.clone().requires_grad_()
    torch.manual_seed(0)
    original = BatchedBasis(case.sizes, case.k)
    accelerated = fe_fast.accelerate(deepcopy(original), example=(data.x0, controls[:, 0]))

    def compute_cost(basis: nn.Module) -> Tensor:
        states = [data.x0]
        for control in controls.unbind(1):
            states.append(states[-1] + basis(states[-1], control) @ data.coefficients.flatten())
        return torch.stack(states).square().sum()

    jobs: dict[str, Callable[..., Any]] = {
        f"{case.steps} steps of {case.batch} trajectories": torch.no_grad()(compute_cost),
        "their gradient to the controls": lambda basis: torch.autograd.grad(compute_cost(basis), controls),
    }
    for name, job in jobs.items():
        yield f"batched module: {name}", partial(job, original), partial(job, accelerated)
