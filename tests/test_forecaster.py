"""Forecasters against a float64 reference, and on systems whose disturbances and noise are known."""

import pickle
from copy import deepcopy
from functools import cache
from math import pi, tau

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import fe_fast
from fe_fast import fit_forecaster

from .forecaster_reference import ReferenceForecaster, compute_rms
from .model_reference import draw_coefficients
from .model_variants import VARIANTS, build_variant, get_physics
from .oscillators import DT, simulate_run, simulate_systems

ROW_COUNT = 40


def build_model(name, dtype=torch.float64):
    model = build_variant(name, dtype)
    model.solver = {"method": "rk4"}  # as the reference integrates
    return model


@cache
def build_problem(name):
    """Coefficients, and a run of the model with a persistent disturbance."""
    model, generator = build_model(name), np.random.default_rng(0)
    coefficients, times = draw_coefficients(model), model.sample_interval * np.arange(ROW_COUNT)
    controls = generator.standard_normal((ROW_COUNT - 1, model.control_dim))
    with fe_fast.use_backend("torch"):
        states = model.rollout(np.ones(4), times, *coefficients, controls if model.control_dim else None).numpy()
    drift = lfilter([0.02], [1, -0.8], generator.standard_normal(states.shape), axis=0).cumsum(0)
    return next(iter(coefficients), None), states + drift, times, controls


def fit_variant(name, dtype=torch.float64, device="cpu"):
    """The forecaster, and the states, times and controls that it was fitted to."""
    coefficients, states, times, controls = build_problem(name)
    run = states, times, controls if controls.size else None
    return fit_forecaster(build_model(name, dtype).to(device), *run, coefficients), *run


@cache
def compute_reference(name, history_count, step_count):
    coefficients, states, _, controls = build_problem(name)
    reference = ReferenceForecaster(build_model(name), coefficients, get_physics(name), states, controls)
    return reference.roll_out(states[:history_count], controls[: history_count - 1 + step_count])


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "step_per_dim"])
@pytest.mark.slow_in_interpreter
def test_matches_reference(backend, name):
    dtype = backend.dtypes[-1]
    forecaster, states, times, controls = fit_variant(name, dtype, backend.device)
    actual = forecaster.rollout(states[:7], times[:13], None if controls is None else controls[:12]).cpu()
    np.testing.assert_allclose(actual, compute_reference(name, 7, 6), atol=1e-7 if dtype is torch.float64 else 1e-4)


@pytest.mark.parametrize("history_count", [1, 2])
def test_missing_history_counts_as_no_residual(history_count):
    forecaster, states, times, controls = fit_variant("physics_history")
    actual = forecaster.rollout(states[:history_count], times[: history_count + 3], controls[: history_count + 3])
    np.testing.assert_allclose(actual, compute_reference("physics_history", history_count, 3), atol=1e-7)


@cache
@torch.enable_grad()
def train_model():
    torch.manual_seed(0)
    model = fe_fast.FunctionEncoder(2, 1, n_basis=3, hidden=(16,))
    fe_fast.train(model, *simulate_systems([2, 3, 4, 5, 6], noise=0.01), False, steps=200)
    return model.requires_grad_(False)


def simulate_disturbed_run(persistence, measurement_noise=0.0, strength=0.3):
    """The control that the oscillator gets differs from the recorded one by an autoregressive process."""
    generator = np.random.default_rng(1)
    _, times, controls = simulate_run(3.5, 1000, seed=9)
    disturbance = lfilter([(1 - persistence**2) ** 0.5], [1, -persistence], generator.standard_normal(1000))
    states, *_ = simulate_run(3.5, 1000, 9, measurement_noise, controls=controls + strength * disturbance[:, None])
    return states, times, controls


@pytest.mark.parametrize(
    ("options", "max_ratio"),
    [
        ({"persistence": 0.95}, 0.7),
        ({"persistence": 0}, 1.02),
        ({"persistence": 0, "strength": 0, "measurement_noise": 0.05}, 0.97),
    ],
    ids=["persistent", "white", "measurement"],
)
def test_error_relative_to_model(options, max_ratio):
    states, times, controls = simulate_disturbed_run(**options)
    report = fe_fast.evaluate(train_model(), states, times, controls, horizon=3, adapt_duration=300 * DT)
    errors = report.combine_errors(report.errors)
    assert errors["forecaster"] < max_ratio * errors["model"]
    assert f"{errors['forecaster'] / errors['model']:.3g} times the model's" in str(report)


@pytest.mark.parametrize("name", ["step_per_dim", "physics_history", "neural_ode"])
def test_exact_model_gets_no_correction(name):
    model, (coefficients, _, times, controls) = build_variant(name), build_problem(name)
    arguments = () if coefficients is None else (coefficients,)
    states = model.rollout(np.ones(4), times, *arguments, controls)
    forecaster = fit_forecaster(model, states, times, controls, coefficients)
    np.testing.assert_allclose(forecaster.rollout(states[:5], times, controls), states[4:], atol=1e-4)


