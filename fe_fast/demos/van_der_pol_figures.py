"""The five figures of the Van der Pol demo."""

from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..evaluation.family import TEST_PARAMETERS, TRAINING_RANGE, Predictor, simulate_and_predict
from .plotting import GROUND_TRUTH_STYLE, add_legend, create_subplots
from .systems import simulate, van_der_pol

INITIAL_STATE = (1.5, 0.0)


def _plot_phase_portrait(ax: Any, mu: Tensor, states: Tensor, **style: Any) -> None:
    ax.plot(*states.T, **style)
    ax.set(title=f"μ = {mu:.1f}", xlabel="x", ylabel="y")


def plot_phase_portraits() -> Figure:
    mu_values = torch.tensor([0.5, 1.5, 2.5])
    x0 = torch.tensor([[1.0, 0.0]] * 3)
    trajectories = simulate(van_der_pol(mu_values), x0, torch.linspace(0, 20, 500))
    figure, axes = create_subplots(1, 3)
    for ax, mu, states in zip(axes, mu_values, trajectories, strict=True):
        _plot_phase_portrait(ax, mu, states)
    return figure


def plot_training_loss(losses: list[float]) -> Figure:
    figure, ax = create_subplots(1, 1, width=7)
    ax.semilogy(losses, linewidth=0.7)
    ax.set(xlabel="Step", ylabel="Training loss")
    return figure


def plot_zero_shot(predict: Predictor) -> Figure:
    mu_values = torch.tensor([0.3, 1.0, 1.8, 2.8])
    times = torch.linspace(0, 30, 500)
    figure, axes = create_subplots(2, 4, height=2.9)
    ground_truth, predictions = simulate_and_predict(predict, van_der_pol, mu_values, INITIAL_STATE, times)
    prediction_style = {"linewidth": 1.2, "label": "Predicted from the first 5 time units"}
    for trajectories, style in (ground_truth, GROUND_TRUTH_STYLE), (predictions, prediction_style):
        for (phase_ax, time_ax), mu, states in zip(axes.T, mu_values, trajectories, strict=True):
            _plot_phase_portrait(phase_ax, mu, states, **style)
            time_ax.plot(times, states[:, 0], **style)
            time_ax.set(xlabel="t", ylabel="x")
    add_legend(figure)
    return figure


def plot_error_vs_mu(errors: dict[str, Tensor]) -> Figure:
    figure, ax = create_subplots(1, 1, width=7, height=3.8)
    ax.axvspan(*TRAINING_RANGE, color="C2", alpha=0.12, label="Training range")
    for name, model_errors in errors.items():
        ax.semilogy(TEST_PARAMETERS, model_errors, "o-", label=name)
    ax.set(xlabel="μ", ylabel="Mean squared error over t = 0 to 20")
    add_legend(figure)
    return figure


def plot_comparison(predictors: dict[str, Predictor]) -> Figure:
    mu_values = torch.tensor([0.3, 1.5, 2.8])
    times = torch.linspace(0, 25, 500)
    figure, axes = create_subplots(1, 3, height=3.6)
    for index, (name, predict) in enumerate(predictors.items()):
        ground_truth, predictions = simulate_and_predict(predict, van_der_pol, mu_values, INITIAL_STATE, times)
        linestyle = "-" if index == 0 else ":"
        for ax, mu, true_states, predicted_states in zip(axes, mu_values, ground_truth, predictions, strict=True):
            if index == 0:
                _plot_phase_portrait(ax, mu, true_states, **GROUND_TRUTH_STYLE)
            _plot_phase_portrait(ax, mu, predicted_states, linewidth=1.2, linestyle=linestyle, label=name)
    add_legend(figure)
    return figure
