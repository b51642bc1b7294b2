"""The exported C against the Python model."""

import sys
from copy import deepcopy
from functools import cache
from math import inf, nan, pi, tau

import pytest
import torch
from hypothesis import given, settings, strategies

import fe_fast
from fe_fast.core.architecture import ACTIVATIONS
from fe_fast.core.expression import OPERATIONS
from fe_fast.core.expression_builder import ExpressionBuilder
from fe_fast.export.c_syntax import format_double, format_float
from fe_fast.export.snapshot import MAX_STEP_COUNT

from . import exported_models
from .compiled_plant import INVALID_ARGUMENT, OK, SKIPPED, UNTRAINED, CompiledEstimator, CompiledPlant, run_command
from .exported_models import (
    FAMILY_KINDS,
    KINDS,
    SAMPLE_INTERVAL,
    compute_reference,
    compute_step,
    draw_arguments,
    get_model,
    list_step_sizes,
    simulate_runs,
)
from .families import TIMES, build_small_model, simulate_oscillators, train

NO_CONTROL = torch.empty(0)


@pytest.fixture(scope="module")
def get_plant(tmp_path_factory):
    return cache(lambda kind: CompiledPlant(get_model(kind), tmp_path_factory.mktemp(kind)))


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def assert_matches_model(plant, x, u, coefficients, dt):
    def step(x, u):
        return compute_step(plant.model, x, u, coefficients, dt)

    expected = step(x, u), *torch.autograd.functional.jacobian(step, (x, u))
    for actual_part, expected_part in zip(plant.linearize(x, u, coefficients, dt), expected, strict=True):
        assert_close(actual_part, expected_part)


