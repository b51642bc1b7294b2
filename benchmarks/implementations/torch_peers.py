"""Plain PyTorch: a loop over modules like the original code, or all nets in batched matmuls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ..cases import LEARNING_RATE, RIDGE_OF_MEAN, RIDGE_OF_SUM, Case, Workload
from .graphs import capture_graph

CPU_VARIANTS = ("loop", "bmm eager", "bmm compiled")
CUDA_VARIANTS = (*CPU_VARIANTS, "bmm graphed", "bmm compiled graphed")


class BasisNets:
    """The case's nets, as a list of modules for the "loop" variant and as stacked layers for the "bmm" variants."""

    def __init__(self, case: Case, variant: str) -> None:
        self.case = case
        self.variant = variant
        self.activation = getattr(torch, case.activation)
        net = case.build_net()
        requires_grad = net.weight.requires_grad
        self.modules = [module.requires_grad_(requires_grad) for module in net.to_modules()]
        layers = [(weight.mT, bias[:, None]) for weight, bias in net.layers() if bias is not None]
        self.layers = [
            [tensor.detach().contiguous().requires_grad_(requires_grad) for tensor in layer] for layer in layers
        ]

    def parameters(self) -> list[Tensor]:
        if self.variant == "loop":
            return [parameter for module in self.modules for parameter in module.parameters()]
        return [parameter for layer in self.layers for parameter in layer]

    def select_first_weights(self, gradients: tuple[Tensor, ...]) -> Tensor:
        """From the gradients of `parameters()`, returns those of the first weight matrices, `[k, outputs, inputs]`."""
        if self.variant == "loop":
            parameters_per_net = 2 * len(self.layers)
            return torch.stack(gradients[::parameters_per_net])
        return gradients[0].mT

    def forward_batched(self, x: Tensor) -> Tensor:
        x = x.expand(self.case.net_count, -1, -1)
        for index, (weight, bias) in enumerate(self.layers):
            if index > 0:
                x = self.activation(x)
            x = torch.baddbmm(bias, x, weight)
        return x

    def map_nets(self, function: Callable[[Callable[[Tensor], Tensor]], Tensor]) -> Tensor:
        """Returns `function(net)` for all nets, `[k, N, d]`. `net` maps `[..., N, inputs]` to `[..., N, d]`."""
        if self.variant == "loop":
            return torch.stack([function(module) for module in self.modules])
        return function(self.forward_batched)

    def maybe_compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if "compiled" not in self.variant:
            return function
        return torch.compile(function, dynamic=False)

    def maybe_capture(self, run: Workload) -> Workload:
        return capture_graph(run) if self.variant.endswith("graphed") else run


def compute_rk4_increment(case: Case, net: Callable[[Tensor], Tensor], x: Tensor, dt: Tensor, u: Tensor) -> Tensor:
    def field(t: Tensor, state: Tensor) -> Tensor:
        if not case.time_input and not case.m:
            return net(state)
        inputs = [t, state] if case.time_input else [state]
        if case.m:
            inputs.append(u)
        return net(torch.cat([tensor.expand(*state.shape[:-1], -1) for tensor in inputs], -1))

    half_dt = dt / 2
    k1 = field(torch.zeros_like(dt), x)
    k2 = field(half_dt, torch.addcmul(x, half_dt, k1))
    k3 = field(half_dt, torch.addcmul(x, half_dt, k2))
    k4 = field(dt, torch.addcmul(x, dt, k3))
    return dt / 6 * (k1 + k4 + 2 * (k2 + k3))


