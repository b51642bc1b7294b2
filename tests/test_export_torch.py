"""A model's rollout under `torch.export` and `torch.compile`."""

import pytest
import torch

import fe_fast

from .exported_models import BUILDERS, CENTER, SAMPLE_INTERVAL, get_model

COMPILED_KINDS = {
    "physics": "inductor",
    "step_per_dim": "aot_eager",
    "context_physics_history": "aot_eager",
    "ode_input_map": "aot_eager",
}


class Rollout(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x0, times, coefficients, controls):
        if isinstance(self.model, fe_fast.NeuralODE):
            return self.model.rollout(x0, times, controls)
        return self.model.rollout(x0, times, coefficients, controls)


def draw_inputs(model, batch_size, point_count, dt):
    mean = model.get_mean_coefficients()
    controls = torch.randn(batch_size, point_count - 1, model.control_dim) if model.control_dim else None
    times = (dt * (0.5 + torch.rand(point_count))).cumsum(0)
    return CENTER.float() + torch.rand(batch_size, 3), times, mean + 0.1 * torch.randn(mean.shape), controls


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "physics" else pytest.mark.slow) for kind in BUILDERS]
)
def test_saved_program_runs_with_other_shapes_and_steps(kind, tmp_path):
    module = Rollout(get_model(kind))
    examples = draw_inputs(module.model, 4, 6, SAMPLE_INTERVAL / 4)
    batch, steps = torch.export.Dim("batch"), torch.export.Dim("steps", min=2)
    shapes = {0: batch}, {0: steps + 1}, None, None if examples[3] is None else {0: batch, 1: steps}
    torch.export.save(torch.export.export(module, examples, dynamic_shapes=shapes), tmp_path / "rollout.pt2")
    loaded = torch.export.load(tmp_path / "rollout.pt2").module()
    for inputs in examples, draw_inputs(module.model, 7, 9, 3 * SAMPLE_INTERVAL), draw_inputs(module.model, 1, 3, 0.01):
        torch.testing.assert_close(loaded(*inputs), module(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "compiler"), COMPILED_KINDS.items())
def test_fullgraph_compile_matches_values_and_gradients(kind, compiler):
    torch.compiler.reset()
    module = Rollout(get_model(kind))
    compiled = torch.compile(module, fullgraph=True, backend=compiler)
    for dt in SAMPLE_INTERVAL / 4, 3 * SAMPLE_INTERVAL:
        x0, _, coefficients, controls = inputs = draw_inputs(module.model, 4, 6, dt)
        sources = [tensor.requires_grad_() for tensor in (x0, coefficients, controls) if tensor is not None]
        results = []
        for function in compiled, module:
            states = function(*inputs)
            gradients = torch.autograd.grad(
                states.square().mean(), [*sources, module.model.net.weight], allow_unused=True
            )
            results.append((states, gradients))
        torch.testing.assert_close(*results)
