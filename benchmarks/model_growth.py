"""The models' calls and commands at one size and at ten times that size, for the part `growth`."""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fe_fast
from fe_fast import cli

from .footprint import measure_peak_memory
from .models.trained import DT, get_model, simulate_van_der_pol, train_van_der_pol
from .timing import time_interleaved

FACTOR = 10
STATE_NAMES = ["x", "v"]
NOISE = 0.01
RAGGED_FRACTION = 0.01  # of a ragged batch's points, in each of its short runs


class Size(NamedTuple):
    systems: int = 1
    points: int = 100
    nets: int = 8
    short_runs: int = 0  # a ragged batch has these further systems


Builder = Callable[[fe_fast.FunctionEncoder, Size, Path], Callable[[], Any]]


def _replicate_nets(model: fe_fast.FunctionEncoder, net_count: int) -> fe_fast.FunctionEncoder:
    """The same family of systems, with copies of each net."""
    copy_count, state = net_count // len(model.net.weight), model.state_dict()
    state["net.weight"] = model.net.weight.repeat(copy_count, 1)
    state["prior.mean"] = model.prior.mean.repeat(1, copy_count) / copy_count
    state["prior.root"] = torch.block_diag(*[model.prior.root[0]] * copy_count)[None] / copy_count**0.5
    result = fe_fast.FunctionEncoder(**model.config | {"n_basis": net_count})
    result.load_state_dict(state)
    return result.to(model.net.weight.device).requires_grad_(False)


@cache
def _simulate_runs(size: Size) -> tuple[list[Tensor], list[Tensor]]:
    runs = list(simulate_van_der_pol(size.systems, size.points)[0])
    if size.short_runs:
        runs += simulate_van_der_pol(size.short_runs, round(RAGGED_FRACTION * size.points))[0]
    generator = torch.Generator().manual_seed(0)
    runs = [run + NOISE * torch.randn(run.shape, generator=generator) for run in runs]
    return runs, [DT * torch.arange(len(run)).double() for run in runs]


def _write_logs(size: Size, directory: Path) -> list[Path]:
    """One subdirectory with one CSV file for each system."""
    paths = []
    for index, (states, times) in enumerate(zip(*_simulate_runs(size), strict=True)):
        paths.append(directory / "logs" / f"system_{index}" / "run.csv")
        paths[-1].parent.mkdir(parents=True)
        header = ",".join(["time", *STATE_NAMES])
        np.savetxt(paths[-1], np.column_stack([times, states]), "%.6f", ",", header=header, comments="")
    return paths


def _build_adapt(model: fe_fast.FunctionEncoder, size: Size, directory: Path) -> Callable[[], Any]:
    return partial(model.adapt, *_simulate_runs(size))


def _build_adapt_pairs(model: fe_fast.FunctionEncoder, size: Size, directory: Path) -> Callable[[], Any]:
    states = torch.stack(_simulate_runs(size)[0])
    order = torch.randperm(size.points - 1, generator=torch.Generator().manual_seed(0))
    return partial(model.adapt_pairs, states[:, order], states[:, order + 1], DT)


def _build_predict(model: fe_fast.FunctionEncoder, size: Size, directory: Path) -> Callable[[], Any]:
    states, times = _simulate_runs(size._replace(points=100))
    coefficients, covariance = model.adapt(states[0], times[0], return_covariance=True)
    x0, times = torch.stack(states)[:, 0], DT * torch.arange(size.points).double()
    return partial(model.predict, x0, times, coefficients, covariance=covariance)


def _build_evaluate(model: fe_fast.FunctionEncoder, size: Size, directory: Path) -> Callable[[], Any]:
    return partial(fe_fast.evaluate, model, *_simulate_runs(size))


def _build_read_log(model: fe_fast.FunctionEncoder, size: Size, directory: Path) -> Callable[[], Any]:
    # Reading does not depend on the values, so a short simulation is repeated.
    states = _simulate_runs(Size())[0][0].repeat(size.points // Size().points, 1)
    path, columns = directory / "run.csv", np.column_stack([DT * np.arange(len(states)), states])
    np.savetxt(path, columns, "%.6f", ",", header=",".join(["time", *STATE_NAMES]), comments="")
    return partial(fe_fast.read_log, path, STATE_NAMES, detect_angles=False)


def _build_command(name: str, model: fe_fast.FunctionEncoder, size: Size, directory: Path) -> Callable[[], Any]:
    """The command runs in this process, so that its start-up time does not hide the growth."""
    paths, model_path, fit_path = _write_logs(size, directory), directory / "model.safetensors", directory / "fit.json"
    model.save(model_path)

    def run_command(command: str, *arguments: Any) -> None:
        options = ["--states", *STATE_NAMES, "--device", model.net.weight.device.type, "--quiet", "--json"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            cli.main([command, str(model_path), *map(str, arguments), *options])

    if name == "predict":
        run_command("adapt", paths[0], "--out", fit_path, "--duration", 5)
        return partial(run_command, name, paths[0], "--coefficients", fit_path)
    return partial(run_command, name, *([directory / "logs"] if name == "evaluate" else paths))


BUILDERS: dict[str, Builder] = {
    "adapt": _build_adapt,
    "adapt_pairs": _build_adapt_pairs,
    "predict": _build_predict,
    "evaluate": _build_evaluate,
    "read_log": _build_read_log,
    **{f"fe-fast {name}": partial(_build_command, name) for name in ("adapt", "predict", "evaluate")},
}
# The call, the field of its size that grows, and the small size.
GROWTH_AXES = [
    ("adapt", "systems", Size(systems=16)),
    ("adapt", "points", Size(points=1000)),
    ("adapt", "nets", Size(systems=8)),
    ("adapt", "short_runs", Size(points=1000, short_runs=100)),
    ("adapt_pairs", "systems", Size(systems=32)),
    ("adapt_pairs", "points", Size(points=1000)),
    ("predict", "systems", Size(systems=48)),
    ("predict", "points", Size(points=1000)),
    ("predict", "nets", Size(systems=16)),
    ("evaluate", "systems", Size(systems=4)),
    ("evaluate", "points", Size(points=1000)),
    ("read_log", "points", Size(points=30_000)),
    ("fe-fast adapt", "points", Size(points=1000)),
    ("fe-fast predict", "points", Size(points=1000)),
    ("fe-fast evaluate", "systems", Size(systems=4)),
]


def benchmark_model_growth(device: str, rounds: int = 3) -> Iterator[dict[str, Any]]:
    trained_model = get_model(train_van_der_pol, device)
    for name, axis, small_size in GROWTH_AXES:
        large_size = small_size._replace(**{axis: FACTOR * getattr(small_size, axis)})
        with contextlib.ExitStack() as stack:
            workloads = {}
            for label, size in ("small", small_size), ("large", large_size):
                directory = Path(stack.enter_context(TemporaryDirectory()))
                workloads[label] = BUILDERS[name](_replicate_nets(trained_model, size.nets), size, directory)
            medians = {label: timing.median for label, timing in time_interleaved(workloads, rounds).items()}
            peak_memory = {f"{label}_mib": measure_peak_memory(run, device) for label, run in workloads.items()}
        yield {"case": name, "axis": f"{getattr(small_size, axis)} {axis.replace('_', ' ')}", **medians, **peak_memory}
