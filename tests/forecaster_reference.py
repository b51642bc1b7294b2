"""A forecaster for uniformly sampled runs, in float64 loops. Its regression uses the N x N covariance of the rows."""

import numpy as np
import torch
from scipy.special import softmax

from .model_reference import build_field, take_step


class ReferenceForecaster:
    def __init__(self, model, coefficients, physics, states, controls):
        self.model, self.field = model, build_field(model, coefficients, physics)
        seen_dims = [dim for dim in range(model.state_dim) if dim not in model.structure.ignored]
        self.angles = [dim for dim in seen_dims if dim in model.structure.angles]
        self.plain_dims = [dim for dim in seen_dims if dim not in self.angles]
        stds = model.scaling.scale.numpy() / 2
        self.level_stds = np.r_[stds[self.plain_dims], [0.5] * 2 * len(self.angles), stds[model.state_dim :]]
        self.fit(states, controls)

    def step(self, x, controls, row):
        history = controls[[max(row - lag, 0) for lag in range(self.model.structure.control_history + 1)]]
        arguments = torch.tensor(x), torch.tensor(history), self.model.sample_interval, self.model.max_step
        return take_step(self.field, *arguments).numpy()

    def list_residuals(self, states, controls):
        """With two of 0 before the first."""
        steps = [self.step(states[row], controls, row) for row in range(len(states) - 1)]
        return [np.zeros_like(states[0])] * 2 + [x - step for x, step in zip(states[1:], steps, strict=True)]

    def get_inputs(self, x, controls, row):
        change = controls[row] - controls[max(row - 1, 0)]
        return np.r_[x[self.plain_dims], np.sin(x[self.angles]), np.cos(x[self.angles]), controls[row], change]

    def standardize(self, inputs, earlier_residuals):
        lags = np.clip(np.array(earlier_residuals) / self.residual_rms, -3, 3)
        return np.r_[1, (np.clip(inputs, *self.bounds) - self.center) / self.scale, lags.ravel()]

    def compute_distance(self, inputs):
        deviation = (inputs - self.center)[: len(self.level_stds)]
        return deviation @ np.linalg.solve(self.covariance, deviation)

    def fit(self, states, controls):
        residuals, (row_count, d) = self.list_residuals(states, controls), states[1:].shape
        inputs = np.array([self.get_inputs(states[row], controls, row) for row in range(row_count)])
        levels, changes = np.split(inputs, [len(self.level_stds)], axis=1)
        self.residual_rms, self.bounds = compute_rms(residuals[2:]), (inputs.min(0), inputs.max(0))
        self.center = np.r_[levels.mean(0), np.zeros(changes.shape[1])]
        self.scale = np.r_[np.hypot(levels.std(0), self.level_stds), compute_rms(changes)]
        self.covariance = np.cov(levels.T, bias=True) + np.diag(1e-3 * self.level_stds**2)
        self.mean_distance = max(np.mean([self.compute_distance(row) for row in inputs]), 1)
        regressors = np.array([self.standardize(inputs[row], residuals[row : row + 2]) for row in range(row_count)])
        errors = targets = np.array(residuals[2:]) / self.residual_rms
        for _ in range(2):
            squares = np.square(errors / compute_rms(errors)).mean(1) + np.square(regressors[:, -2 * d :]).mean(1)
            columns = []
            for dim in range(d):
                lag_variances = [0.1 if index == dim else 0.01 for index in range(d)] * 2
                priors = [
                    [level] * (1 + levels.shape[1]) + [change] * changes.shape[1] + lag_variances
                    for level in (0, 0.001, 0.003, 0.01, 0.03)
                    for change in (0, 0.003, 0.01)
                ]
                columns.append(regress(regressors, targets[:, dim], 1 + squares / 4, np.array(priors)))
            self.weight = np.array(columns).T
            errors = targets - regressors @ self.weight

    def roll_out(self, states, controls):
        path, residuals = list(states), self.list_residuals(states, controls)
        for row in range(len(states) - 1, len(controls)):
            inputs = self.get_inputs(path[-1], controls, row)
            regressors = self.standardize(inputs, residuals[-2:])
            regressors[: 1 + len(self.level_stds)] /= 1 + (self.compute_distance(inputs) / self.mean_distance / 4) ** 2
            residuals.append(regressors @ self.weight * self.residual_rms)
            path.append(self.step(path[-1], controls, row) + residuals[-1])
        return np.array(path[len(states) - 1 :])


def compute_rms(values):
    return np.sqrt(np.square(values).mean(0))


def regress(regressors, target, noise_variances, priors):
    log_likelihoods, means = [], []
    for prior in priors:
        covariance = regressors * prior @ regressors.T + np.diag(noise_variances)
        dual = np.linalg.solve(covariance, target)
        log_likelihoods.append(-len(target) / 2 * np.log(target @ dual) - np.linalg.slogdet(covariance)[1] / 2)
        means.append(prior * (dual @ regressors))
    return softmax(log_likelihoods) @ np.array(means)
