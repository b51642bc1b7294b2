"""Evaluates a model on a one-parameter family of systems, with the protocol of the Van der Pol notebook."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.simulation import Dynamics, simulate
from ..models.function_encoder import FunctionEncoder
from ..models.neural_ode import NeuralODE

# Maps parameters [S] to the dynamics of S systems.
Family = Callable[[Tensor], Dynamics]
# Maps (recordings [S, T, d], recording_times [T], times [N], x0 [S, d]) to predicted states [S, N, d].
Predictor = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

TRAINING_RANGE = (0.5, 2.5)
TEST_PARAMETERS = torch.linspace(0.2, 3.0, 15)
RECORDING_TIMES = torch.linspace(0, 5, 100)
TEST_TIMES = torch.linspace(0, 20, 400)


def build_predictor(model: FunctionEncoder | NeuralODE) -> Predictor:
    @torch.no_grad()
    def predict(recordings: Tensor, recording_times: Tensor, times: Tensor, x0: Tensor) -> Tensor:
        if isinstance(model, NeuralODE):
            return model.rollout(x0, times).cpu()
        coefficients = model.adapt(recordings, recording_times)
        return model.rollout(x0, times, coefficients).cpu()

    return predict


def simulate_and_predict(
    predict: Predictor, family: Family, parameters: Tensor, start: tuple[float, float], times: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the ground truth and the prediction at `times`, from the initial state `start`, for each parameter."""
    x0 = torch.tensor(start).expand(len(parameters), -1)
    recordings = simulate(family(parameters), x0, RECORDING_TIMES)
    ground_truth = simulate(family(parameters), x0, times)
    prediction = predict(recordings, RECORDING_TIMES, times, x0)
    return ground_truth, prediction


def compute_errors(predict: Predictor, family: Family, start: tuple[float, float] = (1.0, 0.0)) -> Tensor:
    """Returns the mean squared error of a rollout over `TEST_TIMES`, for each of `TEST_PARAMETERS`."""
    ground_truth, prediction = simulate_and_predict(predict, family, TEST_PARAMETERS, start, TEST_TIMES)
    return (prediction - ground_truth).square().mean((1, 2))


def average_inside_and_outside(errors: Tensor) -> tuple[float, float]:
    """Returns the mean of `errors` over the test parameters inside `TRAINING_RANGE`, and over those outside it."""
    is_inside = TEST_PARAMETERS.clamp(*TRAINING_RANGE) == TEST_PARAMETERS
    return errors[is_inside].mean().item(), errors[~is_inside].mean().item()
