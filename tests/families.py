"""A small model and data that it can learn."""

from pathlib import Path

import torch

import fe_fast
from fe_fast.demos import systems

FIXTURES = Path(__file__).parent / "fixtures"
TIMES = torch.linspace(0, 3, 40, dtype=torch.float64)


def build_small_model(seed=0, **options):
    torch.manual_seed(seed)
    return fe_fast.FunctionEncoder(**{"n_basis": 3, "hidden": (16,), "activation": "tanh"} | options)


def simulate_oscillators(n_systems=4, runs=2, seed=0):
    x0 = 3 * torch.rand(n_systems, runs, 2, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) - 1.5
    return systems.simulate(systems.duffing(torch.linspace(0.1, 1, n_systems)[:, None]), x0, TIMES)


def train(model, states=None, times=TIMES, controls=None, **options):
    return fe_fast.train(
        model, simulate_oscillators() if states is None else states, times, controls, False, **{"steps": 30} | options
    )
