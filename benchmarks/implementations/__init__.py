"""The implementations under comparison. Each has one builder per task, which returns a case's `Workload`."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from ..cases import Case, Workload
from . import fe_fast_api, solver_peers, torch_peers

FE_FAST = "fe_fast"


def has_jax(device: str) -> bool:
    if not all(find_spec(package) for package in ("jax", "optax", "diffrax")):
        return False
    from . import jax_peers

    return jax_peers.has_device(device)


def get_builders(case: Case) -> dict[str, Callable[[], Workload]]:
    """Returns a builder for each installed implementation that supports `case`, with fe_fast first."""
    builders: dict[str, Callable[[Case], Workload]] = {FE_FAST: fe_fast_api.build_workload}
    if case.task in torch_peers.BUILDERS:
        variants = torch_peers.CPU_VARIANTS if case.device == "cpu" else torch_peers.CUDA_VARIANTS
        for variant in variants:
            builders[variant] = partial(torch_peers.BUILDERS[case.task], variant=variant)
    if case.device != "cpu":
        builders[f"{FE_FAST} graphed"] = fe_fast_api.build_graphed_workload
    if case.task == "shoot" or case.is_plain_rollout:
        for package, build in solver_peers.BUILDERS[case.task].items():
            if find_spec(package):
                builders[package] = build
    if has_jax(case.device):
        from . import jax_peers

        builders |= jax_peers.get_builders(case)
    return {name: partial(build, case) for name, build in builders.items()}
