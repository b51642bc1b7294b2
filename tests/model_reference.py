"""A model's dynamics in the data's units, in float64, from its stored tensors and `reference.py` alone."""

import math

import torch

import fe_fast
from fe_fast.models.calibration import Noise
from fe_fast.models.context_ode import ContextODE

from . import reference

KINDS = ["FunctionEncoder", "ContextODE", "NeuralODE"]
# A unicycle with the state (x, y, heading, speed) and the controls (throttle, turn rate).
UNICYCLE = {"angles": (2,), "learned": (3,), "ignored": (0, 1, 2)}


def compute_kinematics(x, u):
    heading, speed = x[..., 2], x[..., 3]
    return torch.stack([speed * heading.cos(), speed * heading.sin(), u[..., 1], torch.zeros_like(speed)], dim=-1)


def build_model(kind, d=4, m=2, width=8, **options):
    if kind == "FunctionEncoder":
        return fe_fast.FunctionEncoder(d, m, n_basis=3, hidden=(width,), **options)
    if kind == "ContextODE":
        return ContextODE(d, m, context_dim=2, hidden=(width,), **options)
    angles = options.get("angles", ())
    input_map = ["sincos" if index in angles else "identity" for index in range(d + m)]
    return fe_fast.NeuralODE([d + m + len(angles), width, d], input_map, **options)


def randomize_units(model):
    """Gives the model the units and the noise that a training might, with its random weights."""
    d, size = model.state_dim, model.state_dim + model.control_dim
    state = model.state_dict()
    center, scale = torch.randn(size).double(), 0.5 + 2 * torch.rand(size).double()
    center[model.structure.angles], scale[model.structure.angles] = 0, 1
    state |= {"scaling.center": center, "scaling.scale": scale, "scaling.time": torch.tensor(2.0).double()}
    model.load_state_dict(state | {"scaling.gain": 0.5 + torch.rand(d), "scaling.is_fitted": torch.tensor(True)})
    model.calibration.set_noise(Noise(1e-3 * (1 + torch.rand(d)), 1e-4 * (1 + torch.rand(d))))
    model.calibration.is_trained, model.calibration.sample_interval, model.calibration.max_step = True, 0.05, 0.04
    return model


def draw_coefficients(model, *batch):
    """As a tuple of arguments, which is empty for a `NeuralODE`."""
    if isinstance(model, fe_fast.NeuralODE):
        return ()
    return (0.5 * torch.randn(*batch, *model.prior.mean.shape).to(model.net.weight),)


def build_field(model, coefficients=None, physics=None):
    """dx/dt as a function of one state and its controls `[control_history + 1, m]`, newest first."""
    d, structure = model.state_dim, model.structure
    tensors = {name: tensor.double() for name, tensor in model.state_dict().items()}
    center, scale = tensors["scaling.center"], tensors["scaling.scale"]
    architecture = model.net.architecture
    nets = [
        reference.mlp(weight, architecture.layer_sizes, architecture.activation) for weight in tensors["net.weight"]
    ]
    is_learned = torch.tensor([dim in structure.learned for dim in range(d)])

    def field(x, controls):
        scaled = (x - center[:d]) / scale[:d]
        features = []
        for dim in sorted(set(range(d)) - set(structure.ignored)):
            features += [scaled[dim].sin(), scaled[dim].cos()] if dim in structure.angles else [scaled[dim]]
        features = torch.cat([torch.stack(features), ((controls - center[d:]) / scale[d:]).flatten()])
        if isinstance(model, fe_fast.FunctionEncoder):
            rates = sum(coefficients[:, index].double() * net(features) for index, net in enumerate(nets))
        else:
            rates = nets[0](features if coefficients is None else torch.cat([features, coefficients[0].double()]))
        rates = is_learned * rates * tensors["scaling.gain"] * scale[:d] / tensors["scaling.time"]
        return rates if physics is None else rates + physics(x, controls[0])

    return field


def take_step(field, x, controls, dt, max_step):
    count = max(math.ceil(abs(dt) / max_step - 1e-3), 1)
    for _ in range(count):
        x = x + reference.step(lambda t, state: field(state, controls), 0, x, dt / count, "rk4")
    return x
