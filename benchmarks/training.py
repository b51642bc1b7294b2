"""Whole calls of `train`: their time and accuracy by the number of steps, and their growth with the data."""

import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch

import fe_fast
from fe_fast.demos import systems
from fe_fast.training import windows

from .accuracy.families import FamilyStudy
from .footprint import read_status_mib

# The learning rate falls to 0 over a run, so a model of a given accuracy comes soonest from a run of the right length.
STEP_COUNTS, SEEDS = (1000, 1500, windows.STEPS), range(3)
GROWTH_STEPS, DT = 100, 0.05
GROWTH_SIZES = {"systems": ((100, 100), (1000, 100)), "rows": ((100, 1000), (100, 10_000))}  # systems and their rows
RUN_ROWS = 100


def benchmark_training(device: str) -> Iterator[dict[str, Any]]:
    """Medians over the seeds, for the accuracy study `van-der-pol`."""
    study = FamilyStudy()
    for step_count in STEP_COUNTS:
        results = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            states, times = study.apply_noise_and_scales(*study.simulate_training_data())
            model, start_time = fe_fast.FunctionEncoder().to(device), time.perf_counter()
            fe_fast.train(model, states, times, progress=False, steps=step_count)
            seconds = time.perf_counter() - start_time
            results.append((seconds, *study.compute_errors(model.cpu())))
        seconds, inside, outside = map(median, zip(*results, strict=True))
        yield {"steps": step_count, "seconds": seconds, "inside": inside, "outside": outside}


def benchmark_training_growth(device: str) -> Iterator[dict[str, Any]]:
    """Each size runs in a fresh process, so that its peak memory is its own."""
    for axis, sizes in GROWTH_SIZES.items():
        for system_count, row_count in sizes:
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                result = executor.submit(measure_training, device, system_count, row_count).result()
            yield {"axis": axis, "systems": system_count, "rows": system_count * row_count, **result}


def measure_training(device: str, system_count: int, row_count: int) -> dict[str, float]:
    """`step` is the median time between two losses, and `peak_mib` the rise of the host's peak resident set."""
    torch.manual_seed(0)
    times = DT * torch.arange(RUN_ROWS)
    field = systems.van_der_pol(torch.empty(system_count, 1).uniform_(0.5, 2.5))
    states = systems.simulate(field, torch.empty(system_count, row_count // RUN_ROWS, 2).uniform_(-2, 2), times)
    model, loss_times = fe_fast.FunctionEncoder().to(device), []
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak RSS
    baseline_mib, start_time = read_status_mib("VmRSS"), time.perf_counter()
    options = {"steps": GROWTH_STEPS, "callback": lambda count, loss: loss_times.append(time.perf_counter())}
    fe_fast.train(model, states, times, progress=False, **options)
    return {
        "seconds": time.perf_counter() - start_time,
        "step": median(later - earlier for earlier, later in pairwise(loss_times)),
        "peak_mib": read_status_mib("VmHWM") - baseline_mib,
    }
