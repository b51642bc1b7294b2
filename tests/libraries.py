"""Third-party libraries at the sizes of their Van der Pol examples, for the tests and the benchmarks."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import fe_fast
from fe_fast.demos.systems import van_der_pol

DT = 0.05
UNUSED_DEPENDENCIES = {
    "FunctionEncoder": ["torchvision", "torchvision.transforms"],
    "neuromancer": ["torchsde", "torchdiffeq"],
}


class Example(NamedTuple):
    """`train` takes one optimizer step and returns its loss. `fit` and `predict` call the library's methods."""

    model: nn.Module
    train: Callable[[], float]
    fit: Callable[[Tensor, Tensor], Tensor]
    predict: Callable[[Tensor, Tensor], Tensor]
    rollouts: int  # trajectories that the example rolls out at once

    def roll_out(self, steps: int) -> Callable[[], Tensor]:
        with torch.no_grad():
            x0, delta_x = transitions(self.rollouts, 100)
            coefficients = self.fit(x0, delta_x)

        @torch.no_grad()
        def run() -> Tensor:
            x = x0[:, :1]
            for _ in range(steps):
                x = x + self.predict(x, coefficients)
            return x

        return run


def transitions(systems: int, points: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Returns random Van der Pol states and their increments over `DT`, both `[systems, points, 2]`."""
    generator = torch.Generator().manual_seed(seed)
    x = 7 * torch.rand(systems, points, 2, generator=generator) - 3.5
    mu = 3 * torch.rand(systems, 1, generator=generator)
    with fe_fast.use_backend("torch"):
        return x, fe_fast.increments(van_der_pol(mu), x, DT)[..., 0]


def load(name: str) -> ModuleType:
    """Imports module `name`, with mocks for those of its library's unused dependencies that are not installed."""
    package = name.partition(".")[0]
    if package == "neuromancer" and package not in sys.modules:
        spec = importlib.util.find_spec(package)
        assert spec is not None
        sys.modules[package] = importlib.util.module_from_spec(spec)  # skips the package's __init__
    missing = [module for module in UNUSED_DEPENDENCIES.get(package, []) if not is_installed(module.partition(".")[0])]
    sys.modules.update({module: mock.MagicMock(__file__=None, __spec__=None) for module in missing})
    return importlib.import_module(name)


def _build_adam_step(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Callable[[], float]:
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def train() -> float:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        return loss.item()

    return train


def build_ingebrand_example(
    kind: str = "NeuralODE", average: bool = False, k: int = 11, points: int = 1000, **options: Any
) -> Example:
    """The FunctionEncoder package, trained by its `train_model`."""
    if kind == "NeuralODE":
        options = {"dt": DT} | options
    model = load("FunctionEncoder").FunctionEncoder(
        (2,), (2,), "deterministic", k, kind, options, use_residuals_method=average
    )
    dataset = load("FunctionEncoder.Dataset.VanDerPolDataset").VanDerPolDataset(device="cpu", n_queries=points)
    loader = DataLoader(dataset, batch_size=10)
    losses = []
    callback = load("FunctionEncoder").BaseCallback()
    callback.on_step = lambda scope: losses.append(scope["loss"].item())

    def train() -> float:
        torch.manual_seed(len(losses))
        model.train_model(loader, 1, progress_bar=False, callback=callback)
        return losses[-1]

    def fit(x: Tensor, delta_x: Tensor) -> Tensor:
        return model.compute_representation(x, delta_x)[0].view(len(x), -1)

    return Example(model, train, fit, model.predict, rollouts=9)


def build_thorpe_example(kind: str = "NeuralODE", average: bool = False, k: int = 10, points: int = 1000) -> Example:
    """The function-encoder package."""
    core = load("function_encoder.function_encoder")
    nets = load("function_encoder.model.mlp")
    odes = load("function_encoder.model.neural_ode")

    def build_net() -> nn.Module:
        if kind == "NeuralODE":
            return odes.NeuralODE(odes.ODEFunc(nets.MLP([3, 64, 64, 2])), odes.rk4_step)
        return nets.MLP([2, 64, 64, 2])

    def build_inputs(x: Tensor) -> Any:
        return (x, x.new_full(x.shape[:-1], DT)) if kind == "NeuralODE" else x

    if kind in ("NeuralODE", "MLP"):
        basis = core.BasisFunctions(*[build_net() for _ in range(k)])
    else:
        basis = getattr(nets, kind)([2, 64, 64, 2], k)
    model = core.FunctionEncoder(basis, build_net() if average else None)
    examples = transitions(50, 100)
    x, delta_x = transitions(50, points)

    def fit(x: Tensor, delta_x: Tensor) -> Tensor:
        return model.compute_coefficients(build_inputs(x), delta_x)[0]

    def predict(x: Tensor, coefficients: Tensor) -> Tensor:
        return model(build_inputs(x), coefficients)

    def compute_loss() -> Tensor:
        coefficients = fit(*examples)
        return mse_loss(predict(x, coefficients), delta_x)

    return Example(model, _build_adam_step(model, compute_loss), fit, predict, rollouts=1)


def build_neuromancer_example(kind: str = "RK4", average: bool = True, k: int = 11, points: int = 1000) -> Example:
    """The NeuroMANCER package."""
    blocks = load("neuromancer.modules.blocks")
    integrators = load("neuromancer.dynamics.integrators")
    core = load("neuromancer.modules.function_encoder")

    def build_net() -> nn.Module:
        block = blocks.MLP(2, 2, linear_map=nn.Linear, nonlin=nn.ReLU, hsizes=[100])
        if kind == "MLP":
            return block
        if kind == "RK4":
            return Increment(block)
        return getattr(integrators, kind)(block, h=DT)

    model = core.FunctionEncoder([build_net() for _ in range(k)], build_net() if average else None)
    examples = transitions(10, points, seed=1)
    x, delta_x = transitions(10, points)

    def compute_loss() -> Tensor:
        prediction, gram = model(*examples, x)
        return mse_loss(prediction, delta_x) + (gram.diagonal(dim1=1, dim2=2) - 1).square().mean()

    def fit(x: Tensor, delta_x: Tensor) -> Tensor:
        return model.compute_representation(x, delta_x)[0]

    return Example(model, _build_adam_step(model, compute_loss), fit, model.predict, rollouts=1000)


class Increment(nn.Module):
    """The state increment of one RK4 step. With NeuroMANCER, the user supplies this module."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self.h = block, DT

    def forward(self, x: Tensor) -> Tensor:
        derivatives = [self.block(x)]
        for fraction in (0.5, 0.5, 1.0):
            derivatives.append(self.block(x + fraction * self.h * derivatives[-1]))
        return self.h / 6 * (derivatives[0] + 2 * (derivatives[1] + derivatives[2]) + derivatives[3])


EXAMPLES: dict[str, Callable[..., Example]] = {
    "FunctionEncoder": build_ingebrand_example,
    "function_encoder": build_thorpe_example,
    "neuromancer": build_neuromancer_example,
}


def is_installed(library: str) -> bool:
    return library in sys.modules or importlib.util.find_spec(library) is not None
