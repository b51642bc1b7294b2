"""The simulated ground robot: seven terrains train, and each other one is adapted to and then predicted."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fe_fast
from fe_fast.demos import ground_robot
from fe_fast.evaluation.baselines import ARX_ORDER, fit_arx

from . import coverage

ADAPTATION_POINTS, HORIZON = 300, 10  # 30 s and 1 s


class RobotStudy(NamedTuple):
    control_history: int = 0

    def compute_metrics(self, seed: int, with_peers: bool) -> dict[str, float]:
        runs = ground_robot.simulate_runs(seed=seed)
        test_runs = {name: runs[name] for name in ground_robot.TEST_TERRAINS}
        return self.score_runs([runs[name] for name in ground_robot.TRAINING_TERRAINS], test_runs, seed)

    def score_runs(self, training_runs: Sequence[Any], test_runs: dict[str, Any], seed: int) -> dict[str, float]:
        """Each run is (states, times, controls) at 10 Hz."""
        torch.manual_seed(seed)
        model, start_time = fe_fast.FunctionEncoder(3, 2, control_history=self.control_history), time.perf_counter()
        fe_fast.train(model, *zip(*training_runs, strict=True), progress=False)
        metrics = {"training seconds": time.perf_counter() - start_time}
        for name, run in test_runs.items():
            errors = self._compute_errors(model, *map(torch.as_tensor, run))
            errors["ratio to ARX"] = errors["fe_fast"] / errors["linear ARX"]
            errors["forecaster's ratio to ARX"] = errors["forecaster"] / errors["linear ARX"]
            errors |= coverage.summarize_coverage(coverage.compute_run_coverage(model, *map(torch.as_tensor, run)))
            metrics |= {f"{name}, {method}": error for method, error in errors.items()}
        return metrics

    @torch.no_grad()
    def _compute_errors(self, model: Any, states: Tensor, times: Tensor, controls: Tensor) -> dict[str, float]:
        """The RMS length of the state's error at the horizon, from every point after those adapted to."""
        first = slice(ADAPTATION_POINTS)
        forecaster = fe_fast.fit_forecaster(model, states[first], times[first], controls[first])
        coefficients, past = forecaster.coefficients, self.control_history + ARX_ORDER - 1
        windows, inputs = (
            values[ADAPTATION_POINTS - past :].unfold(0, past + HORIZON + 1, 1).mT for values in (states, controls)
        )
        options = {"past_controls": inputs[:, past - self.control_history : past]} if self.control_history else {}
        lag = past - (ARX_ORDER - 1)
        arx = fit_arx([states[first]], [controls[first]])
        predictions = {
            "fe_fast": model.rollout(windows[:, past], times[: HORIZON + 1], coefficients, inputs[:, past:], **options),
            "forecaster": forecaster.rollout(windows[:, : past + 1], times[: past + HORIZON + 1], inputs),
            "linear ARX": arx.predict(windows[:, lag : past + 1], HORIZON, inputs[:, lag:]),
            "no change": windows[:, past : past + 1],
        }
        errors = {name: values[:, -1] - windows[:, -1] for name, values in predictions.items()}
        return {name: float(values.square().sum(-1).mean().sqrt()) for name, values in errors.items()}
