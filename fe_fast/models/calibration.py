"""What a model knows about its data and itself besides its weights: its time scales and its noise."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor, nn

_NUMBERS = ("time_scale", "sample_interval", "max_step", "is_trained")
# The horizons of an `IntervalFit` start here, in units of the time scale, and double from each to the next.
FIRST_HORIZON, HORIZON_COUNT = 2**-6, 14
DEFAULT_SOURCE_WEIGHTS = (1.0, 1.0, 0.0, 0.0)  # the noise as estimated from single steps, and no persistent error


class Noise(NamedTuple):
    """Variances `[..., d]` of scaled states divided by the gain, which is how all errors are measured."""

    process: Tensor  # gained in one unit of time; it includes the model's own error
    measurement: Tensor

    def get_variance(self, dt: Tensor | float) -> Tensor:
        """Of a prediction over a short time `dt` that starts from a measurement."""
        return self.process * dt + 2 * self.measurement


class IntervalFit(NamedTuple):
    """How the errors of long predictions compare with the sources in uncertainty.py. In float64 on the CPU."""

    source_weights: Tensor  # [sources], of their variances
    factors: Tensor  # [HORIZON_COUNT, d], of the standard deviation
    # The logarithm of a further factor is linear in the coefficients, within the range of the training systems.
    system_terms: Tensor  # [3 + q k, d]: its minimum, maximum, intercept and slopes; [3, d] if it is constant

    @staticmethod
    def make_default(d: int) -> "IntervalFit":
        weights = torch.tensor(DEFAULT_SOURCE_WEIGHTS, dtype=torch.float64, device="cpu")
        return IntervalFit(weights, weights.new_ones(HORIZON_COUNT, d), weights.new_zeros(3, d))


class Calibration(nn.Module):
    """Times are scaled. They are Python numbers, so that using them neither waits for a GPU nor breaks a graph.

    Attributes:
        time_scale: The state moves by about two standard deviations in this time. A longer step is a gap.
        sample_interval: The typical step of the first training data, and the delay between the controls of a history.
        max_step: The longest RK4 step that integrates the model accurately.
        interval_fit: None until training ends.
    """

    process_variance: Tensor  # [d]
    measurement_variance: Tensor  # [d]
    interval_fit: IntervalFit | None = None

    def __init__(self, d: int) -> None:
        super().__init__()
        self.register_buffer("process_variance", torch.zeros(d))
        self.register_buffer("measurement_variance", torch.zeros(d))
        self.time_scale, self.sample_interval, self.max_step, self.is_trained = 1.0, 0.1, 0.1, False

    def get_noise(self) -> Noise:
        return Noise(self.process_variance, self.measurement_variance)

    def set_noise(self, noise: Noise) -> None:
        self.process_variance, self.measurement_variance = (variance.to(self.process_variance) for variance in noise)

    def get_extra_state(self) -> Tensor:
        numbers = torch.tensor([getattr(self, name) for name in _NUMBERS], dtype=torch.float64, device="cpu")
        return torch.cat([numbers, *(part.flatten() for part in self.interval_fit or ())])

    def set_extra_state(self, state: Tensor) -> None:
        *times, is_trained = state[: len(_NUMBERS)].tolist()
        if len(times) != 3 or not all(0 < time < inf for time in times):
            raise ValueError(f"{', '.join(_NUMBERS[:3])} must be positive and finite, got {times}")
        self.interval_fit = self._read_interval_fit(state[len(_NUMBERS) :].to("cpu", torch.float64, copy=True))
        self.time_scale, self.sample_interval, self.max_step = times
        self.is_trained = bool(is_trained)

    def _read_interval_fit(self, values: Tensor) -> IntervalFit | None:
        if len(values) == 0:
            return None
        source_count, d = len(DEFAULT_SOURCE_WEIGHTS), len(self.process_variance)
        weights, factors, terms = values.tensor_split([source_count, source_count + HORIZON_COUNT * d])
        is_valid = values.isfinite().all() and (weights >= 0).all() and (factors > 0).all()
        if len(terms) < 3 * d or len(terms) % d or not is_valid:
            raise ValueError(f"interval_fit must be finite, have positive factors and suit {d} states, got {values}")
        return IntervalFit(weights, factors.view(-1, d), terms.view(-1, d))
