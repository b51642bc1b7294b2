"""Measures the first-call time and the peak memory of one implementation, in a subprocess."""

import ctypes
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .cases import CASES, Case
from .implementations import get_builders
from .timing import time_once


def measure_footprint(case: Case, implementation: str) -> dict[str, float]:
    overrides = json.dumps({"device": case.device, "batch": case.batch, "steps": case.steps})
    command = [sys.executable, "-m", __name__, case.name, implementation, overrides]
    output = subprocess.check_output(command, text=True)
    return json.loads(output.splitlines()[-1])


def read_status_mib(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    kib = int(status.split(f"{field}:")[1].split()[0])
    return kib / 1024


def measure_peak_memory(run: Callable[[], Any], device: str) -> float:
    """In MiB, during one call of `run` in this process.

    On the CPU it is the increase in peak RSS, so it includes a compiler's memory. On a GPU it is the peak of torch's
    allocator.
    """
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() / 2**20
    ctypes.CDLL(None).malloc_trim(0)  # freed memory that is still resident would hide new allocations
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak RSS
    baseline_mib = read_status_mib("VmRSS")
    run()
    return read_status_mib("VmHWM") - baseline_mib


def _measure_in_process(case: Case, implementation: str) -> dict[str, float]:
    """Measures the first two calls."""
    torch.ones(1, requires_grad=True).backward()  # excludes autograd's start-up from the measurement
    run, durations = get_builders(case)[implementation](), []
    peak_mib = measure_peak_memory(lambda: durations.extend(time_once(run) for _ in range(2)), case.device)
    return {"first_call": durations[0], "peak_mib": peak_mib}


def main() -> None:
    case_name, implementation, overrides = sys.argv[1:]
    case = replace(CASES[case_name], **json.loads(overrides))
    print(json.dumps(_measure_in_process(case, implementation)))


if __name__ == "__main__":
    main()
