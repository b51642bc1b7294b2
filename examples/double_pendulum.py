"""Learns a real double pendulum from two builds, adapts to a third from one run, and predicts its other runs.

    python examples/double_pendulum.py DATA_DIRECTORY

The models know that the angles' derivatives are the velocities, and learn the accelerations.

DATA_DIRECTORY has one subdirectory of CSV runs per build. The recordings are by the DFKI RIC Underactuated Robotics
Lab, under the BSD 3-Clause licence: https://github.com/dfki-ric-underactuated-lab/double_pendulum, in
data/experiment_records/design_*/**/sys_id/.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import fe_fast
from fe_fast.data.logs import LogError, Segment, Trajectory, find_runs, read_logs

ANGLE_COLUMNS = ["pos_meas1", "pos_meas2"]
STATE_COLUMNS = [*ANGLE_COLUMNS, "vel_meas1", "vel_meas2"]
CONTROL_COLUMNS = ["tau_meas1", "tau_meas2"]
DT = 0.01  # seconds, so 100 Hz
HORIZON = 25  # steps, so 0.25 s
WINDOW_STRIDE = 5  # steps between the starts of consecutive test windows
WINDOW_TIMES = DT * torch.arange(HORIZON + 1, dtype=torch.float64)
NORMAL_QUANTILE = 1.96  # of a 95% interval

# Maps initial states and controls to the mean states at WINDOW_TIMES, and their standard deviations if it has any.
Predictor = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


def read_builds(data_directory: Path) -> dict[str, list[Trajectory]]:
    """Returns the runs of each build, by the name of its subdirectory. Exits with a message if a file is invalid."""
    try:
        return {
            name: read_logs(runs, STATE_COLUMNS, CONTROL_COLUMNS, dt=DT, angles=ANGLE_COLUMNS)
            for name, runs in find_runs(data_directory, STATE_COLUMNS, CONTROL_COLUMNS).items()
        }
    except (LogError, OSError, ImportError) as error:
        raise SystemExit(str(error)) from None


def split_at_dropouts(runs: list[Trajectory]) -> list[Segment]:
    return [segment for run in runs for segment in run.split_segments()]


def extract_windows(sequences: list[np.ndarray]) -> Tensor:
    """Returns the sliding windows of all `[T, d]` sequences, as `[windows, HORIZON + 1, d]`."""
    windows = [torch.from_numpy(sequence).unfold(0, HORIZON + 1, WINDOW_STRIDE).mT for sequence in sequences]
    return torch.cat(windows)


def compute_kinematics(x: Tensor, u: Tensor) -> Tensor:
    velocities = x[..., 2:]
    return torch.cat([velocities, torch.zeros_like(velocities)], dim=-1)


def predict_constant_velocity(x0: Tensor, controls: Tensor) -> tuple[Tensor, None]:
    angles = x0[:, None, :2]
    velocities = x0[:, None, 2:]
    return angles + velocities * WINDOW_TIMES[:, None], None


def train_predictors(
    training_builds: list[list[Segment]], adaptation_run: Trajectory, steps: int | None
) -> dict[str, Predictor]:
    """Trains both models on `training_builds`, and adapts the function encoder to `adaptation_run`."""
    states = [[segment.states for segment in build] for build in training_builds]
    times = [[segment.times for segment in build] for build in training_builds]
    controls = [[segment.controls for segment in build] for build in training_builds]

    structure: dict[str, Any] = {"angles": (0, 1), "physics": compute_kinematics, "learned": (2, 3)}
    encoder = fe_fast.FunctionEncoder(state_dim=4, control_dim=2, **structure)
    fe_fast.train(encoder, states, times, controls, steps=steps)
    coefficients, covariance = encoder.adapt(*adaptation_run, return_covariance=True)

    neural_ode = fe_fast.NeuralODE([8, 64, 64, 4], input_map=["sincos"] * 2 + ["identity"] * 4, **structure)
    fe_fast.train(neural_ode, states, times, controls, loss="integral", steps=steps or 1000)  # more steps overfit
    return {
        "Constant velocity": predict_constant_velocity,
        "Single neural ODE": lambda x0, u: neural_ode.predict(x0, WINDOW_TIMES, u),
        "Function encoder": lambda x0, u: encoder.predict(x0, WINDOW_TIMES, coefficients, u, covariance),
    }


def compute_rms_errors(mean: Tensor, states: Tensor) -> Tensor:
    """Returns the RMS angle error over all windows, at each of WINDOW_TIMES."""
    angle_errors = mean[..., :2] - states[..., :2]
    return angle_errors.square().mean((0, 2)).sqrt()


def compute_coverage(mean: Tensor, std: Tensor, states: Tensor) -> Tensor:
    """Returns the fraction of all states that lie in their 95% intervals, at each of WINDOW_TIMES after the first."""
    is_covered = (mean - states).abs() <= NORMAL_QUANTILE * std
    return is_covered.double().mean((0, 2))[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--held-out", nargs="+", default=["C.1", "A.0"], help="builds to test on, one at a time")
    parser.add_argument("--out", type=Path, default=Path("figures/double_pendulum.png"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    builds = read_builds(options.data)
    for name in options.held_out:
        if len(builds.get(name, [])) < 2 or len(builds) < 2:
            parser.error(
                f"{options.data} must hold {name}/ with two or more CSV runs, and another build; found {list(builds)}"
            )
    options.out.parent.mkdir(parents=True, exist_ok=True)

    figure = Figure(figsize=(4.5 * len(options.held_out), 3.6), layout="constrained")
    axes = figure.subplots(1, len(options.held_out), squeeze=False)[0]
    for ax, name in zip(axes, options.held_out, strict=True):
        torch.manual_seed(options.seed)
        adaptation_run, *test_runs = builds[name]
        test_segments = [segment for segment in split_at_dropouts(test_runs) if len(segment.times) > HORIZON]
        if not test_segments:
            parser.error(f"{name} needs a test run that lasts {HORIZON * DT} s without a dropout")
        states = extract_windows([segment.states for segment in test_segments])
        controls = extract_windows([np.asarray(segment.controls) for segment in test_segments])
        training_builds = [split_at_dropouts(runs) for build_name, runs in builds.items() if build_name != name]
        predictors = train_predictors(training_builds, adaptation_run, options.steps)
        for method, predict in predictors.items():
            with torch.no_grad():
                mean, std = predict(states[:, 0], controls)
            errors = compute_rms_errors(mean, states)
            print(f"{name} held out, {method}: {errors[-1]:.3f} rad after {HORIZON * DT} s")
            if std is not None:
                coverage = compute_coverage(mean, std, states)
                print(f"  Its 95% intervals cover {coverage.min():.1%} to {coverage.max():.1%}, by horizon")
            ax.plot(WINDOW_TIMES, errors, label=method)
        ax.set_title(f"Build {name} held out", parse_math=False)
        ax.set(xlabel="Seconds ahead", ylabel="RMS angle error, rad")
        ax.legend()
    figure.savefig(options.out, dpi=130)


if __name__ == "__main__":
    main()
