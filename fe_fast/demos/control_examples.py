"""The command line and the timing report that examples/ilqr.py and examples/mppi.py share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

ONLINE_LABEL, FIXED_LABEL = "Online updates", "Fixed coefficients"


class Episode(NamedTuple):
    states: Tensor  # [ticks + 1, d]
    tick_seconds: Tensor  # the controller's computation time in each tick


def parse_options(description: str | None, default_figure: str, default_ticks: int) -> argparse.Namespace:
    """Also creates the figure's directory."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(default_figure))
    parser.add_argument("--steps", type=int, default=1000, help="number of training steps")
    parser.add_argument("--ticks", type=int, default=default_ticks)
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    return options


def train_and_run_episodes(
    options: argparse.Namespace, train_model: Callable[[int], Any], run_episode: Callable[..., Episode]
) -> dict[str, Episode]:
    """Runs one episode that keeps adapting after the plant changes, and one that does not."""
    torch.manual_seed(0)
    model = train_model(options.steps)
    return {
        ONLINE_LABEL: run_episode(model, options.ticks, adapt_after_change=True),
        FIXED_LABEL: run_episode(model, options.ticks, adapt_after_change=False),
    }


def print_tick_times(episodes: dict[str, Episode], description: str) -> None:
    median_ms, p99_ms = 1e3 * episodes[ONLINE_LABEL].tick_seconds.quantile(torch.tensor([0.5, 0.99]))
    print(f"One tick ({description}): median {median_ms:.1f} ms, 99th percentile {p99_ms:.1f} ms")
