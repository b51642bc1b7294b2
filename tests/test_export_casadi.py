"""`to_casadi` against the Python model, and in IPOPT."""

import sys
from copy import deepcopy
from functools import partial
from math import inf, nan

import casadi
import numpy as np
import pytest
import torch

from fe_fast.core.architecture import ACTIVATIONS
from fe_fast.export import to_casadi

from . import exported_models
from .exported_models import (
    KINDS,
    SAMPLE_INTERVAL,
    compute_reference,
    compute_step,
    draw_arguments,
    get_model,
    list_step_sizes,
)

IPOPT_OPTIONS = {"print_time": False, "ipopt.print_level": 0, "ipopt.sb": "yes"}


def build_linearization(step, uses_reverse_mode):
    """Returns x_next, and its Jacobians with respect to x, u and the row-major coefficients."""
    x, u, coefficients, _ = inputs = step.mx_in()
    x_next = step(*inputs)
    options = {"helper_options": {"ad_weight": float(uses_reverse_mode)}}
    jacobians = [casadi.jacobian(x_next, variable, options) for variable in (x, u, coefficients)]
    jacobians[2] = jacobians[2][
        :, np.arange(coefficients.numel()).reshape(coefficients.shape, order="F").ravel().tolist()
    ]
    return casadi.Function("linearize", inputs, [x_next, *jacobians])


def assert_matches(linearize, arguments, dt, expected):
    count = 3 if linearize.numel_in(2) else 2  # a NeuralODE has no coefficients
    inputs = [argument.numpy() for argument in arguments[:count]] + [[]] * (3 - count)
    for actual_part, expected_part in zip(linearize(*inputs, dt)[: count + 1], expected, strict=False):
        np.testing.assert_allclose(actual_part.full().ravel(), expected_part.ravel(), 0, 1e-9, equal_nan=False)


def assert_matches_autograd(model, arguments, dt):
    step = partial(compute_step, deepcopy(model).double(), dt=dt)
    arguments = tuple(argument.double() for argument in arguments)
    expected = step(*arguments).detach(), *torch.autograd.functional.jacobian(step, arguments)
    for uses_reverse_mode in False, True:
        assert_matches(build_linearization(to_casadi(model, dt), uses_reverse_mode), arguments, dt, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_step_and_jacobians_match_float64_rollout(kind):
    model = get_model(kind)
    linearize = build_linearization(to_casadi(model), uses_reverse_mode=False)
    for dt in list_step_sizes(model):
        assert_matches(linearize, draw_arguments(model), dt, compute_reference(kind, dt))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_with_large_inputs(activation):
    model = exported_models.build_model_with_large_inputs(activation, net_count=1, max_exponent=4, output_factor=1e-3)
    assert_matches_autograd(model, (torch.tensor([1.0, -0.7]), torch.empty(0), model.prior.mean), 0.01)


@pytest.mark.parametrize("x", [[0.7, 1.3], [-0.4, 0.6]])
def test_all_physics_operations(x):
    model = exported_models.build_model_with_all_operations()
    assert_matches_autograd(model, (torch.tensor(x), torch.tensor([0.5]), model.prior.mean), 0.05)


@pytest.mark.parametrize("kind", ["context", "physics_history"])
def test_dt_beyond_max_dt_gives_nan(kind):
    model = get_model(kind)
    step, arguments = to_casadi(model, max_dt=0.05), [argument.numpy() for argument in draw_arguments(model)]
    for dt in np.linspace(0, 0.05, 11):
        assert step(*arguments, dt).is_regular()
    negative = [-0.01] if model.structure.control_history else []
    for dt in 0.1, inf, nan, *negative:
        assert np.isnan(step(*arguments, dt).full()).all()


def test_expanded_function_matches():
    model = get_model("physics_history")
    step, arguments = to_casadi(model, max_dt=0.05), [argument.numpy() for argument in draw_arguments(model)]
    np.testing.assert_allclose(step.expand()(*arguments, 0.03).full(), step(*arguments, 0.03).full(), equal_nan=False)


def test_ipopt_finds_controls_that_reach_target():
    model, horizon = get_model("physics_history"), 4
    step = to_casadi(model, max_dt=SAMPLE_INTERVAL)
    x0, _, coefficients = draw_arguments(model)
    past_controls, times = torch.zeros(2, 2), SAMPLE_INTERVAL * torch.arange(horizon + 1).double()

    def predict_final_state(controls):
        return model.rollout(x0, times, coefficients, controls, past_controls=past_controls)[-1].detach().numpy()

    target = predict_final_state(torch.tensor([[0.5, -0.8]] * horizon))
    problem = casadi.Opti()
    states, controls, parameters = (
        problem.variable(3, horizon + 1),
        problem.variable(2, horizon),
        problem.parameter(1, 3),
    )
    padded = casadi.horzcat(past_controls.numpy().T, controls)
    for index in range(horizon):
        u = casadi.vertcat(padded[:, index + 2], padded[:, index + 1], padded[:, index])
        problem.subject_to(states[:, index + 1] == step(states[:, index], u, parameters, SAMPLE_INTERVAL))
    problem.subject_to([states[:, 0] == x0.numpy(), states[1:, -1] == target[1:], problem.bounded(-0.9, controls, 0.9)])
    problem.minimize(casadi.sumsqr(controls))
    problem.set_value(parameters, coefficients.numpy())
    problem.set_initial(states, x0[:, None].repeat(1, horizon + 1).numpy())
    problem.solver("ipopt", IPOPT_OPTIONS)
    solution = problem.solve()

    assert np.abs(predict_final_state(torch.zeros(horizon, 2)) - target)[1:].min() > 1e-2
    actual = predict_final_state(solution.value(controls).T.copy())
    np.testing.assert_allclose(actual, solution.value(states)[:, -1], 0, 1e-5)
    np.testing.assert_allclose(actual[1:], target[1:], 0, 1e-5)


@pytest.mark.parametrize("max_dt", [0, -1, nan, inf, 1e9])
def test_invalid_max_dt(max_dt):
    with pytest.raises(ValueError, match="max_dt"):
        to_casadi(get_model("context"), max_dt)


def test_missing_casadi_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "casadi", None)
    monkeypatch.delitem(sys.modules, "fe_fast.export.casadi_graph", raising=False)
    with pytest.raises(ImportError, match=r"fe-fast\[casadi\]"):
        to_casadi(get_model("context"))
