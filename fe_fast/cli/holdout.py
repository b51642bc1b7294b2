"""Chooses the data that `fe-fast train` keeps for its closing evaluation."""

from collections.abc import Sequence
from typing import NamedTuple

from ..evaluation.scoring import ADAPT_FRACTION
from .logs import check_system_names

# With fewer systems, training cannot spare one, and the end of each recording is held out instead.
MIN_SYSTEM_COUNT = 4
HELD_OUT_FRACTION = 0.2  # of the systems, or of each system's steps


class Holdout(NamedTuple):
    training_systems: list[str]
    scored_systems: list[str]
    adapt_fraction: float  # of a scored system's steps. If it is also a training system, only those are trained on.
    description: str


def choose_holdout(names: Sequence[str], requested: Sequence[str] | None) -> Holdout:
    """`requested` is None for the default, and empty to train on every system."""
    if requested is None:
        count = round(HELD_OUT_FRACTION * len(names)) if len(names) >= MIN_SYSTEM_COUNT else 0
        # Names often follow a parameter's order, so these are spread evenly and avoid both ends.
        requested = [names[(index + 1) * (len(names) - 1) // (count + 1)] for index in range(count)]
    check_system_names("--held-out", requested, names)
    training_names = [name for name in names if name not in requested]
    if not training_names:
        raise ValueError(f"--held-out names all {len(names)} systems, which leaves none to train on")
    if not requested:
        description = (
            f"The last {HELD_OUT_FRACTION:.0%} of each system was held out of training. These scores are for new "
            "recordings of the same systems, and say nothing about a new system."
        )
        return Holdout(training_names, training_names, 1 - HELD_OUT_FRACTION, description)
    held_out_names = [name for name in names if name in requested]
    description = f"Held out of training: {', '.join(held_out_names)}."
    return Holdout(training_names, held_out_names, ADAPT_FRACTION, description)
