"""Applies one step's gradients. It reads no value and writes to no argument, so a CUDA graph can replay it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..models.dynamics import Dynamics
from ..models.family import Family
from . import soap
from .coefficients import CoefficientState, update_coefficients
from .objective import split_sums


class Parameters(NamedTuple):
    weight: Tensor
    coefficients: Tensor  # [S, q, k]


class StepState(NamedTuple):
    weight: Tensor
    optimizer: soap.SoapState
    coefficients: CoefficientState
    average: Parameters  # exponential moving averages, which a review scores, since single steps scatter around them

    def get_parameters(self) -> Parameters:
        return Parameters(self.weight, self.coefficients.coefficients)


class Schedule(NamedTuple):
    """The numbers that change from step to step, on the device."""

    step_sizes: Tensor  # the fields of `soap.StepSizes`
    learning_rate: Tensor  # the first of them
    average_fraction: Tensor


@torch.no_grad()
def apply_gradients(model: Dynamics, state: StepState, sums: Tensor, schedule: Schedule) -> tuple[StepState, Tensor]:
    """The next state and the loss, from `Objective.compute_gradients` summed over the ranks.

    If the loss is not finite, the weights stay as they are, and the caller must discard the state.
    """
    step_sizes, learning_rate, average_fraction = schedule
    loss, weight_gradient, coefficient_gradient = split_sums(sums, *state.get_parameters())
    weight, optimizer = soap.take_step(
        model.net.architecture, state.weight, weight_gradient, state.optimizer, step_sizes, loss
    )
    coefficients = state.coefficients
    if isinstance(model, Family):
        coefficients = update_coefficients(coefficients, coefficient_gradient, learning_rate)
    average = Parameters(
        state.average.weight.lerp(weight, average_fraction),
        state.average.coefficients.lerp(coefficients.coefficients, average_fraction),
    )
    return StepState(weight, optimizer, coefficients, average), loss