def list_transitions(model, is_uneven, count=30):
    """(x, x_next, dt, control) in float32, with wrapped angles."""
    factors = 0.2 + 2 * torch.rand(count + 1) if is_uneven else torch.ones(count + 1)
    times = (SAMPLE_INTERVAL * factors).double().cumsum(0)
    states, controls = simulate_runs(model.control_dim, times, system_count=1, seed=1)
    states, angles = states[0], model.structure.angles
    states[:, angles] = (states[:, angles] - states[count // 2, angles]) % tau - pi
    controls = [None] * count if controls is None else controls[0].float().contiguous()
    return list(zip(states[:-1].float(), states[1:].float(), times.diff().float().tolist(), controls, strict=True))


def assert_updates_match(compiled, estimator, transitions):
    for transition in transitions:
        skipped_before = int(estimator.skipped)
        expected = estimator.update(*transition)
        assert compiled.update(*transition) == (SKIPPED if estimator.skipped > skipped_before else OK)
        assert_close(compiled.coefficients, expected)
    assert compiled.skipped == estimator.skipped
    assert_close(compiled.covariance, estimator.covariance, 1e-5 * float(estimator.covariance.max()))


@pytest.mark.parametrize("kind", KINDS)
def test_step_and_jacobians_match_float64_rollout(kind, get_plant):
    plant = get_plant(kind)
    arguments = draw_arguments(plant.model)
    for dt in list_step_sizes(plant.model):
        results = plant.linearize(*arguments, dt)
        assert torch.equal(plant.step(*arguments, dt), results[0])
        for actual, expected in zip(results, compute_reference(kind, dt)[:3], strict=True):
            assert_close(actual, expected, 2e-6)


@pytest.mark.parametrize("kind", FAMILY_KINDS)
@pytest.mark.parametrize(("is_uneven", "forgetting"), [(False, 0.99), (True, 0.95)])
def test_update_matches_online_estimator(kind, is_uneven, forgetting, get_plant):
    plant = get_plant(kind)
    start = draw_arguments(plant.model)[2] if is_uneven else None
    compiled, estimator = CompiledEstimator(plant, start, forgetting), plant.model.online(start, forgetting)
    initial = compiled.coefficients
    assert torch.equal(initial, estimator.coefficients)
    assert_updates_match(compiled, estimator, list_transitions(plant.model, is_uneven))
    assert (compiled.coefficients - initial).abs().max() > 1e-3


def test_update_skips_and_restarts_like_online_estimator(get_plant):
    plant = get_plant("physics_history")
    transitions = [list(transition) for transition in list_transitions(plant.model, is_uneven=True)]
    transitions[3][0] = torch.tensor([0, nan, 0])
    transitions[6][1] = torch.tensor([0, 1e4, 0])
    transitions[9][2] = 1.01 * plant.model.time_scale
    transitions[12][2] = inf
    transitions[15][3] = torch.tensor([1e30, 0])
    transitions[18][3] = torch.tensor([0, nan])
    del transitions[24]
    compiled = CompiledEstimator(plant)
    assert_updates_match(compiled, plant.model.online(), transitions)
    assert compiled.skipped == 6


def test_invalid_estimator_arguments_change_nothing(get_plant):
    plant = get_plant("context")
    for coefficients, forgetting in (None, 0), (None, 1.1), (None, nan), (torch.tensor([[0, inf]]), 0.9):
        rejected = CompiledEstimator(plant, coefficients, forgetting)
        assert rejected.status == INVALID_ARGUMENT and (rejected.memory == 0xFF).all()
    estimator = CompiledEstimator(plant, forgetting=1)
    assert estimator.status == OK
    memory = estimator.memory.clone()
    for dt in 0, -0.1:
        assert estimator.update(torch.zeros(3), torch.ones(3), dt, None) == INVALID_ARGUMENT
    assert torch.equal(estimator.memory, memory)


@pytest.mark.parametrize("kind", ["context", "physics_history"])
def test_invalid_dt_gives_nan(kind, get_plant):
    plant = get_plant(kind)
    arguments = draw_arguments(plant.model)
    negative = [-0.01] if plant.model.structure.control_history else []
    for dt in nan, inf, -inf, 3e38, 1.01 * MAX_STEP_COUNT * plant.model.max_step, *negative:
        assert all(part.isnan().all() for part in (plant.step(*arguments, dt), *plant.linearize(*arguments, dt)))


def test_null_coefficients_are_prior_mean(get_plant):
    plant = get_plant("step_per_dim")
    x, u, _ = draw_arguments(plant.model)
    assert torch.equal(plant.step(x, u, None, 0.05), plant.step(x, u, plant.model.prior.mean.contiguous(), 0.05))


def test_ignored_state_far_from_origin(get_plant):
    plant = get_plant("physics_history")
    x, u, coefficients = draw_arguments(plant.model)
    offset = torch.tensor([1e6, 0, 0])
    near, far = (plant.linearize(state, u, coefficients, 0.05) for state in (x, x + offset))
    assert torch.equal(near[0][1:], far[0][1:]) and torch.equal(near[1], far[1])
    assert CompiledEstimator(plant).update(x + offset, far[0], 0.05, u) == OK


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_with_large_inputs_and_nan(activation, tmp_path):
    model = exported_models.build_model_with_large_inputs(activation, net_count=2, max_exponent=2.5, output_factor=0.02)
    plant = CompiledPlant(model, tmp_path)
    assert_matches_model(plant, torch.tensor([1.0, -0.7]), NO_CONTROL, model.prior.mean, 0.01)
    assert plant.step(torch.tensor([nan, 0]), None, None, 0.01).isnan().all()


def test_all_physics_operations_in_untrained_model(tmp_path):
    model = exported_models.build_model_with_all_operations()
    assert {node.operation for node in model.scaled_physics.nodes} == set(OPERATIONS)
    plant = CompiledPlant(model, tmp_path)
    for x in [0.7, 1.3], [-0.4, 0.6]:
        assert_matches_model(plant, torch.tensor(x), torch.tensor([0.5]), model.prior.mean, 0.05)
    assert CompiledEstimator(plant).status == UNTRAINED


@pytest.mark.slow
def test_physics_with_constant_beyond_float32(tmp_path):
    builder = ExpressionBuilder(1)
    (x,) = builder.inputs
    physics = builder.build([builder.apply("where", (x < 1e300) * (x > -inf), 2.0, nan)])
    model = fe_fast.NeuralODE([1, 1], physics=physics)
    assert_matches_model(CompiledPlant(model, tmp_path), torch.ones(1), NO_CONTROL, None, 0.1)


@pytest.mark.slow
def test_trained_model_over_long_run(tmp_path):
    model = build_small_model()
    train(model, steps=200)
    plant = CompiledPlant(model, tmp_path, ["-O2"])
    compiled, estimator = CompiledEstimator(plant), model.online()
    dt = float(TIMES[1].float())
    runs = simulate_oscillators(seed=1)[1:3].flatten(0, 1).float()
    assert_updates_match(compiled, estimator, [(*pair, dt, None) for run in runs for pair in run.unfold(0, 2, 1).mT])
    states = [runs[0, 0]]
    for _ in TIMES[1:]:
        states.append(plant.step(states[-1], None, compiled.coefficients, dt))
    assert_close(torch.stack(states), deepcopy(model).double().rollout(states[0], TIMES, compiled.coefficients))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the symbols of glibc's libm")
@pytest.mark.parametrize("kind", KINDS)
def test_needs_only_libm_and_has_no_mutable_globals(kind, get_plant):
    symbols = [line.split()[-2:] for line in run_command("nm", get_plant(kind).object_path).splitlines()]
    libm = run_command("nm", "--dynamic", "--defined-only", run_command("cc", "-print-file-name=libm.so.6").strip())
    allowed = {line.split()[-1].partition("@")[0] for line in libm.splitlines()}
    allowed |= {"memcpy", "memset", "_GLOBAL_OFFSET_TABLE_"}
    assert {name for symbol_type, name in symbols if symbol_type == "U"} <= allowed
    assert {symbol_type for symbol_type, _ in symbols} == set("UTtRr")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_optimized_build_has_no_warnings(kind, tmp_path):
    plant = CompiledPlant(get_model(kind), tmp_path, ["-O2", "-Wshadow", "-Wvla"])
    dt = list_step_sizes(plant.model)[3]
    assert_close(plant.linearize(*draw_arguments(plant.model), dt)[1], compute_reference(kind, dt)[1])


@settings(max_examples=100)
@given(
    value=strategies.floats(allow_nan=False, allow_infinity=False),
    single=strategies.floats(width=32, allow_nan=False, allow_infinity=False),
)
def test_float_literals_are_exact(value, single):
    assert float.fromhex(format_double(value)) == value
    assert float.fromhex(format_float(single).removesuffix("f")) == single
