"""The C++ kernels of a model's `rollout`, `linearize` and `predict`, against the torch code and a reference."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

import fe_fast
from fe_fast.models import fused
from fe_fast.models.calibration import IntervalFit
from fe_fast.models.native_model import get_native_model, list_model_tensors

from .backends import CPP
from .compare import assert_near
from .model_reference import build_field, draw_coefficients, take_step
from .model_variants import VARIANTS, build_variant, get_physics

pytestmark = pytest.mark.skipif(not CPP, reason="needs the C++ kernels")
TIMES = torch.tensor([0, 0.05, 0.3, 0.4])


@contextmanager
def require_kernel():
    with ExitStack() as stack:
        for module in "inference", "linearization", "uncertainty":
            stack.enter_context(mock.patch(f"fe_fast.models.{module}.scale_call", side_effect=AssertionError))
        yield


def assert_kernel_matches_torch_code(call, tolerance):
    with fe_fast.trace_dispatch() as calls:  # each op must be recorded, so the model's kernel is not used
        expected = call()
    with require_kernel():
        actual = call()
    assert calls
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert (actual_part.dtype, actual_part.shape) == (expected_part.dtype, expected_part.shape)
        torch.testing.assert_close(actual_part, expected_part, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("variant", ["field", "physics_history", "context_history"])
@pytest.mark.parametrize("backend", CPP, ids=str)
def test_step_and_jacobians_match_independent_reference(variant, backend):
    model = build_variant(variant)
    (coefficients,), history = draw_coefficients(model), model.structure.control_history
    x, controls = 4 * torch.randn(4).double(), torch.randn(history + 1, 2).double()
    field = build_field(model, coefficients, get_physics(variant))

    def advance(x, control):
        return take_step(field, x, torch.cat([control[None], controls[1:]]), 0.1, model.max_step)

    past = {"past_controls": controls[1:].flip(0)} if history else {}
    with backend.active(), require_kernel():
        states = model.rollout(x, [0, 0.1], coefficients, controls[:1], **past)
        results = model.linearize(x, 0.1, coefficients, controls[0], **past)
    expected = advance(x, controls[0]), *torch.autograd.functional.jacobian(advance, (x, controls[0]))
    assert_near(states, torch.stack([x, expected[0]]), 1e-12)
    for actual_part, expected_part in zip(results, expected, strict=True):
        assert_near(actual_part, expected_part, 1e-12)


@pytest.mark.parametrize("variant", VARIANTS)
@settings(max_examples=6)
@given(data=st.data())
def test_matches_torch_code(variant, data):
    """Each argument is shared, broadcast or given for each sample, in either dtype, and contiguous or not."""
    dtypes = st.sampled_from([torch.float64, torch.float32])
    model = build_variant(variant, data.draw(dtypes))
    d, m, history = model.state_dim, model.control_dim, model.structure.control_history
    batches = st.sampled_from([(2, 3), (), (1, 1), (2, 1)])

    def draw_tensor(*shape):
        tensor = torch.randn(*data.draw(batches), *shape, 2, dtype=data.draw(dtypes))[..., 0]
        return tensor.contiguous() if data.draw(st.booleans()) else tensor

    x0, coefficients = 3 * draw_tensor(d), draw_coefficients(model, *data.draw(batches))
    # The samples' times differ, but too little to change the number of steps.
    times = (5 + TIMES * (1.05 + 0.01 * draw_tensor(1).tanh())).to(data.draw(dtypes))
    controls = draw_tensor(data.draw(st.sampled_from([3, 4])), m) if m else None
    past = {"past_controls": draw_tensor(history, m)} if history and data.draw(st.booleans()) else {}
    tolerance = 1e-11 if model.net.weight.dtype is torch.float64 else 2e-5
    roll_out = partial(model.rollout, x0, times, *coefficients, controls, final_only=data.draw(st.booleans()), **past)
    assert_kernel_matches_torch_code(lambda: [roll_out()], tolerance)
    dt = data.draw(st.sampled_from([0.25, times[..., 2] - times[..., 0]]))
    control = controls[..., 0, :] if m else None
    assert_kernel_matches_torch_code(partial(model.linearize, x0, dt, *coefficients, control, **past), tolerance)

    covariance = {}
    if coefficients and data.draw(st.booleans()):
        root = draw_tensor(*model.prior.root.shape).double() / 10
        covariance = {"covariance": root @ root.mT}
    slope_count = model.prior.mean.numel() if coefficients and data.draw(st.booleans()) else 0
    limits = torch.tensor([[-0.3], [0.4]]).expand(2, d)
    terms = torch.cat([limits, torch.randn(1 + slope_count, d) / 5]).double()
    model.calibration.interval_fit = IntervalFit(torch.rand(4).double(), 1 + torch.rand(14, d).double(), terms)
    predict = partial(model.predict, x0, times, *coefficients, controls, **covariance, **past)
    assert_kernel_matches_torch_code(predict, tolerance)


def test_predict_in_several_chunks_and_beyond_the_last_horizon(set_thread_count):
    model = build_variant("step_per_dim")
    model.calibration.time_scale, model.calibration.interval_fit = 1e-3, IntervalFit.make_default(4)
    model.calibration.interval_fit.factors.uniform_(1, 2)
    set_thread_count(3)
    times, covariance = torch.linspace(0, -1.5, 21).double(), torch.eye(3).expand(4, 3, 3) / 100
    arguments = torch.randn(110, 4).double(), times, *draw_coefficients(model, 110), torch.randn(20, 2), covariance
    assert_kernel_matches_torch_code(partial(model.predict, *arguments), 1e-11)


def test_samples_with_different_step_counts():
    model = build_variant("field")
    x0, controls, coefficients = torch.randn(2, 4).double(), torch.randn(2, 3, 2), draw_coefficients(model)
    times = torch.stack([TIMES, 3 * TIMES])
    with require_kernel():
        expected = [model.rollout(x0[row], times[row], *coefficients, controls[row]) for row in range(2)]
    assert_near(model.rollout(x0, times, *coefficients, controls), torch.stack(expected), 1e-12)


CHANGES = {
    "weight_in_place": lambda model: model.net.weight.data.mul_(1.5),
    "weight_storage": lambda model: setattr(model.net.weight, "data", 1.5 * model.net.weight.T.contiguous().T),
    "center_in_place": lambda model: model.scaling.center.data.add_(0.3),
    "time_replaced": lambda model: setattr(model.scaling, "time", 2 * model.scaling.time),
    "gain_in_place": lambda model: model.scaling.gain.numpy().fill(2),
    "state_dict": lambda model: model.load_state_dict(model.state_dict() | {"scaling.scale": 2 * model.scaling.scale}),
    "dtype": lambda model: model.float(),
    "max_step": lambda model: setattr(model.calibration, "max_step", 1.0),
    "solver": lambda model: model.solver.update(method="euler"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_of_the_model_take_effect(change):
    model = build_variant("field")
    roll_out = partial(model.rollout, torch.randn(4).double(), 8 * TIMES, *draw_coefficients(model), torch.randn(3, 2))
    with require_kernel():
        before = roll_out()
    tensors = list_model_tensors(model)
    assert get_native_model(model, tensors) is get_native_model(model, tensors)  # so a stale view would show
    CHANGES[change](model)
    assert_kernel_matches_torch_code(lambda: [roll_out()], 1e-5 if change == "dtype" else 1e-12)
    assert not torch.equal(roll_out(), before)


def test_write_to_noncontiguous_weight_takes_effect():
    model = build_variant("field")
    CHANGES["weight_storage"](model)
    roll_out = partial(model.rollout, torch.randn(4).double(), TIMES, *draw_coefficients(model), torch.randn(3, 2))
    roll_out()
    CHANGES["weight_in_place"](model)
    assert_kernel_matches_torch_code(lambda: [roll_out()], 1e-12)


@pytest.mark.parametrize("method", ["rollout", "linearize", "predict"])
@pytest.mark.parametrize("variant", ["physics_history", pytest.param("context", marks=pytest.mark.slow)])
def test_gradients_match_torch_code_after_inputs_and_model_are_replaced(method, variant):
    model = build_variant(variant).requires_grad_()
    is_one_step, history = method == "linearize", model.structure.control_history
    inputs = [torch.randn(4).double(), TIMES[2].double() if is_one_step else TIMES.double(), *draw_coefficients(model)]
    options = {"covariance": torch.eye(len(inputs[2][0]))[None].double()} if method == "predict" else {}
    if history:
        inputs.append(torch.randn(2 if is_one_step else (3, 2)).double())
        options["past_controls"] = torch.randn(history, 2).double()
    sources = [model.net.weight, *(tensor.requires_grad_() for tensor in (*inputs, *options.values()))]

    def compute_loss():
        return sum(result.square().sum() for result in getattr(model, method)(*inputs, **options))

    with fe_fast.trace_dispatch():
        expected = torch.autograd.grad(compute_loss(), sources)
    with require_kernel():
        loss = compute_loss()
    inputs[0].detach().zero_()
    model.net.weight = torch.nn.Parameter(2 * model.net.weight.detach())
    model.scaling.scale, model.calibration.max_step = 2 * model.scaling.scale, 1.0
    for actual_part, expected_part in zip(torch.autograd.grad(loss, sources), expected, strict=True):
        assert expected_part.abs().max() > 0
        assert_near(actual_part, expected_part, 1e-10)


def test_mean_has_zero_gradient_by_the_covariance():
    model, covariance = build_variant("no_controls"), torch.eye(3)[None].requires_grad_()
    mean, _ = model.predict(torch.randn(4), TIMES, *draw_coefficients(model), covariance=covariance)
    mean.sum().backward()
    assert not covariance.grad.any()


def test_second_derivatives_and_modified_scaling():
    model = build_variant("no_controls")
    x0, coefficients = torch.randn(4).double().requires_grad_(), draw_coefficients(model)
    assert torch.autograd.gradgradcheck(lambda x0: model.rollout(x0, [0, 0.05], *coefficients), x0, fast_mode=True)
    states = model.rollout(x0, TIMES, *coefficients)
    model.scaling.center += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        states.sum().backward()


def test_parametrized_weight_is_read_through_its_parametrization():
    model, expected_model = build_variant("field"), build_variant("field")
    arguments = torch.randn(4).double(), TIMES, *draw_coefficients(model), torch.randn(3, 2)
    model.rollout(*arguments)
    torch.nn.utils.parametrize.register_parametrization(model.net, "weight", torch.nn.Tanh())
    expected_model.net.weight.tanh_()
    assert_near(model.rollout(*arguments), expected_model.rollout(*arguments), 1e-12)


def test_buffer_replaced_by_parameter_gets_its_gradient():
    model = build_variant("no_controls")
    arguments = torch.randn(4).double(), TIMES, *draw_coefficients(model)
    expected = model.rollout(*arguments)
    model.scaling.gain = torch.nn.Parameter(model.scaling.gain)
    states = model.rollout(*arguments)
    states.sum().backward()
    assert_near(states, expected, 1e-12)
    assert model.scaling.gain.grad.all()


def test_running_call_survives_replacement_of_the_model_tensors():
    """As when another thread casts the model while the kernel has released the GIL."""
    model = build_variant("field")
    arguments = torch.randn(4).double(), TIMES, *draw_coefficients(model), torch.randn(3, 2)
    expected, run_kernel = model.rollout(*arguments), fused._Call.run_kernel
    weight_storage = StorageWeakRef(model.net.weight.untyped_storage())

    def cast_model_and_run_kernel(*kernel_arguments):
        model.float()
        assert not weight_storage.expired()
        run_kernel(*kernel_arguments)

    with mock.patch.object(fused._Call, "run_kernel", cast_model_and_run_kernel):
        assert torch.equal(model.rollout(*arguments), expected)
    model.rollout(*arguments)
    assert weight_storage.expired()
