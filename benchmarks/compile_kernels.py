"""Compiles, with no GPU, every candidate kernel for the calls that the benchmark cases make.

    python -m benchmarks.compile_kernels [--targets 80 90] [--first-tier] [suite or case ...]

Fails if a kernel has a rejected instruction, or if no candidate for a call fits a GPU's shared memory.
"""

import argparse
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

import fe_fast
from fe_fast.backends.gpu import build_kernel, get_signature
from fe_fast.backends.selection import CPP
from fe_fast.core.expression import Expression
from fe_fast.core.expression_builder import ExpressionBuilder
from fe_fast.core.signatures import Signature
from fe_fast.kernels import candidates
from fe_fast.kernels.launch import Launcher, find_rejected_instruction
from fe_fast.ops.sensitivities import sensitivities

from .cases import select_cases
from .implementations import fe_fast_api


class GpuSpec(NamedTuple):
    shared_kib: int  # shared memory limit of one program
    multiprocessor_count: int


GPU_SPECS = {80: GpuSpec(163, 108), 86: GpuSpec(99, 82), 89: GpuSpec(99, 128), 90: GpuSpec(227, 132)}


class KernelResources(NamedTuple):
    name: str
    registers: int
    stack_bytes: int
    shared_kib: float
    rejected_instruction: str | None


def compile_launcher(launcher: Launcher, capability: int) -> KernelResources:
    binary = launcher.compile(capability)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack_bytes = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    shared_kib = round(binary.metadata.shared / 1024, 1)
    return KernelResources(
        binary.name, registers, stack_bytes, shared_kib, find_rejected_instruction(binary.asm["ptx"])
    )


def _run_features(activation: str, width: int, **options: Any) -> None:
    """Covers what the cases omit: input maps, all gradients of a rollout, and weighted least squares."""
    net = fe_fast.GroupedMLP([5, width, width, 2], 3, activation, [1, "sincos", 3, "cos"], bias=[True, False, True])
    x0 = torch.ones(2, 2, requires_grad=True)
    coefficients = torch.ones(2, 2, 3, requires_grad=True)
    controls = torch.ones(2, 1, 1, requires_grad=True)
    fe_fast.rollout(net, x0, [0, 1], coefficients, controls, time_input="absolute", **options)
    fe_fast.least_squares(torch.ones(999, 2, 3), torch.ones(999, 2), weights=torch.ones(999))


def _build_physics() -> Expression:
    """Of 4 states and 2 controls: a vehicle's kinematics, and one term for each other operation."""
    builder = ExpressionBuilder(6)
    (x, y, heading, speed, throttle, steering), apply = builder.inputs, builder.apply
    turn = speed * apply("sin", steering) / apply("cos", steering) / 2.7 + 0.1 * apply("atan2", y, x)
    drag = 0.3 * abs(speed) ** 1.5 + apply("tanh", 20 * speed) * apply("exp", -x * x) + apply("log", 1 + y * y)
    gear = apply("equal", apply("floor", speed), 0.0) + (speed <= 4.0)
    thrust = apply("where", throttle > 0.0, apply("sqrt", throttle) * gear, throttle)
    return builder.build([speed * apply("cos", heading), speed * apply("sin", heading), turn, thrust - drag])


def _run_tangents(batch: int, width: int = 64, **options: Any) -> None:
    """As in adaptation and linearisation: 8 nets, 4 states, 2 controls and 14 directions."""
    net, x0, controls = fe_fast.GroupedMLP([6, width, width, 4], 8), torch.ones(batch, 4), torch.ones(1, 2)
    seeds = {"x0_tangents": (4,), "coefficient_tangents": (1, 8), "control_tangents": (1, 2)}
    tensors = {name: torch.ones(*shape, 14) for name, shape in seeds.items()}
    sensitivities(net, x0, [0, 0.1], torch.ones(8), controls, **tensors, **options)


def _run_physics(**options: Any) -> None:
    """A training call whose nets ignore the position."""
    net = fe_fast.GroupedMLP([5, 64, 64, 4], 8, input_map=["ignore", "ignore", "sincos", 1, 1, 1])
    x0, coefficients = torch.ones(200, 4, requires_grad=True), torch.ones(8, requires_grad=True)
    fe_fast.rollout(net, x0, [0, 0.1], coefficients, torch.ones(1, 2), physics=_build_physics(), **options)


