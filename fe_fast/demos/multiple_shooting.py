"""Fits the cubic spiral of DiffEqFlux's multiple-shooting page with three training configurations."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.animation import PillowWriter
from torch import Tensor

from ..models.neural_ode import NeuralODE
from ..ops.shooting import group_ranges
from ..training.train import train
from .plotting import add_legend, create_subplots
from .systems import cubic_spiral, simulate

TIMES = torch.linspace(0, 5, 30)
# The DiffEqFlux page does not normalize the data, hence rescale=False.
SETTINGS: dict[str, dict[str, Any]] = {
    "Groups of 3, continuity term 200": {"group_size": 3, "continuity_term": 200, "rescale": False},
    "Single shooting": {"group_size": len(TIMES), "rescale": False},
    "Growing groups (default)": {},
}
ANIMATION_FILE_NAMES = {
    "Groups of 3, continuity term 200": "multiple_shooting.gif",
    "Single shooting": "single_shooting.gif",
}
MAX_FRAMES = 40


class FitResult(NamedTuple):
    model: NeuralODE
    weight_history: list[Tensor]  # one entry per training callback
    error: float  # mean squared error of one rollout over all of TIMES


def simulate_spiral() -> Tensor:
    """Returns the states `[len(TIMES), 2]` of the cubic spiral."""
    x0 = torch.tensor([2.0, 0.0], dtype=torch.float64)
    return simulate(cubic_spiral, x0, TIMES.double(), substeps=32).float()


def fit_spiral(states: Tensor, seed: int, **settings: Any) -> FitResult:
    """Trains a neural ODE on `states`. `settings` are passed to `train`."""
    torch.manual_seed(seed)
    model = NeuralODE([2, 16, 2], input_map=3).to(states.device)
    weight_history = []

    def record_weight(*_: Any) -> None:
        weight_history.append(model.net.weight.detach().to("cpu", copy=True))

    train(model, states, TIMES, progress=False, callback=record_weight, **settings)
    prediction = model.rollout(states[0], TIMES)
    error = (prediction - states).square().mean().item()
    return FitResult(model.cpu(), weight_history, error)


@torch.no_grad()
def save_comparison(path: Path, states: Tensor, results: dict[str, FitResult]) -> None:
    figure, axes = create_subplots(1, len(results), width=4.2, height=3.6, sharey=True)
    dense_times = torch.linspace(0, 5, 300)
    for ax, (name, result) in zip(axes, results.items(), strict=True):
        solution = result.model.rollout(states[0], dense_times)
        for dimension, label in enumerate("xy"):
            color = f"C{dimension}"
            ax.plot(TIMES, states[:, dimension], "o", color=color, markersize=4, label=f"{label}, data")
            ax.plot(dense_times, solution[:, dimension], color=color, label=f"{label}, one solve from t = 0")
        ax.set(title=f"{name}\nerror {result.error:.2g}", xlabel="t", ylim=(-2.5, 2.5))
    add_legend(figure)
    figure.savefig(path, dpi=130)


@torch.no_grad()
def save_animation(path: Path, states: Tensor, name: str, result: FitResult) -> None:
    """Animates each shooting group's prediction during training. Overwrites the weights of `result.model`."""
    figure, ax = create_subplots(1, 1, width=6, height=3.6)
    ax.plot(TIMES, states[:, 0], "o", color="0.6", markersize=8)
    ax.set(xlabel="t", ylabel="x", ylim=(-2.5, 2.5))
    groups = group_ranges(len(TIMES), SETTINGS[name]["group_size"])
    lines = {group: ax.plot([], [], ".-")[0] for group in groups}
    last_step = len(result.weight_history) - 1
    frame_steps = torch.linspace(0, last_step, MAX_FRAMES).long().unique().tolist()

    writer = PillowWriter(fps=10)
    with writer.saving(figure, path, dpi=80):
        for step in frame_steps:
            result.model.net.weight.copy_(result.weight_history[step])
            for group, line in lines.items():
                prediction = result.model.rollout(states[group[0]], TIMES[group])
                line.set_data(TIMES[group], prediction[:, 0])
            ax.set_title(f"{name}: improvement {step + 1}")
            writer.grab_frame()


def run_demo(output_directory: Path, seed: int, steps: int | None, device: torch.device) -> None:
    states = simulate_spiral()
    results = {}
    print(f"{'Method':36}{'Whole-span error':>18}{'Seconds':>10}")
    for name, settings in SETTINGS.items():
        start_time = time.perf_counter()
        results[name] = fit_spiral(states.to(device), seed, steps=steps, **settings)
        elapsed_seconds = time.perf_counter() - start_time
        print(f"{name:36}{results[name].error:18.2g}{elapsed_seconds:10.1f}")
    save_comparison(output_directory / "shooting_comparison.png", states, results)
    for name, file_name in ANIMATION_FILE_NAMES.items():
        save_animation(output_directory / file_name, states, name, results[name])
