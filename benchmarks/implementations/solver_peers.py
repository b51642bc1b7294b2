"""PyTorch's ODE solver libraries."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..cases import ATOL, CONTINUITY_TERM, GROUP_SIZE, RTOL, Case, Workload
from .torch_peers import BasisNets, build_mixed_field

Field = Callable[[Tensor, Tensor], Tensor]
# Takes `(field, x0, times)`, and returns a function that solves for the states, `[groups, GROUP_SIZE, d]`.
SolverBuilder = Callable[[Field, Tensor, Tensor], Callable[[], Tensor]]


def build_torchdiffeq_rollout(case: Case) -> Workload:
    from torchdiffeq import odeint

    field = build_mixed_field(BasisNets(case, "bmm eager"))
    data = case.data

    @torch.no_grad()
    def run() -> tuple[Tensor]:
        states = odeint(lambda t, x: field(x), data.x0, data.times, method="rk4")
        return (states.transpose(0, 1),)

    return run


def batch_shooting_groups(case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """Pads the groups into one batch. Returns their states, a mask that is 0 on padding, and their shared time grid."""
    states, times = case.data.states, case.data.times
    point_count = len(states)
    group_starts = torch.arange(0, point_count - 1, GROUP_SIZE - 1)
    indices = group_starts[:, None] + torch.arange(GROUP_SIZE)
    group_states = states[indices.clamp(max=point_count - 1)]
    mask = (indices < point_count)[..., None].to(states)
    return group_states, mask, times[:GROUP_SIZE]


def _build_shoot(case: Case, build_solver: SolverBuilder) -> Workload:
    net = case.build_net().to_modules()[0][1:]  # without the input map, which the field applies as x**3
    targets, mask, times = batch_shooting_groups(case)
    solve_ode = build_solver(lambda t, x: net(x**3), targets[:, 0], times)

    def run() -> tuple[Tensor, Tensor]:
        errors = solve_ode() - targets
        loss = (mask * errors.square()).sum() + CONTINUITY_TERM * errors[:-1, -1].abs().sum()
        gradients = torch.autograd.grad(loss, list(net.parameters()))
        return loss, gradients[0].flatten()

    return run


def build_torchdiffeq_shoot(case: Case) -> Workload:
    from torchdiffeq import odeint

    def build_solver(field: Field, x0: Tensor, times: Tensor) -> Callable[[], Tensor]:
        return lambda: odeint(field, x0, times, rtol=RTOL, atol=ATOL).transpose(0, 1)

    return _build_shoot(case, build_solver)


def build_torchode_shoot(case: Case) -> Workload:
    import torchode

    def build_solver(field: Field, x0: Tensor, times: Tensor) -> Callable[[], Tensor]:
        term = torchode.ODETerm(field)
        controller = torchode.IntegralController(atol=ATOL, rtol=RTOL, term=term)
        solver = torchode.AutoDiffAdjoint(
            torchode.Tsit5(term=term), controller, backprop_through_step_size_control=False
        )
        problem = torchode.InitialValueProblem(y0=x0, t_eval=times.expand(len(x0), -1))
        return lambda: solver.solve(problem, dt0=times[1].expand(len(x0))).ys

    return _build_shoot(case, build_solver)


# By task, then by package name.
BUILDERS = {
    "rollout": {"torchdiffeq": build_torchdiffeq_rollout},
    "shoot": {"torchdiffeq": build_torchdiffeq_shoot, "torchode": build_torchode_shoot},
}