def test_uneven_times_add_no_error():
    model, (coefficients, *_) = build_variant("no_controls"), build_problem("no_controls")
    times = np.r_[0, 10 ** np.random.default_rng(0).uniform(-6, -0.5, 200)].cumsum()
    states = model.rollout(np.ones(4), times, coefficients)
    forecaster = fit_forecaster(model, states, times, None, coefficients)
    np.testing.assert_allclose(forecaster.rollout(states[:100], times), states[99:], atol=1e-6)


@settings(max_examples=8)
@given(st.lists(st.floats(0, 0.599), min_size=1, max_size=5), st.sampled_from(["field", "no_controls"]))
def test_output_times_do_not_change_other_outputs(offsets, name):
    forecaster, states, times, controls = fit_variant(name)
    dense_times = np.sort(np.r_[times[:11], times[4] + np.array(offsets)])
    rows = np.searchsorted(times, dense_times, "right") - 1
    expected = forecaster.rollout(states[:5], times[:11], None if controls is None else controls[:11])
    actual = forecaster.rollout(states[:5], dense_times, None if controls is None else controls[rows])
    np.testing.assert_allclose(actual[np.searchsorted(dense_times[4:], times[4:11])], expected, atol=1e-5)


@settings(max_examples=8)
@given(st.tuples(st.booleans(), st.booleans(), st.booleans()).filter(any), st.integers(0, 99))
def test_batch_matches_single_samples(is_batched, seed):
    forecaster, states, times, _ = fit_variant("physics_history")
    generator = np.random.default_rng(seed)
    batches = [
        states[:6] + 0.01 * generator.standard_normal((2, 3, 6, 4)),
        times[:10] + 0.02 * generator.uniform(size=(2, 3, 10)),
        generator.standard_normal((2, 3, 9, 2)),
    ]
    arguments = [batch if flag else batch[0, 0] for batch, flag in zip(batches, is_batched, strict=True)]
    sample = [batch[1, 2] if flag else batch[0, 0] for batch, flag in zip(batches, is_batched, strict=True)]
    # With a control history, all samples divide their intervals alike, which changes the delayed controls slightly.
    tolerance = 1e-2 if is_batched[1] else 1e-9
    np.testing.assert_allclose(forecaster.rollout(*arguments)[1, 2], forecaster.rollout(*sample), atol=tolerance)


def test_uses_only_history_duration():
    forecaster, states, times, controls = fit_variant("physics_history")
    assert forecaster.history_duration == pytest.approx(0.4)
    expected = forecaster.rollout(states[16:21], times[16:], controls[16:])
    states, controls = states.copy(), controls.copy()
    states[:16] = controls[:16] = np.nan
    np.testing.assert_allclose(forecaster.rollout(states[:21], 1.8e9 + times, controls), expected, atol=1e-4)


def test_history_before_gap_is_not_used():
    forecaster, states, times, _ = fit_variant("no_controls")
    actual = forecaster.rollout(states[:9], times + 50 * (times > 0.65))
    np.testing.assert_allclose(actual, forecaster.rollout(states[7:9], times[7:]), atol=1e-9)


def test_wrapped_angles_and_distant_origin():
    name, offset = "physics_history", np.array([5e6, -5e6, 0, 0])
    forecaster, states, times, controls = fit_variant(name)
    moved = states + offset
    moved[:, 2] += tau * np.random.default_rng(0).integers(-1, 2, ROW_COUNT)
    actual = fit_forecaster(build_model(name), moved, times, controls, forecaster.coefficients).rollout(
        moved[:7], times, controls
    )
    expected = forecaster.rollout(states[:7], times, controls)
    assert abs(moved[:7, 2] - states[:7, 2]).max() > pi
    np.testing.assert_allclose(actual.numpy() - (moved[6] - states[6]), expected, atol=1e-6)


