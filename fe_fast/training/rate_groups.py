"""Prepares a function encoder for systems whose states respond faster or more slowly, each by its own factor.

A robot on ice, or an arm with another load, differs from the training systems largely in that way. So the learned
states and the nets are divided into groups, and scaling the coefficients of a group's nets should scale the rates of
its states alone. Training enforces that with random factors, and the prior allows for such factors.

Both matter for a few noisy systems. Many systems, or clean ones, show the directions in which their family varies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.dynamics import Dynamics
from ..models.function_encoder import FunctionEncoder
from .sampler import draw_uniforms

MIN_NETS_PER_GROUP = 2
# Standard deviations of a factor's logarithm. They apply in full from this relative error for one system, or from
# twice that for four, and fall with its square below.
TRAINING_STD, PRIOR_STD, FULL_RELATIVE_ERROR = 0.3, 0.5, 0.1
MIN_STRENGTH = 0.1  # below it, the factors gain nothing and still cost accuracy


class RateGroups(NamedTuple):
    """On the CPU."""

    state_groups: Tensor  # [d]
    net_groups: Tensor  # [k]
    strength: float  # from 0 to 1

    def draw_factors(self, seeds: Sequence[int], window_count: int) -> Tensor:
        """`[seeds, window_count, d, k]`. A net that changes only its own group's states is unaffected by them."""
        bound, shape = 3**0.5 * TRAINING_STD * self.strength, (window_count, len(self.net_groups))
        logarithms = draw_uniforms([~seed for seed in seeds], shape, -bound, bound, torch.float32)
        return (logarithms[..., None, self.net_groups] - logarithms[..., self.state_groups, None]).exp()

    def compute_covariance(self, coefficients: Tensor) -> Tensor:
        """`[q, k, k]`: what a new system's factors add to the covariance of the training `coefficients` `[S, q, k]`."""
        samples = coefficients.cpu().double().transpose(0, 1)
        is_same_group = self.net_groups[:, None] == self.net_groups
        return (PRIOR_STD * self.strength) ** 2 * is_same_group * (samples.mT @ samples) / len(coefficients)


def find_rate_groups(model: Dynamics, relative_error: float, system_count: int) -> RateGroups | None:
    """None if they would not help. With `per_dim`, each state has its own coefficients, and so one group serves."""
    if not isinstance(model, FunctionEncoder):
        return None
    strength = min((relative_error / FULL_RELATIVE_ERROR) ** 2 / system_count, 1)
    if strength < MIN_STRENGTH:
        return None
    (q, k), learned = model.prior.mean.shape, list(model.structure.learned)
    group_count = max(min(len(learned), k // MIN_NETS_PER_GROUP), 1) if q == 1 else 1
    state_groups = torch.zeros(model.state_dim, dtype=torch.int64)
    state_groups[learned] = torch.arange(len(learned)) % group_count
    return RateGroups(state_groups, torch.arange(k) % group_count, strength)
