"""Times each public interface, and the drop-ins against the code that they replace."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import fe_fast
from fe_fast.demos import systems
from fe_fast.dropin import compute_coefficients_ls, predict_with_encoder
from tests.libraries import EXAMPLES, is_installed

from .cases import CASES
from .implementations import torch_peers
from .planner import build_planner_jobs
from .timing import time_interleaved


def benchmark_calls(device: str) -> Iterator[dict[str, Any]]:
    """Times each public call with the notebook's net sizes and no gradients."""
    times = torch.linspace(0, 5, 100, device=device)
    model, family = fe_fast.FunctionEncoder().to(device), systems.van_der_pol(torch.linspace(0.5, 2.5, 16).to(device))
    fe_fast.train(
        model, systems.simulate(family, torch.randn(16, 2).to(device), times), times, progress=False, steps=500
    )
    net = model.requires_grad_(False).net
    modules = torch.nn.ModuleList(net.to_modules()).requires_grad_(False)
    for system_count in (1, 256):
        x0 = torch.randn(system_count, 2, device=device)
        states = systems.simulate(systems.van_der_pol(1.0), x0, times)
        x, x_next = states[:, :-1], states[:, 1:]
        dt = times.diff()[None]
        coefficients = model.adapt(states, times)
        features = net(x)
        functions: dict[str, Callable[[], Any]] = {
            "GroupedMLP": partial(net, x),
            "increments": partial(fe_fast.increments, net, x, dt),
            "least_squares": partial(fe_fast.least_squares, features, x_next),
            "rollout": partial(fe_fast.rollout, net, x[:, 0], times, coefficients),
            "rollout, tsit5": partial(fe_fast.rollout, net, x[:, 0], times, coefficients, method="tsit5"),
            "model.adapt": partial(model.adapt, states, times),
            "model.adapt_pairs": partial(model.adapt_pairs, x, x_next, dt),
            "model.rollout": partial(model.rollout, x[:, 0], times, coefficients),
            "estimator.update, one step": partial(model.online(coefficients).update, x[:, 0], x_next[:, 0], 0.05),
            "compute_coefficients_ls, modules": partial(compute_coefficients_ls, modules, states, dt),
        }
        for name, timing in time_interleaved(functions, rounds=3, block_seconds=0.05).items():
            yield {"call": name, "systems": system_count, "median": timing.median}


def _time_before_and_after(job: str, before: Callable[[], Any], after: Callable[[], Any]) -> dict[str, Any]:
    timings = time_interleaved({"before": before, "after": after}, rounds=5)
    return {"job": job, "before": timings["before"].median, "after": timings["after"].median}


def benchmark_drop_ins() -> Iterator[dict[str, Any]]:
    case = CASES["rollout-one"]
    modules = case.build_net().to_modules()
    drop_in = partial(predict_with_encoder, modules, case.data.coefficients[0], case.data.x0[0], [0, 5], 500)
    yield _time_before_and_after(
        "notebook: predict_with_encoder, 500 points", torch_peers.build_rollout(case, "loop"), torch.no_grad()(drop_in)
    )
    for job in build_planner_jobs():
        yield _time_before_and_after(*job)
    examples = {"FunctionEncoder with residuals": partial(EXAMPLES["FunctionEncoder"], average=True)}
    for library, build_example in (EXAMPLES | examples).items():
        if not is_installed(library.split()[0]):
            continue
        original = build_example()
        accelerated = build_example()
        fe_fast.accelerate(accelerated.model)
        yield _time_before_and_after(f"{library}: training step", original.train, accelerated.train)
        yield _time_before_and_after(
            f"{library}: 50 steps of {original.rollouts} trajectories", original.roll_out(50), accelerated.roll_out(50)
        )