def test_sampling_rate_does_not_matter():
    """A recording at 500 Hz and one with bursts of time stamps are fitted at steps that suit the dynamics."""
    model, fine_times = train_model(), 0.002 * np.arange(5001)
    states, _, controls = simulate_run(3.5, times=fine_times, controls=np.sin(fine_times // 0.5)[:, None])
    interval = fit_forecaster(model, states, fine_times, controls).sample_interval
    assert model.time_scale / 32 < interval <= model.time_scale / 16

    rows = (50 * np.arange(100)[:, None] + np.arange(3)).ravel()
    forecaster = fit_forecaster(model, states[rows], fine_times[rows], controls[rows])
    assert forecaster.sample_interval == pytest.approx(0.096)
    actual = forecaster.rollout(states[rows[:30]], fine_times[rows[:60]], controls[rows[:60]])
    assert compute_rms(actual.numpy() - states[rows[29:60]]).max() < 0.05


def test_runs_of_one_system_and_dropouts_agree():
    states, times, controls = (values[:200] for values in simulate_disturbed_run(0.9))
    masked = np.ma.masked_array(states.copy())
    masked[80] = np.ma.masked
    nested = [[[values[:80], values[81:]]] for values in (states, times, controls)]
    first, second = fit_forecaster(train_model(), masked, times, controls), fit_forecaster(train_model(), *nested)
    torch.testing.assert_close(first.coefficients, train_model().adapt(*nested)[0])
    arguments = states[:5], times[:15], controls[:15]
    torch.testing.assert_close(first.rollout(*arguments), second.rollout(*arguments))


def test_correction_is_bounded():
    """Inputs far from the recording, and a long rollout."""
    states, times, controls = simulate_disturbed_run(0.999)
    forecaster = fit_forecaster(train_model(), states[:300], times[:300], controls[:300])
    history = states[300:303] + np.array([[1e3], [-5], [0]])
    assert forecaster.rollout(history, times[300:], controls[300:]).abs().max() < 2 * abs(states).max()


def test_nan_stays_in_its_sample():
    forecaster, states, times, controls = fit_variant("field")
    batch = np.stack([states[:3], states[:3]])
    batch[0, 1] = np.nan
    actual = forecaster.rollout(batch, times[:6], controls[:6])
    assert actual[0, 1:].isnan().all()
    np.testing.assert_allclose(actual[1], forecaster.rollout(states[:3], times[:6], controls[:6]), atol=1e-9)


@pytest.mark.parametrize("stretch", [1, 0.8])
def test_gradients(stretch):
    forecaster, states, times, controls = fit_variant("field")
    inputs = torch.tensor(states[10:13], requires_grad=True), torch.tensor(0.3 * controls[:4], requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, u: forecaster.rollout(x, stretch * times[:5], u), inputs, fast_mode=True)


def test_shapes_and_dtypes():
    forecaster, states, times, controls = fit_variant("field", torch.float32)
    history = torch.tensor(states[:3], dtype=torch.float32)
    assert forecaster.rollout(history, times, controls).dtype is torch.float32
    assert forecaster.rollout(states[:3].tolist(), times, controls).dtype is torch.float64
    assert torch.equal(forecaster.rollout(history, times[:3], controls[:2]), history[2:])
    assert forecaster.rollout(history.expand(0, 3, 4), times[:8], controls[:8]).shape == (0, 6, 4)


def test_shortest_recording():
    states, times, controls = simulate_run(3.5, 12, seed=9)
    actual = fit_forecaster(train_model(), states[:2], times[:2], controls[:2]).rollout(states[:9], times, controls)
    assert compute_rms(actual.numpy() - states[8:]).max() < 0.3


def test_is_independent_of_model_and_can_be_pickled():
    model, run = deepcopy(train_model()), simulate_run(3.5, 60, seed=9)
    forecaster, arguments = fit_forecaster(model, *run), (run[0][:3], *run[1:])
    expected = forecaster.rollout(*arguments)
    model.net.weight.zero_()
    assert torch.equal(pickle.loads(pickle.dumps(forecaster)).rollout(*arguments), expected)


def test_invalid_fits_raise():
    model, (states, times, controls) = train_model(), simulate_run(3.5, 30)
    with pytest.raises(ValueError, match="has not been trained"):
        fit_forecaster(fe_fast.FunctionEncoder(2, 1), states, times, controls)
    with pytest.raises(ValueError, match=r"holds 2 systems.*\[\[run, run\]\]"):
        fit_forecaster(model, [states, states], times, controls)
    with pytest.raises(ValueError, match=r"coefficients must have shape \[1, 3\], got \[1, 1, 3\]"):
        fit_forecaster(model, states, times, controls, torch.ones(1, 1, 3))
    with pytest.raises(FloatingPointError, match="diverges"):
        fit_forecaster(model, states, times, controls, torch.full((1, 3), torch.nan))
    with pytest.raises(ValueError, match="another unit"):
        fit_forecaster(model, states, 1000 * times, controls)


def test_invalid_rollouts_raise():
    forecaster, states, times, controls = fit_variant("field")
    for arguments, message in [
        ((states[0], times, controls), r"states must have shape \[..., P, 4\]"),
        ((states, times[:5], controls[:5]), "P from 1 to the 5 time points"),
        ((states[:3], times, controls[2:]), r"controls must have shape \[..., 39 or 40, m\]"),
        ((states[:3], times, None), "control_dim=2"),
        ((states[:3], times[::-1], controls), "row 1 is earlier than row 0"),
        ((states[:3], 1e5 * times, controls), "the limit is 100,000"),
        ((states[:3], torch.tensor(1.8e9 + times).float(), controls), "keep Unix times out of float32"),
        ((states[None, None, :3], times, controls[None]), "leading axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            forecaster.rollout(*arguments)
