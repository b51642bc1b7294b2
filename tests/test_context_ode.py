"""`ContextODE`, against a float64 reference and on a family that is not linear in its parameter."""

import pytest
import torch

import fe_fast
from fe_fast.demos import systems

from . import reference
from .compare import assert_near
from .families import TIMES, train


@pytest.mark.slow_in_interpreter
def test_rollout_matches_reference_and_adapt_recovers_context(backend):
    model = fe_fast.ContextODE(2, 1, 2, hidden=(8,), activation="tanh").to(backend.device).requires_grad_(False)
    model.net.weight.data *= 2
    contexts, controls, x0 = torch.randn(2, 1, 2) / 2, torch.randn(2, 7, 1), torch.randn(2, 2)
    inputs = torch.cat([controls, contexts.expand(-1, 7, -1)], dim=-1).double()
    nets = [reference.mlp(model.net.weight[0].cpu().double(), [5, 8, 2])]
    expected = reference.rollout(nets, x0.double(), TIMES[:8], torch.ones(2, 1, 1).double(), inputs)
    assert_near(model.rollout(x0, TIMES[:8], contexts, controls), expected, 1e-5)
    assert_near(model.adapt(expected, TIMES[:8], controls), contexts, 1e-3)


def simulate_shifted_wells(shifts, run_count):
    x0 = 4 * torch.rand(len(shifts), run_count, 1).double() - 2
    return systems.simulate(lambda x: -(2 * (x - shifts[:, None, None])).tanh(), x0, TIMES)


def test_learns_family_that_is_not_linear_in_its_parameter(tmp_path):
    model = fe_fast.ContextODE(1, context_dim=1, hidden=(16, 16))
    train(model, simulate_shifted_wells(torch.linspace(-1, 1, 9), 8), steps=400, learning_rate=0.03)
    model.save(tmp_path / "model")
    model = fe_fast.ContextODE.load(tmp_path / "model")
    states = simulate_shifted_wells(torch.tensor([-0.9, 0.1, 0.85]), 2)
    contexts, covariance = model.adapt(states[:, 0], TIMES, return_covariance=True)
    assert contexts.shape == (3, 1, 1) and covariance.shape == (3, 1, 1, 1)
    estimator = model.online(model.prior.mean.expand(3, 1, 1))
    for index in range(39):
        estimator.update(states[:, 0, index], states[:, 0, index + 1], TIMES[1])
    for fit in contexts, estimator.coefficients:
        assert_near(model.rollout(states[:, 1, 0], TIMES, fit), states[:, 1], 0.03)
