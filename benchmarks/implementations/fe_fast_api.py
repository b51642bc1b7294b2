"""fe_fast, through its public API."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

import fe_fast
from fe_fast.dropin import compute_coefficients_ls

from ..cases import ATOL, CONTINUITY_TERM, GROUP_SIZE, LEARNING_RATE, RIDGE_OF_MEAN, RIDGE_OF_SUM, RTOL, Case, Workload
from .graphs import capture_graph


def build_train_euler(case: Case) -> Workload:
    net, data = case.build_net(), case.data
    optimizer = torch.optim.Adam(net.parameters(), LEARNING_RATE, fused=True, capturable=case.device != "cpu")
    x = data.states[:, :-1].contiguous()
    delta_x = data.states.diff(dim=1)
    dt = data.dt.expand(case.batch, -1).contiguous()

    def run() -> tuple[Tensor]:
        features = fe_fast.increments(net, x, dt, method="euler")
        coefficients = fe_fast.least_squares(features, delta_x, RIDGE_OF_SUM, per_dim=True)
        predictions = (features * coefficients[:, None]).sum(-1)
        loss = mse_loss(predictions, delta_x) * case.batch
        net.zero_grad()
        loss.backward()
        optimizer.step()
        return (loss,)

    return run


def build_train_steps(case: Case) -> Workload:
    net, data = case.build_net(), case.data
    example_count = case.examples
    controls = data.u if case.m else None

    def run() -> tuple[Tensor, Tensor]:
        if case.shared_trunk:
            features = net(data.x).view(*data.x.shape, case.k)
        else:
            features = fe_fast.increments(net, data.x, data.dt, controls, time_input=case.time_input)
        examples, queries = features.split([example_count, case.points], dim=1)
        coefficients = fe_fast.least_squares(examples, data.delta_x[:, :example_count], RIDGE_OF_MEAN * example_count)
        predictions = coefficients @ queries.flatten(1, 2).mT
        loss = mse_loss(predictions.flatten(1), data.delta_x[:, example_count:].flatten(1))
        (gradient,) = torch.autograd.grad(loss, net.weight)
        grad_first_weights = net.architecture.split(gradient)[0][0]
        return loss, grad_first_weights

    return run


def build_adapt(case: Case) -> Workload:
    net, data = case.build_net(), case.data
    return lambda: (compute_coefficients_ls(net, data.states, data.dt),)


def _build_ode_solver(case: Case) -> Callable[[Tensor | None], Tensor]:
    net, data = case.build_net(), case.data
    options: dict[str, Any] = {"mix": case.mix, "time_input": case.time_input}
    return lambda controls: fe_fast.rollout(net, data.x0, data.times, data.coefficients, controls, **options)


def build_rollout(case: Case) -> Workload:
    solve_ode = _build_ode_solver(case)
    controls = case.data.controls if case.m else None
    return lambda: (solve_ode(controls),)


def build_plan(case: Case) -> Workload:
    solve_ode = _build_ode_solver(case)
    controls = case.data.controls.clone().requires_grad_()
    return lambda: torch.autograd.grad(solve_ode(controls).square().sum(), controls)


def build_shoot(case: Case) -> Workload:
    net, data = case.build_net(), case.data
    weight = net.weight

    def run() -> tuple[Tensor, Tensor]:
        loss, _ = fe_fast.multiple_shoot(
            net, data.states, data.times, GROUP_SIZE, CONTINUITY_TERM, rtol=RTOL, atol=ATOL
        )
        return loss, torch.autograd.grad(loss, weight)[0]

    return run


BUILDERS = {
    "train_euler": build_train_euler,
    "train_steps": build_train_steps,
    "adapt": build_adapt,
    "rollout": build_rollout,
    "plan": build_plan,
    "shoot": build_shoot,
}


def build_workload(case: Case) -> Workload:
    return BUILDERS[case.task](case)


def build_graphed_workload(case: Case) -> Workload:
    return capture_graph(build_workload(case))
