"""Two benchmarks of Kirchmeyer et al. (2022), "Generalizing to New Physical Systems via Context-Informed Dynamics
Model" (CoDA), Table 1. The data comes from SciPy's RK45 at its default tolerances, with the paper's initial states."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.integrate import solve_ivp
from torch import Tensor

import fe_fast
from fe_fast.evaluation.baselines import ARX_ORDER, fit_arx

POINT_COUNT, TEST_RUN_COUNT = 20, 32
# From this seed on, the initial states are others than the paper's, so that settings can be chosen on them.
FIRST_VALIDATION_SEED = 100


def compute_lotka_volterra(_: float, state: Any, beta: float, delta: float) -> list[float]:
    prey, predators = state
    return [prey * (0.5 - beta * predators), predators * (delta * prey - 0.5)]


def compute_glycolysis(_: float, state: Any, rate: float, inhibition: float) -> list[float]:
    s1, s2, s3, s4, s5, s6, s7 = state
    v1, v2, v3 = rate * s1 * s6 / (1 + (s6 / inhibition) ** 4), 6 * s2 * (1 - s5), 16 * s3 * (4 - s6)
    v4, v6, exchange = 100 * s4 * s5, 12 * s2 * s5, 13 * (s4 - s7)
    return [
        2.5 - v1,
        2 * v1 - v2 - v6,
        v2 - v3,
        v3 - v4 - exchange,
        v2 - v4 - v6,
        2 * (v3 - v1) - 1.28 * s6,
        0.1 * exchange - 1.8 * s7,
    ]


class PublishedStudy(NamedTuple):
    build_model: Callable[[], Any]
    field: Callable[..., list[float]]
    training_parameters: tuple[tuple[float, float], ...]
    new_parameters: tuple[tuple[float, float], ...]
    x0_bounds: tuple[tuple[float, ...], tuple[float, ...]]
    dt: float
    training_run_count: int
    published: tuple[float, float]  # CoDA's errors in domain and after adapting

    def compute_metrics(self, seed: int, with_peers: bool) -> dict[str, float]:
        offset = 1000 * seed if seed >= FIRST_VALIDATION_SEED else 0
        training_seeds = range(offset, offset + self.training_run_count)
        test_seeds = range(2**31 - 1 - offset, 2**31 - 1 - offset - TEST_RUN_COUNT, -1)
        times = self.dt * torch.arange(POINT_COUNT, dtype=torch.float64)
        states = _simulate(self, self.training_parameters, training_seeds)
        torch.manual_seed(seed)
        model, start_time = self.build_model(), time.perf_counter()
        fe_fast.train(model, states, times, progress=False)
        metrics = {"training seconds": time.perf_counter() - start_time}

        splits = {
            "in domain": (self.training_parameters, states),
            "adapted": (self.new_parameters, _simulate(self, self.new_parameters, training_seeds[:1])),
        }
        for (name, (parameters, recordings)), published in zip(splits.items(), self.published, strict=True):
            test_runs = _simulate(self, parameters, test_seeds)
            with torch.no_grad():
                predictions = model.rollout(test_runs[:, :, 0], times, model.adapt(recordings, times)[:, None])
            metrics[name] = float((predictions - test_runs).square().mean())
            metrics[f"{name}, CoDA as published"] = published
            metrics[f"{name}, linear ARX"] = _compute_arx_error(recordings, test_runs)
        return metrics


@cache
def _simulate(study: PublishedStudy, parameters: Sequence[tuple[float, float]], seeds: range) -> Tensor:
    """`[systems, runs, T, d]`. Each seed gives one initial state, which all systems share."""
    starts = [np.random.RandomState(seed).uniform(*study.x0_bounds) for seed in seeds]
    span, times = (0, study.dt * POINT_COUNT), study.dt * np.arange(POINT_COUNT)
    runs = [[solve_ivp(study.field, span, x0, t_eval=times, args=pair).y.T for x0 in starts] for pair in parameters]
    return torch.tensor(np.array(runs))


def _compute_arx_error(recordings: Tensor, test_runs: Tensor) -> float:
    """ARX is given each test run's first three points."""
    errors = [
        fit_arx(list(runs)).predict(test[:, :ARX_ORDER], POINT_COUNT - ARX_ORDER) - test[:, ARX_ORDER - 1 :]
        for runs, test in zip(recordings, test_runs, strict=True)
    ]
    return float(torch.stack(errors).square().mean())


LOTKA_VOLTERRA = PublishedStudy(
    lambda: fe_fast.FunctionEncoder(2),
    compute_lotka_volterra,
    tuple(product((0.5, 0.75, 1.0), (0.5, 0.75, 1.0))),
    tuple(product((0.625, 1.125), (0.625, 1.125))),
    ((1, 1), (2, 2)),
    dt=0.5,
    training_run_count=4,
    published=(1.35e-5, 1.24e-5),
)
GLYCOLYTIC_OSCILLATOR = PublishedStudy(
    lambda: fe_fast.ContextODE(7, context_dim=2),
    compute_glycolysis,
    tuple(product((80, 90, 100), (0.5, 0.75, 1.0))),
    tuple(product((85, 95), (0.625, 0.875))),
    ((0.15, 0.19, 0.04, 0.10, 0.08, 0.14, 0.05), (1.60, 2.16, 0.20, 0.35, 0.30, 2.67, 0.10)),
    dt=0.05,
    training_run_count=32,
    published=(2.20e-4, 1.86e-4),
)
