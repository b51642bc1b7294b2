"""Small models with random weights and units, which cover the structures that the C++ model kernels distinguish."""

import torch

from .model_reference import UNICYCLE, build_model, compute_kinematics, randomize_units

VARIANTS = {
    "field": ("FunctionEncoder", {}),
    "no_controls": ("FunctionEncoder", {"m": 0, "angles": (1,)}),
    "step_per_dim": ("FunctionEncoder", {"mix": "step", "per_dim": True}),
    "physics_history": ("FunctionEncoder", {"physics": compute_kinematics, "control_history": 2, **UNICYCLE}),
    "context": ("ContextODE", {"m": 0}),
    "context_history": ("ContextODE", {"physics": compute_kinematics, "control_history": 1, **UNICYCLE}),
    "neural_ode": ("NeuralODE", {"control_history": 1}),
}
FAMILY_VARIANTS = [name for name, (kind, _) in VARIANTS.items() if kind != "NeuralODE"]


def build_variant(name, dtype=torch.float64):
    torch.manual_seed(0)
    kind, options = VARIANTS[name]
    model = randomize_units(build_model(kind, **options))
    if kind != "NeuralODE":
        model.prior.fit_samples(0.5 * torch.randn(30, *model.prior.mean.shape), 0)
        model.prior.root = model.prior.root.contiguous()  # as after training, so that calls reuse the kernels' view
    return model.to(dtype).requires_grad_(False)


def get_physics(name):
    return VARIANTS[name][1].get("physics")
