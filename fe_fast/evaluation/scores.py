"""The numbers that an evaluation yields for one system. H is the horizon and d the number of states."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .residuals import Residual

METHOD_LABELS = {
    "model": "Model",
    "forecaster": "Forecaster",
    "unadapted": "Unadapted",
    "arx": "Linear ARX",
    "no_change": "No change",
}


class ExamplePaths(NamedTuple):
    """N consecutive windows, with continuous angles."""

    times: np.ndarray  # [N, H + 1], in recorded time since the system's first row
    measured: np.ndarray  # [N, H + 1, d]
    predicted: np.ndarray  # [N, H + 1, d]
    half_widths: np.ndarray  # [N, H + 1, d], of the 95% intervals


@dataclass(frozen=True, eq=False)
class SystemScore:
    name: str
    adapted_duration: float
    window_count: int
    times: np.ndarray  # [H], the mean time from a window's start to each of its steps
    errors: dict[str, np.ndarray]  # by method: RMS errors [H, d] in the data's units; infinite after a divergence
    coverage: np.ndarray  # [H, d], the fraction of measurements inside the model's 95% intervals
    diverged_count: int  # the windows in which the model's prediction is not finite
    residual: Residual
    examples: ExamplePaths
