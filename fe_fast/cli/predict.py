"""`fe-fast predict`."""

import argparse
import csv
import io
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.logs.reader import read_controls
from ..evaluation.predictors import Fit, gather_past_controls, has_noise_levels, predict_states
from ..evaluation.text import escape_csv_text
from ..models.family import Family
from ..models.loading import Model, load_model
from ..models.storage import write_atomically
from . import arguments, logs
from .coefficients import read_coefficients
from .output import check_outputs, print_json, print_status

MAX_HORIZON = 1_000_000
START_TOLERANCE = 1e-3  # in steps


class Scenario(NamedTuple):
    x0: Tensor
    times: np.ndarray  # on the log's clock
    controls: np.ndarray | None
    past_controls: Tensor | None


def add_parser(subparsers: Any) -> None:
    summary = "predict states and their standard deviations from an initial state and controls"
    parser = subparsers.add_parser("predict", help=summary, description=summary)
    parser.set_defaults(run=run_predict)
    arguments.add_model_argument(parser)
    parser.add_argument(
        "logs",
        nargs="*",
        type=arguments.parse_path,
        metavar="LOG",
        help="the files or directory of one run, which give the controls and the initial state",
    )
    parser.add_argument("-c", "--coefficients", type=arguments.parse_path, metavar="FILE", help="from fe-fast adapt")
    parser.add_argument(
        "-o", "--out", type=arguments.parse_path, metavar="FILE", help="the CSV file to write (default: print it)"
    )
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--start",
        type=arguments.make_number_parser("a finite number of at least 0", lambda value: 0 <= value < np.inf),
        default=0.0,
        metavar="SECONDS",
        help="the time of the initial state, from the start of the run (default: 0)",
    )
    start.add_argument(
        "--initial-state",
        nargs="+",
        type=arguments.parse_finite,
        metavar="VALUE",
        help="one value for each state; LOG then needs only the time and the controls",
    )
    parser.add_argument(
        "--horizon",
        type=arguments.parse_count,
        metavar="STEPS",
        help="of the prediction (default: up to the run's end or next dropout)",
    )
    arguments.add_common_arguments(parser)
    logs.add_log_arguments(parser)


@torch.no_grad()
def run_predict(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if not options.logs and not options.initial_state:
        parser.error("predict needs LOG or --initial-state")
    check_outputs([options.out], options.overwrite, [options.model, options.coefficients, *options.logs])
    model = load_model(options.model, options.device)
    fit = _load_fit(model, options)
    log_format = logs.resolve_log_format(model, options)
    read_scenario = _read_planned_scenario if options.initial_state else _read_recorded_scenario
    x0, times, controls, past_controls = read_scenario(model, log_format, options)

    mean, std = (values.cpu().numpy() for values in predict_states(model, fit, x0, times, controls, past_controls))
    for step in np.flatnonzero(~np.isfinite(mean + std).all(-1))[:1]:
        raise ValueError(f"the prediction diverges at step {step} of {len(times) - 1}; pass a --horizon below that")
    if options.out:
        write_atomically(options.out, _format_csv(log_format, times, mean, std).encode())
        print_status(options, f"Wrote {options.out}: {len(times) - 1} steps, covering {times[-1] - times[0]:.6g} s")
    if options.json:
        columns = {"times": times.tolist(), "mean": mean.tolist(), "std": std.tolist()}
        print_json({"state_names": list(log_format.states)} | columns)
    elif not options.out:
        sys.stdout.write(_format_csv(log_format, times, mean, std))


def _load_fit(model: Model, options: argparse.Namespace) -> Fit:
    if not model.calibration.is_trained or not has_noise_levels(model):
        raise ValueError(f"{options.model} is untrained, or lacks the noise levels that training estimates; train it")
    if not isinstance(model, Family):
        if options.coefficients:
            raise ValueError(f"{options.model} holds a {model.KIND}, which takes no --coefficients")
        return Fit(model.get_mean_coefficients(), None)
    if not options.coefficients:
        raise ValueError(f"{options.model} holds a {model.KIND}; pass --coefficients with a file from fe-fast adapt")
    return read_coefficients(options.coefficients, model, options.model)


def _read_recorded_scenario(model: Model, log_format: logs.LogFormat, options: argparse.Namespace) -> Scenario:
    ((name, runs),) = logs.read_one_system(options.logs, log_format, options).items()
    if len(runs) > 1:
        raise ValueError(f"{name} holds {len(runs)} runs, and predict takes one; give that run's files")
    (run,) = runs
    with logs.name_indices([name], log_format):
        system = model.read_trajectories(*run)
    elapsed = run.times - run.times[0]
    row = int(np.searchsorted(elapsed, options.start + START_TOLERANCE * run.dt, "right")) - 1
    available_count = int(system.get_segment_bounds()[1][row]) - row
    if available_count == 0:
        raise ValueError(
            f"--start {options.start:g} is in a dropout or at the end of {name}, which lasts {elapsed[-1]:.6g} s"
        )
    rows = slice(row, row + _resolve_horizon(options.horizon, available_count) + 1)
    past_controls = gather_past_controls(model, system, torch.tensor([row], device=system.dt.device))
    return Scenario(
        system.states[row],
        run.times[rows],
        None if run.controls is None else run.controls[rows],
        None if past_controls is None else past_controls[0],
    )


def _read_planned_scenario(model: Model, log_format: logs.LogFormat, options: argparse.Namespace) -> Scenario:
    x0, dt = torch.tensor(options.initial_state, dtype=torch.float64), log_format.dt
    assert dt is not None
    if len(x0) != model.state_dim:
        raise ValueError(f"--initial-state needs one value for each of {list(log_format.states)}, got {len(x0)}")
    if bool(options.logs) != bool(model.control_dim) or not (options.logs or options.horizon):
        expected = f"a LOG with {list(log_format.controls)}" if model.control_dim else "--horizon and no LOG"
        raise ValueError(f"--initial-state needs {expected}, since the model has {model.control_dim} controls")
    if not model.control_dim:
        return Scenario(x0, dt * np.arange(_resolve_horizon(options.horizon, options.horizon) + 1), None, None)
    times, controls = read_controls(options.logs, log_format.controls, log_format.time, dt, log_format.time_unit)
    rows = slice(_resolve_horizon(options.horizon, len(times) - 1) + 1)
    return Scenario(x0, times[rows], controls[rows], None)


def _resolve_horizon(requested: int | None, available_count: int) -> int:
    horizon = requested or available_count
    if horizon > available_count:
        raise ValueError(f"--horizon {horizon} exceeds the {available_count} steps before the end or the next dropout")
    if horizon > MAX_HORIZON:
        raise ValueError(f"a prediction of {horizon:,} steps exceeds the limit of {MAX_HORIZON:,}; lower --horizon")
    return horizon


def _format_csv(log_format: logs.LogFormat, times: np.ndarray, mean: np.ndarray, std: np.ndarray) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(escape_csv_text, ["time", *log_format.states, *(f"{name}_std" for name in log_format.states)]))
    writer.writerows(np.column_stack([times.round(9), mean, std]).tolist())
    return text.getvalue()
