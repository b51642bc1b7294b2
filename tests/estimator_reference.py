"""The online estimator of one system in float64, in the data's units, with Jacobians by autograd."""

import math

import torch

from .model_reference import build_field, take_step


class ReferenceEstimator:
    """For mix="field", and for steps that equal the sample interval if the model has a control history."""

    def __init__(self, model, forgetting, physics=None):
        self.model, self.forgetting, self.physics = model, forgetting, physics
        self.mean, self.root = model.prior.mean.double(), torch.block_diag(*model.prior.root.double())
        self.time_unit, self.units = float(model.scaling.time), model.get_error_units().double()
        size = len(self.root)
        self.gram, self.moments = torch.zeros(size, size).double(), torch.zeros(size).double()
        self.offsets, self.offset_covariance = torch.zeros(size).double(), torch.eye(size).double()
        self.residual_sum = self.weight_sum = 0
        self.last_state, self.controls = None, []

    def get_coefficients(self, offsets):
        return self.mean + (self.root @ offsets).view_as(self.mean)

    def get_variance_scale(self):
        return max(self.residual_sum / (self.weight_sum + 1), 1)

    def predict(self, state, tangents, dt):
        """The next state, and its derivatives by the offsets."""
        count = self.model.structure.control_history + 1
        controls = torch.stack((self.controls[::-1] + self.controls[:1] * count)[:count])

        def advance(offsets):
            field = build_field(self.model, self.get_coefficients(offsets), self.physics)
            return take_step(field, state + tangents @ (offsets - self.offsets), controls, dt, self.model.max_step)

        return advance(self.offsets), torch.autograd.functional.jacobian(advance, self.offsets)

    def update(self, x, x_next, dt, control):
        calibration, scaled_dt = self.model.calibration, dt / self.time_unit
        process, measurement = calibration.process_variance.double(), calibration.measurement_variance.double()
        continues = self.last_state is not None and torch.equal(x, self.last_state)
        duration = max(scaled_dt, calibration.time_scale / 32) if continues else scaled_dt
        std = (process * duration + 2 * measurement).sqrt() * self.units
        measurement = torch.where(measurement <= 0.1 * process * scaled_dt, 0, measurement)
        no_tangents = torch.zeros(len(x), len(self.root)).double()
        fraction = max(min(scaled_dt / (1.5 * calibration.time_scale), 1 / 6), 2 * (1 - self.forgetting))
        weight = min(4 * fraction, 1) / 2
        if not continues:
            self.predictions, self.ages, self.filter_variance, weight = (
                [(x, no_tangents)] * 3,
                [0, 0.5],
                measurement,
                0.5,
            )
        self.last_state = x_next
        self.controls.append(control)
        predictions = [self.predict(*prediction, dt) for prediction in self.predictions]

        scale = self.get_variance_scale()
        self.gram, self.moments = self.forgetting * self.gram, self.forgetting * self.moments
        self.residual_sum, self.weight_sum = self.forgetting * self.residual_sum, self.forgetting * self.weight_sum
        for state, tangents in predictions[:2]:
            errors, jacobian = (state - x_next) / std, tangents / std[:, None]
            distance = float((errors**2 / (scale + (jacobian @ self.offset_covariance @ jacobian.T).diag())).mean())
            robust_weight = weight / (1 + distance / 16)
            self.gram = self.gram + robust_weight * jacobian.T @ jacobian
            self.moments = self.moments + robust_weight * jacobian.T @ (jacobian @ self.offsets - errors)
            self.residual_sum += robust_weight * scale * distance
            self.weight_sum += weight
        scale = self.get_variance_scale()
        self.offset_covariance = torch.linalg.inv(self.gram / scale + torch.eye(len(self.gram)))
        offsets = self.offset_covariance @ self.moments / scale
        predictions = [(state + tangents @ (offsets - self.offsets), tangents) for state, tangents in predictions]
        self.offsets = offsets

        variance = self.filter_variance + process * scaled_dt
        kalman_gain = variance / (variance + measurement)
        self.filter_variance = (1 - kalman_gain) * variance
        predictions[2] = predictions[2][0].lerp(x_next, kalman_gain), no_tangents
        for window in range(2):
            self.ages[window] += fraction
            if self.ages[window] >= 1 - 1e-3:
                predictions[window], self.ages[window] = predictions[2], math.fmod(max(self.ages[window] - 1, 0), 1)
        self.predictions = predictions
        return self.get_coefficients(offsets)
