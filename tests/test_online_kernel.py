"""The C++ kernel of `OnlineEstimator.update`, against the torch code and against an independent reference."""

import copy
import pickle
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_fast

from .backends import CPP
from .compare import assert_near
from .estimator_reference import ReferenceEstimator
from .families import FIXTURES
from .model_variants import FAMILY_VARIANTS, build_variant, get_physics

pytestmark = pytest.mark.skipif(not CPP, reason="needs the C++ kernels")
DT = 0.1  # the sample interval of the variants


def record_runs(model, dt):
    """Noisy states `[S, N + 1, d]` and controls `[S, N, m]`, for the steps `dt` `[S, N]`."""
    coefficients = model.prior.mean + 0.2 * torch.randn(len(dt), *model.prior.mean.shape)
    controls = torch.randn(*dt.shape, model.control_dim).double()
    x0, times = torch.randn(len(dt), model.state_dim).double(), torch.nn.functional.pad(dt.cumsum(1), (1, 0))
    states = model.rollout(x0, times, coefficients, controls if model.control_dim else None)
    return states + 0.01 * torch.randn_like(states), controls


def list_transitions(model, dt):
    states, controls = record_runs(model, dt)
    return [
        [states[:, row].clone(), states[:, row + 1].clone(), dt[:, row].clone(), control if model.control_dim else None]
        for row, control in enumerate(controls.unbind(1))
    ]


def make_estimator(model, system_count, forgetting=0.9):
    return model.online(model.prior.mean.expand(system_count, -1, -1), forgetting)


def update_in_kernel(estimator, *transition):
    with mock.patch.object(fe_fast.OnlineEstimator, "_update_in_torch", side_effect=AssertionError("declined")):
        return estimator.update(*transition)


def update_in_torch(estimator, *transition):
    with fe_fast.trace_dispatch() as calls:  # each op must be recorded, so the model's kernel is not used
        coefficients = estimator.update(*transition)
    assert calls
    return coefficients


@cache
def run_reference(variant, has_measurement_noise):
    """The model, each transition with the coefficients after it, and the last covariance. Both windows restart."""
    model = build_variant(variant)
    model.calibration.measurement_variance *= has_measurement_noise
    model.calibration.max_step = 0.05
    states, controls = (runs[0] for runs in record_runs(model, torch.full((1, 6), DT).double()))
    reference = ReferenceEstimator(model, 0.9, get_physics(variant))
    steps = [
        ((x, x_next, DT, control if model.control_dim else None), reference.update(x, x_next, DT, control))
        for x, x_next, control in zip(states, states[1:], controls, strict=False)
    ]
    return model, steps, reference.root @ reference.offset_covariance @ reference.root.T


@pytest.mark.parametrize("backend", CPP, ids=str)
@pytest.mark.parametrize(
    ("variant", "has_measurement_noise"),
    [("no_controls", False), ("context_history", True), pytest.param("physics_history", True, marks=pytest.mark.slow)],
)
def test_matches_independent_reference(variant, has_measurement_noise, backend):
    model, steps, covariance = run_reference(variant, has_measurement_noise)
    estimator = model.online(forgetting=0.9)
    with backend.active():
        for transition, expected in steps:
            assert_near(update_in_kernel(estimator, *transition), expected, 1e-9)
    assert_near(estimator.covariance[0], covariance, 1e-9)


