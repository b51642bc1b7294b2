"""The training systems' coefficients, which are parameters beside the weights."""

from typing import NamedTuple

import torch
from torch import Tensor

MOMENTUM, VARIANCE_DECAY, MAX_DIRECTION = 0.9, 0.95, 3
# Directions in which the systems differ little are shrunk at this rate, relative to the learning rate and the largest
# direction. The family then has as few dimensions as the data needs, which makes it extrapolate along them.
SHRINKAGE, SHRINKAGE_INTERVAL = 0.06, 10


class CoefficientState(NamedTuple):
    coefficients: Tensor  # [S, q, k]
    momentum: Tensor
    variance: Tensor  # one for all entries, so that a direction without a gradient stays where it is


def update_coefficients(state: CoefficientState, gradient: Tensor, learning_rate: Tensor) -> CoefficientState:
    """One step of Adam. A CUDA graph replays it, so it reads no value."""
    momentum = state.momentum.lerp(gradient, 1 - MOMENTUM)
    mean_square = gradient.square().mean()
    variance = torch.where(state.variance > 0, state.variance.lerp(mean_square, 1 - VARIANCE_DECAY), mean_square)
    direction = (momentum / (variance.sqrt() + 1e-30)).clamp(-MAX_DIRECTION, MAX_DIRECTION)
    return CoefficientState(state.coefficients.addcmul(direction, learning_rate, value=-1), momentum, variance)


def shrink_coefficients(state: CoefficientState, learning_rate: float, length_factor: float) -> CoefficientState:
    """The shrinkage of `SHRINKAGE_INTERVAL` steps."""
    rate = length_factor**2 * SHRINKAGE * SHRINKAGE_INTERVAL * learning_rate
    return state._replace(coefficients=_shrink_weak_directions(state.coefficients, rate))


def _shrink_weak_directions(coefficients: Tensor, rate: float) -> Tensor:
    """Soft thresholding of the singular values, which spares the largest."""
    deviations = (coefficients - coefficients.mean(0)).transpose(0, 1)
    eigenvalues, directions = torch.linalg.eigh((deviations.mT @ deviations).cpu().double())
    sizes = (eigenvalues / (eigenvalues[:, -1:] + 1e-300)).clamp(min=0).sqrt()
    fractions = (rate / (sizes + 0.01)).clamp(max=1) * (1 - sizes)
    projection = ((directions * fractions[:, None]) @ directions.mT).to(coefficients)
    return coefficients - (deviations @ projection).transpose(0, 1)
