"""The models' calls, against the same mathematics in JAX under `jit`.

Each workload is a module with a function `build_comparisons(device)`, which yields a `Comparison` for each size.
"""

from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

from ..implementations import has_jax
from .comparison import time_comparison

# Modules are imported on use, because they need JAX.
WORKLOAD_MODULES = {
    "fit": "fit",
    "model-rollout": "rollout",
    "model-adapt": "adapt",
    "online": "online",
    "linearize": "linearize",
    "mppi-tick": "mppi_tick",
}


def benchmark_models(device: str, names: Iterable[str] = WORKLOAD_MODULES, rounds: int = 7) -> Iterator[dict[str, Any]]:
    """Yields no rows unless JAX is installed and supports `device`."""
    if not has_jax(device):
        return
    for name in names:
        module = import_module(f".{WORKLOAD_MODULES[name]}", __name__)
        for comparison in module.build_comparisons(device):
            yield time_comparison(comparison, rounds)
