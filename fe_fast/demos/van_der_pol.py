"""Trains on five Van der Pol oscillators, adapts to unseen ones, and compares with a single neural ODE."""

import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from ..dropin.notebook import compute_coefficients_ls, predict_with_encoder
from ..evaluation.family import TRAINING_RANGE, Predictor, average_inside_and_outside, build_predictor, compute_errors
from ..models.function_encoder import FunctionEncoder
from ..models.neural_ode import NeuralODE
from ..ops.grouped_mlp import GroupedMLP
from ..training.train import train
from . import van_der_pol_figures as figures
from .systems import simulate, van_der_pol

LAYER_SIZES = [2, 64, 64, 2]


def simulate_five_runs() -> tuple[Tensor, Tensor]:
    """Returns the notebook's training data: states `[5, 300, 2]` and times `[300]`."""
    generator = np.random.RandomState(42)
    x0 = torch.tensor(generator.uniform(-1, 1, (5, 2)), dtype=torch.float32)
    mu_values = torch.linspace(*TRAINING_RANGE, 5)
    times = torch.linspace(0, 15, 300)
    return simulate(van_der_pol(mu_values), x0, times), times


def train_default_method(states: Tensor, times: Tensor, steps: int | None) -> tuple[Predictor, list[float]]:
    """Trains a `FunctionEncoder` with the defaults of `train`. Returns its predictor and the training losses."""
    model = FunctionEncoder(state_dim=2).to(states.device)
    losses = train(model, states, times, steps=steps)
    return build_predictor(model), losses


def train_notebook_method(states: Tensor, times: Tensor, steps: int | None) -> tuple[Predictor, list[float]]:
    """Fits Euler steps but predicts with RK4, so the learned vector field has an O(dt) error."""
    basis = GroupedMLP(LAYER_SIZES, n_nets=8).to(states.device)
    dt = times.diff()
    optimizer = torch.optim.Adam(basis.parameters(), lr=1e-3, fused=True)
    losses = []
    for _ in trange(steps or 3000, desc="Training", unit="step"):
        coefficients = compute_coefficients_ls(basis, states, dt)
        derivatives = (basis(states[:, :-1]) * coefficients[:, None]).sum(-1)
        residuals = derivatives * dt[:, None] - states.diff(dim=1)
        loss = residuals.square().mean((1, 2)).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    @torch.no_grad()
    def predict(recordings: Tensor, recording_times: Tensor, times: Tensor, x0: Tensor) -> Tensor:
        recording_dt = recording_times.diff().to(dt.device)
        coefficients = compute_coefficients_ls(basis, recordings.to(dt.device), recording_dt)
        t_span = times[[0, -1]].tolist()
        _, prediction = predict_with_encoder(basis, coefficients, x0, t_span, len(times))
        return prediction.cpu()

    return predict, losses


def run_demo(output_directory: Path, seed: int, steps: int | None, method: str, device: torch.device) -> None:
    states, times = simulate_five_runs()
    states, times = states.to(device), times.to(device)
    train_encoder = train_notebook_method if method == "notebook" else train_default_method
    torch.manual_seed(seed)
    start_time = time.perf_counter()
    encoder_predictor, losses = train_encoder(states, times, steps)
    seconds = time.perf_counter() - start_time

    neural_ode = NeuralODE(LAYER_SIZES).to(device)
    train(neural_ode, states, times, loss="integral", steps=steps or 1000)
    predictors = {"Function encoder": encoder_predictor, "Single neural ODE": build_predictor(neural_ode)}
    errors = {name: compute_errors(predict, van_der_pol) for name, predict in predictors.items()}

    print(f"\nThe function encoder trained in {seconds:.1f} s, from a loss of {losses[0]:.4g} to {losses[-1]:.4g}.")
    print(f"\n{'Mean squared error':22}{'mu in 0.5 to 2.5':>18}{'mu outside':>14}")
    for name, model_errors in errors.items():
        inside_error, outside_error = average_inside_and_outside(model_errors)
        print(f"{name:22}{inside_error:18.3g}{outside_error:14.3g}")

    figures_by_name = {
        "phase_portraits": figures.plot_phase_portraits(),
        "training_loss": figures.plot_training_loss(losses),
        "zero_shot": figures.plot_zero_shot(encoder_predictor),
        "error_vs_mu": figures.plot_error_vs_mu(errors),
        "comparison": figures.plot_comparison(predictors),
    }
    for name, figure in figures_by_name.items():
        figure.savefig(output_directory / f"vanderpol_{name}.png", dpi=130)
