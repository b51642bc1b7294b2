"""Tests that the drop-in functions reproduce the values that the Van der Pol notebook prints."""

import pytest
import torch
from torch import nn

import fe_fast
from fe_fast.demos import systems, van_der_pol
from fe_fast.dropin import compute_coefficients_ls, predict_with_encoder
from fe_fast.evaluation import family

from . import reference
from .compare import assert_near
from .foreign import mlp, stack_outputs


def build_notebook_basis(kind, device):
    torch.manual_seed(42)
    if kind == "group":
        return fe_fast.GroupedMLP([2, 64, 64, 2], 8).to(device)
    return [mlp([2, 64, 64, 2]).to(device) for _ in range(8)]


@pytest.mark.parametrize("kind", ["list", "group"])
def test_coefficient_norm(backend, kind):
    basis = build_notebook_basis(kind, backend.device)
    times = torch.linspace(0, 10, 200)
    states = systems.simulate(systems.van_der_pol(1.0), torch.tensor([1.0, 0.0]), times)
    coefficients = compute_coefficients_ls(basis, states.to(backend.device), times.diff().to(backend.device))
    assert coefficients.shape == (2, 8)
    assert coefficients.norm().item() == pytest.approx(62.02, abs=0.01)


@pytest.mark.parametrize("batch", [(), (3, 1)], ids=str)
@pytest.mark.parametrize("dt_shape", ["per system", "shared", "one value"])
def test_coefficients_without_gradients_match_reference(cpu_backend, batch, dt_shape):
    """The C++ backend runs most of these as one call."""
    net = fe_fast.GroupedMLP([2, 9, 2], 3, dtype=torch.float64).requires_grad_(False)
    states = torch.randn(*batch, 2, 20, dtype=torch.float64).mT
    shape = {"per system": (*batch, 19), "shared": (19,), "one value": (1,)}[dt_shape]
    dt = torch.rand(shape, dtype=torch.float64)
    features = stack_outputs(net.to_modules(), states[..., :-1, :]) * dt[..., None, None]
    expected, _ = reference.least_squares(features, states.diff(dim=-2), 1e-6, per_dim=True)
    assert_near(compute_coefficients_ls(net, states, dt), expected, 1e-9)


@pytest.mark.slow
def test_first_loss_and_final_errors():
    states, times = van_der_pol.simulate_five_runs()
    torch.manual_seed(42)
    predict, losses = van_der_pol.train_notebook_method(states, times, steps=None)
    assert losses[0] == pytest.approx(0.007081, abs=1e-6)
    errors = family.compute_errors(predict, systems.van_der_pol)
    assert family.average_inside_and_outside(errors) == pytest.approx((1.19, 1.96), rel=0.1)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ELU])
def test_module_list_values_and_gradients(activation):
    """Tanh nets run fused, and ELU nets run unfused."""
    nets = [mlp([2, 9, 2], activation).double() for _ in range(3)]
    states = torch.randn(20, 2).double()
    dt = torch.rand(19).double()
    coefficients = compute_coefficients_ls(nets, states, dt)
    times, actual = predict_with_encoder(nets, coefficients, states[0], [0, 1], 6)

    features = stack_outputs(nets, states[:-1]) * dt[:, None, None]
    expected_coefficients, _ = reference.least_squares(features, states.diff(dim=0), 1e-6, per_dim=True)
    expected_times = torch.linspace(0, 1, 6, dtype=torch.float64)
    expected = reference.rollout(nets, states[0], expected_times, expected_coefficients)
    assert times.tolist() == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])
    assert_near(actual, expected, 1e-9)

    weight = nets[2][0].weight
    (actual_gradient,) = torch.autograd.grad(actual.sum(), weight)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), weight)
    assert_near(actual_gradient, expected_gradient, 1e-8)
