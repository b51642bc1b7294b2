"""The models that the workloads call. Each is trained once, briefly, on the CPU."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

import fe_fast
from fe_fast.demos import systems

TRAINING_STEPS = 300
DT = 0.05

cache_directory: Path | None = None  # if set, it keeps the models between processes


def get_model(train_model: Callable[[], fe_fast.FunctionEncoder], device: str) -> fe_fast.FunctionEncoder:
    """Returns a copy of the result of `train_model` on `device`, with frozen weights."""
    return deepcopy(_load_or_train(train_model)).to(device).requires_grad_(False)


@cache
def _load_or_train(train_model: Callable[[], fe_fast.FunctionEncoder]) -> fe_fast.FunctionEncoder:
    path = cache_directory and cache_directory / f"{train_model.__name__}.safetensors"
    if path and path.exists():
        return fe_fast.FunctionEncoder.load(path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = train_model()
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path)
    return model


def simulate_van_der_pol(system_count: int, point_count: int, seed: int = 1) -> tuple[Tensor, Tensor]:
    """Returns the states `[system_count, point_count, 2]` and the times, with mu between 0.5 and 2.5."""
    generator = torch.Generator().manual_seed(seed)
    mu = 0.5 + 2 * torch.rand(system_count, generator=generator)
    x0 = 4 * torch.rand(system_count, 2, generator=generator) - 2
    times = DT * torch.arange(point_count)
    return systems.simulate(systems.van_der_pol(mu), x0, times), times


def train_van_der_pol() -> fe_fast.FunctionEncoder:
    """The default `FunctionEncoder`."""
    model = fe_fast.FunctionEncoder()
    fe_fast.train(model, *simulate_van_der_pol(32, 100, seed=0), progress=False, steps=TRAINING_STEPS)
    return model
