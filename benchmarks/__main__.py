"""Runs the benchmarks, and writes their data, tables and plot to benchmarks/results/DEVICE.

Parts that are not run keep their earlier results, if those are from the same machine and versions.
"""

import argparse
import json
import platform
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import torch

from fe_fast.backends import cpp

from . import interfaces, models, peers, report, sweep, training
from .cases import SUITES
from .report import Row
from .timing import measure_sgemm_rate

REPORTED_PACKAGES = ("torch", "triton", "jax", "diffrax", "torchdiffeq", "torchode")


def _benchmark_suite(name: str, device: str) -> Iterable[Row]:
    with_footprints = name == "workloads" and device == "cpu"
    for case in SUITES[name]:
        yield from peers.benchmark_case(replace(case, device=device), with_footprints)


def _benchmark_drop_ins(device: str) -> Iterable[Row]:
    return interfaces.benchmark_drop_ins() if device == "cpu" else []


# Each part maps a device to result rows.
PARTS: dict[str, Callable[[str], Iterable[Row]]] = {
    **{name: partial(_benchmark_suite, name) for name in SUITES},
    "models": models.benchmark_models,
    "training": training.benchmark_training,
    "training-growth": training.benchmark_training_growth,
    "drop-ins": _benchmark_drop_ins,
    "calls": interfaces.benchmark_calls,
    "sweep": sweep.benchmark_sweep,
    "growth": sweep.benchmark_growth,
}


def _describe_hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name()
    model_names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model_names[0] if model_names else platform.machine()
    return f"{processor} ({cpp.list_instruction_sets()[0]}), {torch.get_num_threads()} threads"


def _describe_versions() -> str:
    installed = packages_distributions()
    package_versions = [f"{name} {version(name)}" for name in REPORTED_PACKAGES if name in installed]
    return ", ".join([f"Python {platform.python_version()}", *package_versions])


def _load_results(data_path: Path, machine: dict[str, str]) -> dict[str, Any]:
    """Returns the stored results, or an empty dict if there are none for this hardware and these versions."""
    if not data_path.exists():
        return {}
    results = json.loads(data_path.read_text())
    is_same_machine = machine.items() <= results["machine"].items()
    return results if is_same_machine else {}


def _round_floats(row: Row) -> Row:
    """Rounds to four significant digits."""
    return {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    unknown_parts = set(options.parts) - set(PARTS)
    if unknown_parts:
        parser.error(f"unknown parts: {', '.join(unknown_parts)}; expected any of {', '.join(PARTS)}")

    output_directory = options.out / options.device
    output_directory.mkdir(parents=True, exist_ok=True)
    data_path = output_directory / "data.json"
    report_path = output_directory / "README.md"

    machine = {"hardware": _describe_hardware(options.device), "versions": _describe_versions()}
    results = _load_results(data_path, machine)
    if not results or "workloads" in options.parts:
        results["machine"] = machine | {"sgemm": measure_sgemm_rate(options.device)}

    for part in options.parts:
        results[part] = []
        for row in PARTS[part](options.device):
            rounded_row = _round_floats(row)
            results[part].append(rounded_row)
            print(*rounded_row.values(), flush=True)
        one_row_per_line = json.dumps(results).replace("}, ", "},\n")
        data_path.write_text(one_row_per_line + "\n")
        report_path.write_text(report.format_page(results))
    if "workloads" in results:
        report.plot_speedups(results, output_directory / "speed.png")
    print(f"The tables are in {report_path}")


if __name__ == "__main__":
    main()
