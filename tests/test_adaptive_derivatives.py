"""Derivatives of adaptive solves where the state's own error estimate is zero or nearly so."""

import pytest
import torch

import fe_fast
from fe_fast.ops.sensitivities import sensitivities

from .compare import assert_near

OSCILLATOR = torch.tensor([[0, 1], [-9.81, -0.5]], dtype=torch.float64)
OPTIONS = {"method": "tsit5", "rtol": 1e-8, "atol": 1e-8, "final_only": True}


def make_affine_net(matrix, bias):
    net = fe_fast.GroupedMLP(list(matrix.shape[::-1]), dtype=matrix.dtype).requires_grad_(False)
    net.weight.copy_(torch.cat([matrix.flatten(), torch.tensor(bias, dtype=matrix.dtype)]))
    return net


def compute_jacobian(mode, net, x0, times, **options):
    if mode == "sensitivities":
        with torch.inference_mode():
            return sensitivities(net, x0, times, x0_tangents=torch.eye(len(x0), dtype=x0.dtype), **options)[1]

    def roll_out(x):
        return fe_fast.rollout(net, x, times, **options)

    if mode == "backward":
        return torch.autograd.functional.jacobian(roll_out, x0)
    return getattr(torch.func, mode)(roll_out)(x0)


# The matrix, the bias and x0.
CASES = {
    "equilibrium": (OSCILLATOR, [0, 0], [0, 0]),
    "near an equilibrium": (OSCILLATOR, [0, 0], [1e-11, 0]),
    "offset equilibrium": (OSCILLATOR, [0, 9.81], [1, 0]),
    "another state moves": (torch.block_diag(OSCILLATOR, torch.tensor([[-0.01]])), [0, 0, 1], [0, 0, 1]),
    "unstable equilibrium": (torch.tensor([[0, 1], [9.81, 0]]).double(), [0, 0], [0, 0]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", ["backward", pytest.param("sensitivities", marks=pytest.mark.slow)])
def test_jacobian_matches_matrix_exponential(cpu_backend, case, mode):
    matrix, bias, x0 = CASES[case]
    actual = compute_jacobian(mode, make_affine_net(matrix, bias), torch.tensor(x0).double(), [0, 2], **OPTIONS)
    assert_near(actual, torch.matrix_exp(2 * matrix), 1e-6)


@pytest.mark.parametrize("mode", ["backward", "sensitivities", "jacrev", "jacfwd"])
@pytest.mark.parametrize("is_callable", [False, True])
def test_default_tolerances_in_float32(mode, is_callable):
    matrix = OSCILLATOR.float()
    net = (lambda x: x @ matrix.T) if is_callable else make_affine_net(matrix, [0, 0])
    actual = compute_jacobian(mode, net, torch.zeros(2), [0, 2], method="tsit5", final_only=True)
    assert_near(actual, torch.matrix_exp(2 * OSCILLATOR), 1e-2)


def test_coefficient_gradient_of_a_zero_field(cpu_backend):
    """x' = c cos(t), at c = 0."""
    net = fe_fast.GroupedMLP([1, 1], input_map=["cos", "ignore"], bias=False, dtype=torch.float64)
    net.weight.data.fill_(1)
    coefficients = torch.zeros(1, 1, dtype=torch.float64, requires_grad=True)
    state = fe_fast.rollout(net, torch.zeros(1).double(), [0, 10], coefficients, time_input="absolute", **OPTIONS)
    assert_near(torch.autograd.grad(state, coefficients)[0], torch.tensor([[10.0]]).double().sin(), 1e-6)


def test_values_do_not_depend_on_grad_mode(cpu_backend):
    net, x0 = make_affine_net(OSCILLATOR, [0, 0]), torch.tensor([1e-7, 0]).double()
    expected = fe_fast.rollout(net, x0, [0, 1, 2], method="tsit5")
    assert torch.equal(fe_fast.rollout(net, x0.requires_grad_(), [0, 1, 2], method="tsit5"), expected)


def test_relu_kinks_keep_gradients_finite(cpu_backend):
    net, x0 = fe_fast.GroupedMLP([2, 64, 64, 2], activation="relu").double(), torch.randn(2, 2).double()
    state = fe_fast.rollout(net, x0.requires_grad_(), [0, 5], method="tsit5", rtol=1e-6, final_only=True, max_steps=200)
    expected = fe_fast.rollout(net, x0, [0, 5], method="midpoint", substeps=256, final_only=True)
    assert_near(*(torch.autograd.grad(result.sum(), x0)[0] for result in (state, expected)), 5e-2)


def test_callable_without_gradients_is_not_differentiated():
    states = fe_fast.rollout(lambda x: torch.from_numpy(-x.numpy()), torch.ones(1), [0, 1], method="tsit5")
    assert_near(states[-1], torch.tensor([-1.0]).exp(), 1e-3)
