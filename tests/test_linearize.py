"""`linearize` against autograd on the float64 reference."""

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.testing import assert_close

import fe_fast

from . import model_reference
from .model_reference import KINDS, UNICYCLE, build_model, compute_kinematics, draw_coefficients, randomize_units

STRUCTURES = {"plain": {}, "angles": {"angles": (0, 2)}, "physics": UNICYCLE | {"physics": compute_kinematics}}
TOLERANCE = {"atol": 2e-5, "rtol": 2e-5, "check_dtype": False}


@pytest.mark.slow_in_interpreter
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_reference(backend, kind, structure):
    options = STRUCTURES[structure]
    model = randomize_units(build_model(kind, **options))
    x, controls, coefficients = 4 * torch.randn(2, 4).double(), torch.randn(2, 2).double(), draw_coefficients(model, 2)
    dt = torch.tensor([0.05, -0.15]).double()  # one step and two
    fields = [
        model_reference.build_field(model, *(part[index] for part in coefficients), physics=options.get("physics"))
        for index in range(2)
    ]
    max_step = model.max_step
    actual = [part.cpu() for part in model.to(backend.device).linearize(x, dt, *coefficients, controls)]
    for index, field in enumerate(fields):

        def step(x, u, field=field, index=index):
            return model_reference.take_step(field, x, u[None], float(dt[index]), max_step)

        inputs = x[index], controls[index]
        expected = step(*inputs), *jacobian(step, inputs, vectorize=True)
        assert_close([part[index] for part in actual], list(expected), **TOLERANCE)


@pytest.mark.parametrize("has_past_controls", [False, True])
@pytest.mark.parametrize("dt", [0.06, 0.1, 0.25])  # the sample interval is 0.1
@pytest.mark.parametrize("kind", KINDS)
def test_control_history_matches_rollout_gradients(kind, dt, has_past_controls):
    model = randomize_units(build_model(kind, control_history=2))
    x, controls, coefficients = torch.randn(4), torch.randn(2), draw_coefficients(model)
    past = torch.randn(2, 2) if has_past_controls else None

    def step(x, u):
        return model.rollout(x, [0, dt], *coefficients, u[None], past_controls=past)[-1]

    expected = step(x, controls), *jacobian(step, (x, controls))
    assert_close(model.linearize(x, dt, *coefficients, controls, past), expected, **TOLERANCE)


@pytest.mark.parametrize("options", [{"mix": "step"}, {"per_dim": True}])
def test_encoder_options_match_rollout_gradients(options):
    model = randomize_units(build_model("FunctionEncoder", **options))
    x, controls, (coefficients,) = torch.randn(4), torch.randn(2), draw_coefficients(model)

    def step(x, u):
        return model.rollout(x, [0, 0.2], coefficients, u[None])[-1]

    assert_close(model.linearize(x, 0.2, coefficients, controls), (step(x, controls), *jacobian(step, (x, controls))))


@pytest.mark.parametrize("batch", [(), (0,), (1,), (3, 2)])
@pytest.mark.parametrize(("m", "control_history"), [(0, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_shapes_and_broadcasting(kind, m, control_history, batch):
    model = randomize_units(build_model(kind, m=m, control_history=control_history))
    x, controls = torch.randn(*batch, 4), torch.randn(*batch, m) if m else None
    past = torch.randn(*batch, 1, m) if control_history else None
    coefficients = draw_coefficients(model)
    actual = model.linearize(x, 0.15, *coefficients, controls, past)
    assert [part.shape for part in actual] == [(*batch, 4), (*batch, 4, 4), (*batch, 4, m)]
    assert {part.dtype for part in actual} == {torch.float32}
    expanded = [part.expand(*batch, -1, -1) for part in coefficients]
    assert_close(model.linearize(x.numpy(), torch.full(batch, 0.15), *expanded, controls, past), actual, **TOLERANCE)


def test_invalid_arguments_are_named():
    model = randomize_units(build_model("FunctionEncoder"))
    x, controls, (coefficients,) = torch.randn(3, 4), torch.randn(3, 2), draw_coefficients(model)
    with pytest.raises(ValueError, match=r"x must have shape \[..., 4\], got \[3, 3\]"):
        model.linearize(x[:, :3], 0.1, coefficients, controls)
    with pytest.raises(ValueError, match=r"x \[3\], dt \[2\]"):
        model.linearize(x, [0.1, 0.1], coefficients, controls)
    with pytest.raises(ValueError, match="control_dim=2, and none were given"):
        model.linearize(x, 0.1, coefficients)
    with pytest.raises(ValueError, match="control_history=0"):
        model.linearize(x, 0.1, coefficients, controls, past_controls=controls)


@pytest.mark.slow_in_interpreter
def test_runs_one_compiled_call(compiled_backend):
    model = randomize_units(build_model("FunctionEncoder", **STRUCTURES["physics"])).to(compiled_backend.device)
    with fe_fast.trace_dispatch() as calls:
        model.linearize(torch.randn(3, 4), 0.05, *draw_coefficients(model), torch.randn(3, 2))
    assert [call.backend for call in calls] == [compiled_backend.name]


@pytest.mark.parametrize("options", [{"activation": "relu"}, {"learned": (3,)}], ids=str)
def test_nan_sample_alone_has_nan_jacobians(options, cpu_backend):
    model = randomize_units(build_model("FunctionEncoder", **options))
    x, controls, coefficients = torch.randn(3, 4), torch.randn(3, 2), draw_coefficients(model)
    expected = model.linearize(x, 0.05, *coefficients, controls)
    controls[1, 0] = torch.nan
    for actual_part, expected_part in zip(model.linearize(x, 0.05, *coefficients, controls), expected, strict=True):
        assert actual_part[1].isnan().all()
        assert torch.equal(actual_part[::2], expected_part[::2])