@pytest.mark.parametrize("variant", FAMILY_VARIANTS)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**16), system_count=st.sampled_from([3, 1, 37]), is_double=st.booleans())
def test_matches_torch_code(variant, seed, system_count, is_double):
    """With uneven steps that need different numbers of substeps, faults, and runs that restart."""
    model = build_variant(variant, torch.float64 if is_double else torch.float32)
    torch.manual_seed(seed)
    model.calibration.measurement_variance *= torch.rand(model.state_dim) < 0.3
    transitions = list_transitions(model, 0.02 + 0.2 * torch.rand(system_count, 14).double())
    transitions[2][0][0, 0] = torch.nan
    transitions[5][1][-1, -1] = 1e4
    transitions[7][2][0] = 1.1 * model.time_scale
    transitions[9][0][-1] += 0.01
    in_kernel, in_torch, alternating = (make_estimator(model, system_count) for _ in range(3))
    tolerance = 1e-9 if is_double else 2e-3
    for index, transition in enumerate(transitions):
        expected = update_in_torch(in_torch, *transition)
        assert_near(update_in_kernel(in_kernel, *transition), expected, tolerance)
        assert_near((update_in_kernel if index % 4 else update_in_torch)(alternating, *transition), expected, tolerance)
    assert_near(in_kernel.covariance, in_torch.covariance, tolerance)
    assert in_kernel.skipped.tolist() == in_torch.skipped.tolist() == alternating.skipped.tolist()
    assert in_kernel.skipped.sum() == 3


def test_result_does_not_depend_on_the_batch_or_the_threads(set_thread_count):
    model = build_variant("step_per_dim")
    batched, single = model.online(model.prior.mean.expand(4, 10, -1, -1)), model.online()
    set_thread_count(3)
    for x, x_next, _, control in list_transitions(model, torch.full((40, 4), DT).double()):
        update_in_kernel(batched, x.view(4, 10, -1), x_next.view(4, 10, -1), DT, control.view(4, 10, -1))
        update_in_kernel(single, x[-1].tolist(), x_next[-1].numpy(), DT, control[-1])
    assert_near(batched.coefficients[-1, -1], single.coefficients, 1e-10)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_and_earlier_results_are_independent(duplicate):
    model = build_variant("physics_history")
    transitions = list_transitions(model, torch.full((2, 8), DT).double())
    transitions[6][0][0, 0] = torch.nan
    estimator = make_estimator(model, 2)
    for transition in transitions[:4]:
        update_in_kernel(estimator, *transition)
    fork, coefficients, skipped = duplicate(estimator), estimator.coefficients, estimator.skipped
    saved_coefficients = coefficients.clone()
    for current in estimator, fork:
        for transition in transitions[4:]:
            update_in_kernel(current, *transition)
    assert torch.equal(fork.coefficients, estimator.coefficients)
    assert torch.equal(coefficients, saved_coefficients)
    assert skipped.tolist() == [0, 0] and estimator.skipped.tolist() == [1, 0]


def test_rejected_update_changes_nothing():
    model = build_variant("physics_history")
    first, second = list_transitions(model, torch.full((2, 2), DT).double())
    estimator, undisturbed = make_estimator(model, 2), make_estimator(model, 2)
    for current in estimator, undisturbed:
        current.update(*first)
    with pytest.raises(ValueError, match="dt must be positive"):
        estimator.update(*second[:2], torch.tensor([DT, -DT]), second[3])
    last_weight = model.net.weight[-1, -1].item()
    model.net.weight.data[-1, -1] += 1e-9
    with pytest.raises(RuntimeError, match="weights have changed"):
        estimator.update(*second)
    model.net.weight.data[-1, -1] = last_weight
    assert torch.equal(estimator.update(*second), undisturbed.update(*second))


@pytest.mark.parametrize("update", [update_in_kernel, update_in_torch])
def test_estimator_pickled_with_format_2_resumes(update):
    """The fixture also has the transitions that followed, and the coefficients that its release computed from them."""
    fixture = torch.load(FIXTURES / "estimator_2.pt", weights_only=False)
    for transition in fixture["transitions"]:
        coefficients = update(fixture["estimator"], *transition)
    assert_near(coefficients, fixture["coefficients"], 1e-10)


@pytest.mark.parametrize("update", [update_in_kernel, update_in_torch])
def test_starting_coefficients_with_transposed_batch_axes(update):
    model = build_variant("field")
    start = (model.prior.mean + 0.1 * torch.randn(3, 2, 1, 3)).transpose(0, 1)
    x, control = torch.randn(2, 3, 4).double(), torch.randn(2, 3, 2)
    transition = x, x + 0.01, DT, control
    assert_near(update(model.online(start), *transition), model.online(start.contiguous()).update(*transition), 1e-9)
