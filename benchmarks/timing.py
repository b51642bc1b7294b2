"""Times several functions in interleaved rounds, so that drift in machine speed affects all of them equally."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

IDLE_POLL_SECONDS = 0.02
MAX_IDLE_POLLS = 100


class Timing(NamedTuple):
    """Quartiles of the duration of one call, in seconds."""

    median: float
    lower_quartile: float
    upper_quartile: float


def time_once(function: Callable[[], Any]) -> float:
    uses_gpu = torch.cuda.is_initialized()
    start = time.perf_counter()
    function()
    if uses_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def wait_until_idle() -> None:
    """Waits until this process uses under 10% of a core, or for at most `MAX_IDLE_POLLS` polls.

    After a call returns, thread pools keep spinning and XLA frees memory asynchronously.
    """
    for _ in range(MAX_IDLE_POLLS):
        start_cpu_time = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        if time.process_time() - start_cpu_time < IDLE_POLL_SECONDS / 10:
            return


def time_interleaved(
    functions: Mapping[str, Callable[[], Any]], rounds: int = 7, block_seconds: float = 0.15
) -> dict[str, Timing]:
    """In each round, calls each function repeatedly for `block_seconds`, and at least once."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for function in functions.values():
        time_once(function)  # warm-up
    for _ in range(rounds):
        for name, function in functions.items():
            wait_until_idle()
            deadline = time.perf_counter() + block_seconds
            durations = [time_once(function)]
            while time.perf_counter() < deadline:
                durations.append(time_once(function))
            # The first call of a block is a warm-up, unless it is the only one.
            samples[name] += durations[1:] or durations

    timings = {}
    for name, durations in samples.items():
        lower_quartile, median, upper_quartile = statistics.quantiles(durations, n=4, method="inclusive")
        timings[name] = Timing(median, lower_quartile, upper_quartile)
    return timings


def measure_sgemm_rate(device: str) -> float:
    """Returns the FLOP/s of torch's 2048 x 2048 float32 matrix product."""
    matrix = torch.randn(2048, 2048, device=device)
    timings = time_interleaved({"sgemm": lambda: matrix @ matrix}, rounds=5)
    return 2 * 2048**3 / timings["sgemm"].median
