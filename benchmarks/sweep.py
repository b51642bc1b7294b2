"""Varies one size at a time: `auto` against the `torch` backend, and the growth of time and memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import fe_fast

from .cases import CASES, Case
from .footprint import measure_footprint
from .implementations import FE_FAST, fe_fast_api
from .model_growth import benchmark_model_growth
from .timing import time_interleaved

AXES: dict[str, list[Any]] = {
    "k": [1, 3, 32, 100],
    "width": [8, 51, 128, 256, 1024],
    "depth": [0, 1, 4, 8],
    "batch": [1, 2, 4, 8, 16, 64, 1024, 65536],
    "steps": [1, 100, 1000],
    "dtype": [torch.float64],
    "threads": [1],
}
BASE_CASES = [
    Case("rollout", "rollout", batch=32, steps=5),
    Case("control gradient", "plan", m=1, mix="step", activation="relu", batch=32, steps=2),
    Case("training step", "train_steps", batch=32, examples=3, points=1),
]
GROWTH_AXES = [("train-large", "batch"), ("rollout-batch", "batch"), ("rollout-batch", "steps"), ("mpc", "steps")]


def _replace_axis(base: Case, axis: str, value: Any) -> Case:
    if axis == "width":
        return replace(base, hidden=(value, value))
    if axis == "depth":
        return replace(base, hidden=(64,) * value)
    if axis == "threads":
        return base
    return replace(base, **{axis: value})


def _run_on_backend(backend: str, run: Callable[[], Any]) -> None:
    with fe_fast.use_backend(backend):
        run()


def _time_backends(case: Case) -> dict[str, float]:
    run = fe_fast_api.build_workload(case)
    workloads = {backend: partial(_run_on_backend, backend, run) for backend in ("auto", "torch")}
    timings = time_interleaved(workloads, rounds=3, block_seconds=0.03)
    return {backend: timing.median for backend, timing in timings.items()}


def benchmark_sweep(device: str) -> Iterator[dict[str, Any]]:
    default_thread_count = torch.get_num_threads()
    for base in BASE_CASES:
        for axis, values in AXES.items():
            if axis == "steps" and not base.steps:
                continue
            for value in values:
                case = _replace_axis(replace(base, device=device), axis, value)
                torch.set_num_threads(value if axis == "threads" else default_thread_count)
                yield {"task": base.name, "axis": axis, "value": str(value), **_time_backends(case)}
    torch.set_num_threads(default_thread_count)


def benchmark_growth(device: str) -> Iterator[dict[str, Any]]:
    for name, axis in GROWTH_AXES:
        small_case = replace(CASES[name], device=device)
        large_case = replace(small_case, **{axis: 10 * getattr(small_case, axis)})
        cases = {"small": small_case, "large": large_case}
        workloads = {size: fe_fast_api.build_workload(case) for size, case in cases.items()}
        medians = {size: timing.median for size, timing in time_interleaved(workloads, rounds=3).items()}
        peak_memory = {f"{size}_mib": measure_footprint(case, FE_FAST)["peak_mib"] for size, case in cases.items()}
        yield {"case": name, "axis": axis, **medians, **peak_memory}
    yield from benchmark_model_growth(device)
