"""dx = -rate (x - u) dt + process_noise dW, measured with noise at 10 Hz. The adapted model should have the rate 3."""

import time
from math import exp, log, sqrt
from typing import NamedTuple

import torch
from torch import Tensor

import fe_fast

from . import coverage

DT, POINT_COUNT, HOLD_STEPS = 0.1, 3000, 20
TIMES = DT * torch.arange(POINT_COUNT, dtype=torch.float64)
TRAINING_RATES, TEST_RATE = torch.linspace(1, 5, 8).tolist(), 3


class NoiseStudy(NamedTuple):
    process_noise: float = 0
    measurement_noise: float = 0

    def simulate(self, rate: float) -> tuple[Tensor, Tensor]:
        """Measured states and controls, each `[T, 1]`, by the exact transition density."""
        controls = torch.randn(POINT_COUNT // HOLD_STEPS).repeat_interleave(HOLD_STEPS)
        decay = exp(-rate * DT)
        disturbances = self.process_noise * sqrt((1 - decay**2) / (2 * rate)) * torch.randn(POINT_COUNT - 1)
        states = [0.0]
        for control, disturbance in zip(controls.tolist(), disturbances.tolist(), strict=False):
            states.append(control + decay * (states[-1] - control) + disturbance)
        return (torch.tensor(states) + self.measurement_noise * torch.randn(POINT_COUNT))[:, None], controls[:, None]

    def compute_metrics(self, seed: int, with_peers: bool) -> dict[str, float]:
        torch.manual_seed(seed)
        training_states, training_controls = zip(*map(self.simulate, TRAINING_RATES), strict=True)
        states, controls = self.simulate(TEST_RATE)
        model, start_time = fe_fast.FunctionEncoder(1, 1), time.perf_counter()
        fe_fast.train(model, training_states, TIMES, training_controls, progress=False)
        training_seconds = time.perf_counter() - start_time
        with torch.no_grad():
            coefficients = model.adapt(states, TIMES, controls)
            predictions = model.rollout(states, TIMES[:2], coefficients, controls[:, None], final_only=True)
        return {
            "training seconds": training_seconds,
            "rate": _fit_rate(states, controls, predictions),
            "rate of linear ARX": _fit_rate(states[:-1], controls[:-1], states[1:]),
            "process noise": float(model.process_noise),
            "measurement noise": float(model.measurement_noise),
            **coverage.summarize_coverage(coverage.compute_run_coverage(model, states, TIMES, controls)),
        }


def _fit_rate(states: Tensor, controls: Tensor, next_states: Tensor) -> float:
    """From the slope of a linear regression of the next state on the state and the control."""
    regressors = torch.cat([states, controls, torch.ones_like(states)], dim=-1).double()
    return -log(torch.linalg.lstsq(regressors, next_states.double()).solution[0]) / DT
