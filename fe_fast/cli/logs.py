"""How the commands read logs. A model file keeps these settings, so that only `train` needs them."""

import argparse
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from ..data.logs import Trajectory, read_logs
from ..data.logs.columns import DEFAULT_TIME_NAME
from ..data.logs.directories import find_system_runs, find_systems
from ..data.logs.parsing import TICKS_PER_SECOND
from ..models.dynamics import Dynamics
from .arguments import parse_limit, parse_positive
from .output import print_status

Systems = dict[str, list[Trajectory]]


class LogFormat(NamedTuple):
    """The arguments of `read_logs`."""

    states: Sequence[str]
    controls: Sequence[str] = ()
    time: Sequence[str] = (DEFAULT_TIME_NAME,)
    dt: float | None = None
    angles: Sequence[str] = ()
    detect_angles: bool = True
    time_unit: str | None = None
    max_gap: float | None = None
    max_hold: float | None = None


def add_log_arguments(parser: argparse.ArgumentParser, is_training: bool = False) -> None:
    group = parser.add_argument_group("reading logs", None if is_training else "The defaults come from the model file.")
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
    group.add_argument("--states", required=is_training, help="the state columns", **columns)
    group.add_argument("--controls", help="the control columns", **columns)
    group.add_argument("--time", help="the time column, or several names to try (default: time)", **columns)
    group.add_argument("--dt", type=parse_positive, metavar="SECONDS", help="the step to resample to")
    group.add_argument("--time-unit", choices=list(TICKS_PER_SECOND), help="of the time column (default: inferred)")
    group.add_argument("--max-gap", type=parse_limit, metavar="SECONDS", help="the longest gap to interpolate across")
    group.add_argument(
        "--max-hold",
        type=parse_limit,
        metavar="SECONDS",
        help="the longest time for which a control holds; inf if only changes are logged",
    )
    if is_training:
        group.add_argument("--angles", help="the states that are angles in radians", **columns)
        group.add_argument(
            "--no-detect-angles",
            action="store_false",
            dest="detect_angles",
            help="do not treat other states that jump by a full turn as angles",
        )


def get_given_format(options: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(options, name, None) for name in LogFormat._fields}
    return {name: value for name, value in values.items() if value is not None}


def resolve_log_format(model: Dynamics, options: argparse.Namespace) -> LogFormat:
    """The model file's settings, with the command's options in place of any that it gives."""
    stored = {name: value for name, value in (model.log_format or {}).items() if name in LogFormat._fields}
    settings = stored | get_given_format(options)
    if "states" not in settings:
        raise ValueError(f"{options.model} was not trained by fe-fast train, so it names no columns; pass --states")
    log_format = LogFormat(**settings)
    for name, names, count in (
        ("states", log_format.states, model.state_dim),
        ("controls", log_format.controls, model.control_dim),
    ):
        if len(names) != count:
            raise ValueError(f"--{name} must name {count} columns for {options.model}, got {list(names)}")
    return log_format._replace(
        dt=log_format.dt or float(f"{model.sample_interval:.6g}"),
        angles=[log_format.states[index] for index in model.scaling.angles],
    )


def find_system_paths(path: Path, log_format: LogFormat) -> dict[str, list[list[Path]]]:
    return find_systems(path, log_format.states, log_format.controls, log_format.time)


def check_system_names(option: str, names: Sequence[str], available: Sequence[str]) -> None:
    for name in names:
        if name not in available:
            raise ValueError(f"{option}: there is no system {name!r}; found {', '.join(map(repr, available))}")


def read_systems(paths: dict[str, list[list[Path]]], log_format: LogFormat, options: argparse.Namespace) -> Systems:
    """Reads all runs at one step, and reports on those that have dropouts."""
    run_paths = [run for runs in paths.values() for run in runs]
    with tqdm(run_paths, desc="Reading", unit="run", disable=options.quiet) as progress_bar:
        runs = read_logs(progress_bar, **log_format._asdict())
    for files, run in zip(run_paths, runs, strict=True):
        label = files[0] if len(files) == 1 else files[0].parent
        for name in log_format.angles:
            if run.state_names.index(name) not in run.angles:
                raise ValueError(f"{label}: angle {name!r} is in degrees; convert it to radians")
        summary, *details = str(run.report).split("\n")
        if options.verbose:
            print_status(options, f"{label}: {summary}", *details)
        elif run.report.dropouts:
            print_status(options, f"{label}: {summary}")
    iterator = iter(runs)
    return {name: list(islice(iterator, len(system_paths))) for name, system_paths in paths.items()}


def read_one_system(paths: Sequence[Path], log_format: LogFormat, options: argparse.Namespace) -> Systems:
    run_paths = find_system_runs(paths, log_format.states, log_format.controls, log_format.time)
    return read_systems({" ".join(map(str, paths)): run_paths}, log_format, options)


def nest_logs(systems: Systems) -> tuple[list, list, list | None]:
    """Returns states, times and controls as `[system][run]`."""
    states, times, controls = (
        [[getattr(run, name) for run in runs] for runs in systems.values()] for name in ("states", "times", "controls")
    )
    return states, times, None if controls[0][0] is None else controls


@contextmanager
def name_indices(system_names: Sequence[str], log_format: LogFormat) -> Iterator[None]:
    """A model's errors refer to systems and columns by index. This adds their names."""
    try:
        yield
    except ValueError as error:
        columns = log_format.controls if str(error).startswith("controls") else log_format.states
        for kind, names in ("system", system_names), ("column", columns):
            match = re.search(rf"\b{kind} (\d+)\b", str(error))
            if match and int(match[1]) < len(names):
                error.add_note(f"{match[0]} is {names[int(match[1])]!r}")
        raise
