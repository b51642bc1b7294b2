"""The adaptive Tsit5 solver: order, tolerances, gradients and failure handling."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import fe_fast
from fe_fast.core.tableaus import METHODS

from .compare import Shape, assert_near, make_rollout_inputs


def test_tsit5_convergence_order(cpu_backend):
    net = Shape(k=1, time_input="absolute").net(dtype=torch.float64)
    x0 = torch.randn(8, 2).double()
    net.weight.data *= 2
    options = {"time_input": "absolute", "final_only": True}
    expected = fe_fast.rollout(net, x0, [0, 2], method="rk4", substeps=8192, **options)

    def compute_error(substeps):
        actual = fe_fast.rollout(net, x0, [0, 2], method=METHODS["tsit5"].fixed, substeps=substeps, **options)
        return (actual - expected).norm()

    observed_order = torch.log2(compute_error(48) / compute_error(96)).item()
    assert observed_order == pytest.approx(5, abs=0.3)


@pytest.mark.parametrize("tolerance", [1e-3, 1e-6, 1e-9])
def test_tolerances_against_scipy(cpu_backend, tolerance):
    shape = Shape(time_input="absolute", m=1)
    net = shape.net(dtype=torch.float64)
    x0 = torch.randn(3, 2).double()
    times = [0, 0.3, 2, 5]
    coefficients = 4 * torch.randn(3, 1, 3).double()
    controls = torch.randn(3, 3, 1).double()
    options = {"method": "tsit5", "time_input": "absolute", "rtol": tolerance, "atol": tolerance}
    states = fe_fast.rollout(net, x0, times, coefficients, controls, **options).detach()
    nets = shape.reference_nets(net.weight.detach())

    def field(t, x, sample_coefficients, control):
        inputs = torch.tensor([t, *x, control])
        terms = [coefficient * basis(inputs) for coefficient, basis in zip(sample_coefficients, nets, strict=True)]
        return sum(terms).numpy()

    for sample, step in np.ndindex(3, 3):
        field_arguments = coefficients[sample, 0], controls[sample, step].item()
        scipy_solution = solve_ivp(
            field, times[step : step + 2], states[sample, step], "DOP853", args=field_arguments, rtol=1e-12, atol=1e-12
        )
        assert_near(states[sample, step + 1], torch.tensor(scipy_solution.y[:, -1]), 10 * tolerance)


@pytest.mark.parametrize("batch", [1, 21])
def test_values_and_gradients_match_fine_fixed_steps(backend, batch):
    shape = Shape(m=1, k=2, hidden=(9,), time_input="absolute")
    dtype = backend.dtypes[-1]
    if backend.is_interpreted:
        batch = min(batch, 2)
    inputs = make_rollout_inputs(shape, (batch,), 2)
    inputs = {name: value.detach().to(backend.device, dtype) for name, value in inputs.items()}
    times = 4 * inputs.pop("times")

    def compute_outputs(**options):
        leaves = [value.clone().requires_grad_() for value in inputs.values()]
        weight, x0, coefficients, controls = leaves
        states = fe_fast.rollout(shape.net(weight), x0, times, coefficients, controls, time_input="absolute", **options)
        return states, *torch.autograd.grad(states.square().sum(), leaves)

    tolerance = 1e-9 if dtype is torch.float64 else 1e-5
    actual_outputs = compute_outputs(method="tsit5", rtol=tolerance, atol=tolerance)
    with fe_fast.use_backend("torch"):
        expected_outputs = compute_outputs(substeps=64)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert_near(actual, expected, 100 * tolerance)


def build_square_net(device):
    """Returns the field dx/dt = x**2, whose solution 1 / (1 / x0 - t) diverges at t = 1 / x0."""
    net = fe_fast.GroupedMLP([1, 1], input_map=2, bias=False).to(device)
    net.weight.data.fill_(1)
    return net


@pytest.mark.parametrize("requires_grad", [False, True])
def test_divergent_sample_nan_isolation(cpu_backend, requires_grad):
    x0 = torch.tensor([[0.1], [1.0], [torch.nan], [-1.0]], requires_grad=requires_grad)
    net = build_square_net("cpu").requires_grad_(False)
    states = fe_fast.rollout(net, x0, [0, 0.5, 2, 3], method="tsit5", rtol=1e-5)[..., 0]
    finite_samples = [0, 3]
    assert_near(states[finite_samples], 1 / (1 / x0[finite_samples] - torch.tensor([0, 0.5, 2, 3])), 1e-4)
    assert states[1].isnan().tolist() == [False, False, True, True]
    assert states[2].isnan().all()
    if requires_grad:
        (grad_x0,) = torch.autograd.grad(states[:, -1].sum(), x0)
        assert_near(grad_x0[finite_samples], (1 - 3 * x0[finite_samples]) ** -2, 1e-3)


def test_max_steps_exceeded_returns_nan(cpu_backend):
    x0 = torch.tensor([[-1e3], [-1e-3]])
    states = fe_fast.rollout(build_square_net("cpu"), x0, [0, 10], method="tsit5", max_steps=3, final_only=True)
    assert states.isnan().tolist() == [[True], [False]]


def test_batch_independence(cpu_backend):
    net = build_square_net("cpu").double()
    x0 = -torch.logspace(-1, 2, 30).double()[:, None]
    batched = fe_fast.rollout(net, x0, [0, 1, 5], method="tsit5")
    unbatched = [fe_fast.rollout(net, x, [0, 1, 5], method="tsit5") for x in x0]
    assert_near(torch.stack(unbatched), batched, 1e-12)