def _run_limits(width: int, hidden_layers: int, d: int) -> None:
    net = fe_fast.GroupedMLP([d, *[width] * hidden_layers, d])
    x0 = torch.ones(1, d, requires_grad=True)
    fe_fast.rollout(net, x0, [0, 1], torch.ones(1, requires_grad=True), method="tsit5")
    fe_fast.least_squares(torch.ones(2, 1, candidates.MAX_SOLVED_NETS), torch.ones(2, 1))


# Suites of calls that no benchmark case makes.
EXTRA_SUITES: dict[str, dict[str, Callable[[], Any]]] = {
    "features": {
        "adaptive features": partial(_run_features, "gelu", 24, method="tsit5"),
        "wide features": partial(_run_features, "softplus", 200, mix="step"),
    },
    "tangents": {
        "few tangents": partial(_run_tangents, 50),
        "many tangents": partial(_run_tangents, 2000, mix="step"),
        "wide adaptive tangents": partial(_run_tangents, 50, 200, method="tsit5"),
    },
    "physics": {
        "physics gradients": _run_physics,
        "adaptive physics gradients": partial(_run_physics, method="tsit5"),
        "physics tangents": partial(_run_tangents, 2000, physics=_build_physics()),
    },
    "limits": {
        "widest": partial(_run_limits, candidates.MAX_WIDTH, 2, candidates.MAX_COLUMNS),
        "deepest": partial(_run_limits, 16, candidates.MAX_DEPTH - 1, 1),
    },
}


def list_workloads(names: list[str]) -> Iterator[tuple[str, Callable[[], Any]]]:
    for case in select_cases([name for name in names if name not in EXTRA_SUITES]):
        yield case.name, fe_fast_api.build_workload(case)
    for name in names:
        yield from EXTRA_SUITES.get(name, {}).items()


def record_signatures(workload: Callable[[], Any]) -> list[Signature]:
    """Runs `workload` on the CPU, and returns the distinct signatures of its kernel calls."""
    # A dispatch trace turns the plan cache off, so that every call reaches `select_kernel`.
    select_kernel = mock.Mock(wraps=CPP.select_kernel)
    spy = mock.patch.multiple(CPP, select_kernel=select_kernel, select_tangent_kernel=select_kernel)
    with fe_fast.trace_dispatch(), spy:
        workload()
    signatures = [get_signature(call.args[0]) for call in select_kernel.call_args_list]
    return list(dict.fromkeys(signatures))


def compile_candidate(signature: Signature, candidate: Any, capability: int) -> list[KernelResources]:
    launchers = build_kernel(signature, candidate, torch.device("cuda")).launcher.launchers
    return [compile_launcher(launcher, capability) for launcher in launchers]


def check_signature(
    pool: Executor, name: str, signature: Signature, capability: int, tier_count: int | None
) -> Iterator[str]:
    """Prints a row for each kernel, and yields a message for each failure."""
    gpu = GPU_SPECS[capability]
    tiers = candidates.list_candidates(signature, gpu.multiprocessor_count)[:tier_count]
    futures = {
        candidate.name: pool.submit(compile_candidate, signature, candidate, capability)
        for candidate in chain.from_iterable(tiers)
    }

    any_candidate_fits = False
    for candidate_name, future in futures.items():
        kernels = future.result()
        any_candidate_fits |= all(kernel.shared_kib <= gpu.shared_kib for kernel in kernels)
        for kernel in kernels:
            usage = f"{kernel.registers}, {kernel.stack_bytes}, {kernel.shared_kib}"
            row = f"{name}, sm_{capability}, {candidate_name}, {kernel.name}, {usage}"
            print(row, flush=True)
            if kernel.rejected_instruction:
                yield f"{row}: compiles to {kernel.rejected_instruction}"
    if not any_candidate_fits:
        yield f"{name}, sm_{capability}: no candidate fits {gpu.shared_kib} KiB of shared memory"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["workloads", "published", *EXTRA_SUITES])
    parser.add_argument("--targets", nargs="+", type=int, choices=GPU_SPECS, default=[80, 86, 90])
    parser.add_argument("--first-tier", action="store_true", help="skip the candidates that are only fallbacks")
    arguments = parser.parse_args()
    print(f"Triton {triton.__version__}\ncase, target, candidate, kernel, registers, stack bytes, shared KiB")
    tier_count = 1 if arguments.first_tier else None
    failures: list[str] = []
    # Processes, since Triton's front end is Python and some versions of `ast.parse` are not thread-safe.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name, workload in list_workloads(arguments.cases):
            for signature in record_signatures(workload):
                for capability in arguments.targets:
                    failures += check_signature(pool, name, signature, capability, tier_count)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
