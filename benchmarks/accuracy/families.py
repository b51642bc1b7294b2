"""One-parameter families of systems, beside a single neural ODE, and the cubic spiral."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

import fe_fast
from fe_fast.demos import multiple_shooting, systems, van_der_pol
from fe_fast.evaluation import family as protocol

from . import coverage


class FamilyStudy(NamedTuple):
    """Trains a function encoder and a neural ODE on one family of systems, and evaluates both.

    Unless `five_runs` is set, the training data are 64 systems with 4 trajectories each, of 100 points over
    t = 0 to 5. Each component of an initial state is uniform in `x0_range`.
    """

    family: protocol.Family = systems.van_der_pol
    five_runs: bool = False
    x0_range: tuple[float, float] = (-2, 2)
    test_x0: tuple[float, float] = (1.0, 0.0)
    noise: float = 0  # in standard deviations of the states, added to the training data and to the test recording
    state_scale: float = 1
    time_scale: float = 1

    def simulate_training_data(self) -> tuple[Tensor, Tensor]:
        if self.five_runs:
            return van_der_pol.simulate_five_runs()
        system_parameters = torch.empty(64, 1).uniform_(*protocol.TRAINING_RANGE)
        field = self.family(system_parameters)
        x0 = torch.empty(64, 4, 2).uniform_(*self.x0_range)
        states = systems.simulate(field, x0, protocol.RECORDING_TIMES)
        return states, protocol.RECORDING_TIMES

    def apply_noise_and_scales(self, states: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        state_std = states.flatten(0, -2).std(0)
        noisy_states = states + self.noise * state_std * torch.randn_like(states)
        return noisy_states.double() * self.state_scale, times.double() * self.time_scale

    def compute_errors(self, model: fe_fast.FunctionEncoder | fe_fast.NeuralODE) -> tuple[float, float]:
        """Returns the mean errors inside and outside the training range of the system parameter."""

        def predict(recordings: Tensor, recording_times: Tensor, times: Tensor, x0: Tensor) -> Tensor:
            observations = self.apply_noise_and_scales(recordings, recording_times)
            scaled_times = times.double() * self.time_scale
            scaled_x0 = x0.double() * self.state_scale
            predict_scaled = protocol.build_predictor(model)
            return predict_scaled(*observations, scaled_times, scaled_x0) / self.state_scale

        errors = protocol.compute_errors(predict, self.family, self.test_x0)
        return protocol.average_inside_and_outside(errors)

    def compute_metrics(self, seed: int, with_peers: bool) -> dict[str, float]:
        torch.manual_seed(seed)
        states, times = self.apply_noise_and_scales(*self.simulate_training_data())

        start_time = time.perf_counter()
        encoder = fe_fast.FunctionEncoder(state_dim=2)
        fe_fast.train(encoder, states, times, progress=False)
        training_seconds = time.perf_counter() - start_time
        metrics = {"training seconds": training_seconds}
        metrics["inside"], metrics["outside"] = self.compute_errors(encoder)
        coverages = coverage.compute_family_coverage(encoder, self.family, self.x0_range, self.apply_noise_and_scales)
        metrics |= coverage.summarize_coverage(coverages)
        if not with_peers:
            return metrics

        baseline = fe_fast.NeuralODE([2, 64, 64, 2])
        fe_fast.train(baseline, states, times, progress=False, loss="integral", steps=1000)
        metrics["neural ODE inside"], metrics["neural ODE outside"] = self.compute_errors(baseline)
        return metrics


class SpiralStudy:
    """Fits the cubic spiral with each of the multiple-shooting demo's settings."""

    def compute_metrics(self, seed: int, with_peers: bool) -> dict[str, float]:
        states = multiple_shooting.simulate_spiral()
        all_settings = multiple_shooting.SETTINGS.items()
        return {name: multiple_shooting.fit_spiral(states, seed, **settings).error for name, settings in all_settings}