def solve_ridge(features: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """Returns the coefficients `[..., k]` for `features` `[..., k, N]` and `targets` `[..., N]`."""
    gram = features @ features.mT + ridge * torch.eye(features.shape[-2], dtype=features.dtype, device=features.device)
    return torch.linalg.solve_ex(gram, features @ targets[..., None]).result[..., 0]


def build_train_euler(case: Case, variant: str) -> Workload:
    nets, data = BasisNets(case, variant), case.data
    optimizer = torch.optim.Adam(nets.parameters(), LEARNING_RATE, fused=True, capturable=case.device != "cpu")
    x = data.states[:, :-1].contiguous()
    delta_x = data.states.diff(dim=1).mT.contiguous()

    @nets.maybe_compile
    def compute_loss(x: Tensor, delta_x: Tensor) -> Tensor:
        values = nets.map_nets(lambda net: net(x.flatten(0, 1))).view(case.k, *x.shape)
        features = values.permute(1, 3, 0, 2) * data.dt
        coefficients = solve_ridge(features, delta_x, RIDGE_OF_SUM)
        predictions = (coefficients[..., None] * features).sum(-2)
        return mse_loss(predictions, delta_x) * len(x)

    def sum_trajectory_losses(x: Tensor, delta_x: Tensor) -> Tensor:
        return sum(map(compute_loss, x.split(1), delta_x.split(1)))

    compute_batch_loss = sum_trajectory_losses if variant == "loop" else compute_loss

    def run() -> tuple[Tensor]:
        loss = compute_batch_loss(x, delta_x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return (loss,)

    return nets.maybe_capture(run)


def build_train_steps(case: Case, variant: str) -> Workload:
    nets, data = BasisNets(case, variant), case.data
    example_rows = case.examples * case.d
    x = data.x.flatten(0, 1)
    dt = data.dt.reshape(-1, 1)
    u = data.u.flatten(0, 1)
    delta_x = data.delta_x.flatten(1)

    @nets.maybe_compile
    def compute_loss() -> Tensor:
        if case.shared_trunk:
            features = nets.map_nets(lambda net: net(x)).view(case.batch, -1, case.k).mT
        else:
            increments = nets.map_nets(lambda net: compute_rk4_increment(case, net, x, dt, u))
            features = increments.view(case.k, case.batch, -1).transpose(0, 1)
        coefficients = solve_ridge(
            features[..., :example_rows], delta_x[:, :example_rows], RIDGE_OF_MEAN * case.examples
        )
        predictions = (coefficients[:, None] @ features[..., example_rows:])[:, 0]
        return mse_loss(predictions, delta_x[:, example_rows:])

    def run() -> tuple[Tensor, Tensor]:
        loss = compute_loss()
        gradients = torch.autograd.grad(loss, nets.parameters())
        return loss, nets.select_first_weights(gradients)

    return nets.maybe_capture(run)


def build_adapt(case: Case, variant: str) -> Workload:
    nets, data = BasisNets(case, variant), case.data

    @nets.maybe_compile
    def fit_coefficients(states: Tensor, dt: Tensor) -> tuple[Tensor]:
        features = nets.map_nets(lambda net: net(states[:-1])).permute(2, 0, 1) * dt
        return (solve_ridge(features, states.diff(dim=0).T, RIDGE_OF_SUM),)

    return nets.maybe_capture(lambda: fit_coefficients(data.states, data.dt))


def build_mixed_field(nets: BasisNets) -> Callable[[Tensor], Tensor]:
    coefficients = nets.case.data.coefficients.permute(2, 0, 1).contiguous()
    return lambda inputs: (coefficients * nets.map_nets(lambda net: net(inputs))).sum(0)


def _build_ode_solver(nets: BasisNets) -> Callable[[Tensor], Tensor]:
    case, data = nets.case, nets.case.data
    field = build_mixed_field(nets)
    coefficients = data.coefficients.permute(2, 0, 1).contiguous()

    @nets.maybe_compile
    def take_step(x: Tensor, dt: Tensor, u: Tensor) -> Tensor:
        if case.mix == "field":
            return x + compute_rk4_increment(case, field, x, dt, u)
        return x + (coefficients * nets.map_nets(lambda net: compute_rk4_increment(case, net, x, dt, u))).sum(0)

    def solve_ode(controls: Tensor) -> Tensor:
        states = [data.x0]
        for dt, u in zip(data.times.diff()[:, None, None], controls.unbind(1), strict=True):
            states.append(take_step(states[-1], dt, u))
        return torch.stack(states, dim=1)

    return solve_ode


def build_rollout(case: Case, variant: str) -> Workload:
    nets = BasisNets(case, variant)
    solve_ode = _build_ode_solver(nets)

    @torch.no_grad()
    def run() -> tuple[Tensor]:
        return (solve_ode(case.data.controls),)

    return nets.maybe_capture(run)


def build_plan(case: Case, variant: str) -> Workload:
    nets = BasisNets(case, variant)
    solve_ode = _build_ode_solver(nets)
    controls = case.data.controls.clone().requires_grad_()

    def run() -> tuple[Tensor, ...]:
        cost = solve_ode(controls).square().sum()
        return torch.autograd.grad(cost, controls)

    return nets.maybe_capture(run)


BUILDERS = {
    "train_euler": build_train_euler,
    "train_steps": build_train_steps,
    "adapt": build_adapt,
    "rollout": build_rollout,
    "plan": build_plan,
}
