"""Times single workloads of the models, and prints their table. It writes no results."""

import argparse
from pathlib import Path

from ..implementations import has_jax
from ..report import format_models
from . import WORKLOAD_MODULES, benchmark_models, trained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOAD_MODULES), help=", ".join(WORKLOAD_MODULES))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cache", type=Path, help="a directory that keeps the trained models between runs")
    options = parser.parse_args()
    unknown_names = set(options.workloads) - set(WORKLOAD_MODULES)
    if unknown_names:
        parser.error(f"unknown workloads: {', '.join(unknown_names)}; expected any of {', '.join(WORKLOAD_MODULES)}")
    if not has_jax(options.device):
        parser.error(f"the peers need the `peers` extra, with a JAX that supports --device={options.device}")

    trained.cache_directory = options.cache
    print(format_models(list(benchmark_models(options.device, options.workloads, options.rounds))))


if __name__ == "__main__":
    main()
