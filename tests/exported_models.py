"""Tiny models with every feature that the exporters handle, and their steps in float64."""

from copy import deepcopy
from functools import cache, partial
from math import tau

import pytest
import torch

import fe_fast
from fe_fast.models.calibration import Noise
from fe_fast.models.context_ode import ContextODE

SAMPLE_INTERVAL = 0.02
CENTER, SPREAD = torch.tensor([3.0, -1.0, 0.0]).double(), torch.tensor([2.0, 0.5, 1.0]).double()


def compute_physics(x, u):
    drag = torch.where(x[..., 1] > -1, (x[..., 1] + 1) ** 1.5, 0.0)
    return torch.stack([x[..., 1] * x[..., 2].cos(), u[..., 0].clamp(-1, 1) - drag, 2 * u[..., 1]], dim=-1)


_build_encoder = partial(fe_fast.FunctionEncoder, 3, n_basis=3, hidden=(11, 9))
_PHYSICS_OPTIONS = {"physics": compute_physics, "learned": (1, 2), "ignored": (0,), "angles": (2,)}
BUILDERS = {
    "default": _build_encoder,
    "step_per_dim": partial(_build_encoder, 2, mix="step", per_dim=True, activation="softplus", learned=(0, 1)),
    "physics": partial(_build_encoder, 2, **_PHYSICS_OPTIONS),
    "physics_history": partial(_build_encoder, 2, control_history=2, activation="gelu", **_PHYSICS_OPTIONS),
    "step_history": partial(_build_encoder, 1, mix="step", control_history=3, activation="relu", angles=(2,)),
    "per_dim_linear": partial(_build_encoder, 1, per_dim=True, hidden=()),
    "context": partial(ContextODE, 3, hidden=(17,)),
    "context_physics_history": partial(ContextODE, 3, 2, hidden=(8, 8), control_history=1, **_PHYSICS_OPTIONS),
    "ode_input_map": partial(fe_fast.NeuralODE, [5, 12, 3], ["identity", 3, "sincos", "cos"], "sigmoid"),
    "ode_physics_history": partial(
        fe_fast.NeuralODE, [6, 8, 3], [1, 1, "sincos", 1, 2], control_history=2, **_PHYSICS_OPTIONS
    ),
}
_QUICK_KINDS = ("step_per_dim", "physics_history", "context", "ode_input_map")
KINDS = [pytest.param(kind, marks=() if kind in _QUICK_KINDS else pytest.mark.slow) for kind in BUILDERS]
FAMILY_KINDS = [kind for kind in KINDS if not kind.values[0].startswith("ode")]


def simulate_runs(control_dim, times, system_count=3, seed=0):
    """States `[S, T, 3]` with measurement noise, and controls `[S, T - 1, m]` or None."""
    generator = torch.Generator().manual_seed(seed)
    draw = partial(torch.randn, generator=generator, dtype=torch.float64)
    controls = draw(system_count, len(times) - 1, 2)
    frequencies = 5 + draw(system_count)
    states = [draw(system_count, 3)]
    for dt, u in zip(times.diff(), controls.unbind(1), strict=True):
        a, b, c = states[-1].unbind(-1)
        rates = torch.stack([frequencies * b, u[:, 0] - frequencies * a - b, a + u[:, 1] - c], dim=-1)
        states.append(states[-1] + dt * rates)
    measured = torch.stack(states, dim=1) + 0.01 * draw(system_count, len(times), 3)
    return CENTER + SPREAD * measured, controls[..., :control_dim] if control_dim else None


@cache
def get_model(kind):
    """Shared between tests, which must not change it."""
    torch.manual_seed(0)
    model = BUILDERS[kind]()
    times = SAMPLE_INTERVAL * torch.arange(60, dtype=torch.float64)
    states, controls = simulate_runs(model.control_dim, times)
    fe_fast.train(model, states, times, controls, False, steps=3)
    # So few steps leave no measurement noise and a long max_step, which would leave the filter and substeps untested.
    process = model.calibration.process_variance
    model.calibration.set_noise(Noise(process, process * torch.tensor([0.1, 1e-4, 0.02])))
    model.calibration.max_step = 0.7 * model.calibration.sample_interval
    return model


def draw_arguments(model):
    """x, u with its history, and coefficients, as float32."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    mean = model.get_mean_coefficients()
    u_size = model.control_dim * (model.structure.control_history + 1)
    x = CENTER + SPREAD * draw(3).abs()
    x[model.structure.angles] += 2 * tau
    return x.float(), draw(u_size), mean + 0.3 * draw(mean.shape)


def list_step_sizes(model):
    """As float32. They cover one step, several steps and more sample intervals than any history has."""
    step_sizes = [0, 0.4 * SAMPLE_INTERVAL, SAMPLE_INTERVAL, 3.3 * SAMPLE_INTERVAL]
    if not model.structure.control_history:
        step_sizes.append(-1.5 * model.max_step)
    return torch.tensor(step_sizes).tolist()


def compute_step(model, x, u, coefficients, dt):
    """One interval of `model.rollout` by RK4, with the exporters' arguments."""
    m, options = model.control_dim, {"method": "rk4"}
    if m:
        options["controls"] = u[None, :m]
    if model.structure.control_history:
        options["past_controls"] = u[m:].view(-1, m).flip(0)
    if not isinstance(model, fe_fast.NeuralODE):
        options["coefficients"] = coefficients
    return model.rollout(x, torch.tensor([0, dt], dtype=torch.float64), **options)[1]


@cache
def compute_reference(kind, dt):
    """The next state at `draw_arguments`, and its Jacobian with respect to each of them, by autograd in float64."""
    step = partial(compute_step, deepcopy(get_model(kind)).double(), dt=dt)
    arguments = tuple(argument.double() for argument in draw_arguments(get_model(kind)))
    with fe_fast.use_backend("torch"):
        return step(*arguments).detach(), *torch.autograd.functional.jacobian(step, arguments)


def build_model_with_large_inputs(activation, net_count, max_exponent, output_factor):
    """Untrained. The inputs of its activations reach about 10 ** max_exponent."""
    model = fe_fast.FunctionEncoder(2, 0, net_count, (12,), activation)
    with torch.no_grad():
        model.net.weight[:, :24] *= torch.logspace(-1, max_exponent, 24)
        model.net.weight[:, 36:] *= output_factor
    return model


def build_model_with_all_operations():
    """Untrained. Its physics has NaN in an unselected branch if the first state is negative."""

    def compute_rates(x, u):
        a, b = x.unbind(-1)
        first = torch.where(a > 0, a.sqrt() + a.log() + a**b, a.abs() / b) + torch.atan2(a, b) - b.floor()
        second = a.exp() * b.sin() - (a * u[..., 0]).cos().tanh() + (a <= b) + (u[..., 0] == 0.5) * a
        return torch.stack([first, second], dim=-1)

    return fe_fast.FunctionEncoder(2, 1, n_basis=1, hidden=(3,), physics=compute_rates)
