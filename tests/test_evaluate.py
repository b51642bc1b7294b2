"""`evaluate` against loops over the public API and NumPy's least squares."""

import json
from functools import cache
from math import pi, tau
from pathlib import Path

import numpy as np
import pytest
import torch

import fe_fast
from fe_fast import evaluate
from fe_fast.demos import ground_robot, systems

from .oscillators import DT, simulate_run, simulate_systems

STIFFNESSES = [2, 3, 4, 5, 6]
NOISE = 0.03


@cache
@torch.enable_grad()
def train_model(noise=NOISE, steps=160, model_class=fe_fast.FunctionEncoder, **options):
    torch.manual_seed(0)
    sizes = {"n_basis": 3} if model_class is fe_fast.FunctionEncoder else {}
    model = model_class(2, 1, hidden=(16,), **sizes, **options)
    fe_fast.train(model, *simulate_systems(STIFFNESSES, noise=noise), False, steps=steps)
    return model


def stack_runs(*runs):
    return map(list, zip(*runs, strict=True))


def compute_rms(errors):
    return np.sqrt(np.square(errors).mean(0))


def predict_reference_arx(states, controls, step_count, start, horizon):
    def get_regressors(states, row):
        return np.r_[np.ravel(states[row - 2 : row + 1]), controls[row - 2 : row + 1].ravel(), 1]

    rows = range(2, step_count)
    weight = np.linalg.lstsq([get_regressors(states, row) for row in rows], states[3 : step_count + 1], rcond=None)[0]
    path = list(states[: start + 1])
    for row in range(start, start + horizon):
        path.append(get_regressors(path, row) @ weight)
    return np.array(path[start:])


@pytest.mark.parametrize("history", [0, 2])
@torch.no_grad()
def test_scores_match_reference(history):
    model = train_model() if history == 0 else train_model(steps=10, control_history=history)
    states, times, controls = simulate_run(3.5, 61, seed=9, noise=NOISE)
    report = evaluate(model, states, times, controls, horizon=4, adapt_duration=40 * DT)

    coefficients, covariance = model.adapt(states[:41], times[:41], controls[:41], return_covariance=True)
    forecaster = fe_fast.fit_forecaster(model, states[:41], times[:41], controls[:41])
    errors, is_covered = {method: [] for method in report.errors}, []
    for start in range(40, 57):
        rows = slice(start, start + 5)
        options = {"past_controls": controls[start - history : start]} if history else {}
        mean, std = model.predict(states[start], times[rows], coefficients, controls[rows], covariance, **options)
        predictions = {
            "model": mean.numpy(),
            "forecaster": forecaster.rollout(states[: start + 1], times[: start + 5], controls[: start + 5]).numpy(),
            "unadapted": model.rollout(states[start], times[rows], model.prior.mean, controls[rows], **options).numpy(),
            "arx": predict_reference_arx(states, controls, 40, start, 4),
            "no_change": states[start],
        }
        for method, prediction in predictions.items():
            errors[method].append((prediction - states[rows])[1:])
        is_covered.append(abs(errors["model"][-1]) <= 1.959964 * std[1:].numpy())
    for method, values in errors.items():
        np.testing.assert_allclose(report.errors[method], compute_rms(values), rtol=2e-3, err_msg=method)
    np.testing.assert_allclose(report.coverage, np.mean(is_covered, axis=0))
    np.testing.assert_allclose(report.times, DT * np.arange(1, 5))
    assert (report.systems[0].window_count, report.systems[0].adapted_duration) == (17, pytest.approx(4))


def test_scored_data_does_not_reach_predictions():
    states, times, controls = simulate_run(3.5, 61, seed=9, noise=NOISE)
    changed = states.copy()
    changed[41:] += 0.5
    options = {"horizon": 20, "adapt_duration": 40 * DT}
    first, second = (evaluate(train_model(), x, times, controls, **options).systems[0] for x in (states, changed))
    np.testing.assert_array_equal(first.examples.predicted, second.examples.predicted)
    assert (first.errors["model"] != second.errors["model"]).all()


def test_dropouts_gaps_and_ragged_runs_agree():
    states, times, controls = simulate_run(3.5, 120, seed=9, noise=NOISE)
    parts = [slice(0, 25), slice(26, 70), slice(71, 120)]
    ragged = [[[values[part] for part in parts]] for values in (states, times, controls)]
    expected = evaluate(train_model(), *ragged, horizon=5)
    # Of 115 steps, 38 are for adapting. They end 14 rows into the second run, and each window needs 2 earlier rows.
    assert expected.systems[0].window_count == (44 - 14 - 5) + (49 - 2 - 5)

    masked = np.ma.masked_array(states.copy())
    masked[[25, 70]] = np.ma.masked
    reports = [evaluate(train_model(), masked, 1.7e9 + times, controls, horizon=5)]
    gapped = [np.delete(values, [25, 70], axis=0) for values in (states, times, controls)]
    gapped[1] = gapped[1] + 100 * (gapped[1] > 2.5) + 100 * (gapped[1] > 7)
    with pytest.warns(fe_fast.GapWarning) as warnings:
        reports.append(evaluate(train_model(), *gapped, horizon=5))
    assert len(warnings) == 1
    for report in reports:
        for method, errors in expected.errors.items():
            np.testing.assert_allclose(report.errors[method], errors, rtol=1e-3)


def test_uneven_steps_keep_arx_accurate():
    times = np.random.default_rng(0).uniform(0.02, 0.06, 400).cumsum()
    report = evaluate(train_model(), *simulate_run(3.5, times=times))
    np.testing.assert_allclose(report.times, 0.04 * np.arange(1, 11), rtol=0.05)
    assert (report.errors["arx"][-1] < 0.1 * report.errors["no_change"][-1]).all()
    assert (report.errors["model"][-1] < 0.2 * report.errors["no_change"][-1]).all()


def test_verdict_states_unbeaten_baseline():
    """Without noise the system is linear, so ARX is exact."""
    report = evaluate(train_model(), *simulate_run(3.5, seed=9))
    assert not report.beats_baselines
    assert "does NOT beat linear ARX at step 10" in str(report)
    assert "beats predicting no change at step 10" in str(report)


@pytest.mark.parametrize("noise", [NOISE, *(pytest.param(noise, marks=pytest.mark.slow) for noise in (0, 0.1))])
def test_residual_flags_only_foreign_systems(noise):
    runs = {f"member {k}": simulate_run(k, seed=20, noise=noise) for k in (2.2, 3.5, 5.8)}
    states, times, controls = runs["member 3.5"]
    runs["swapped"] = states[:, ::-1], times, controls
    runs["stiff"] = simulate_run(30, noise=noise)
    runs["reversed"] = states, times, -controls
    model = train_model() if noise == NOISE else train_model(noise, 200)
    report = evaluate(model, *stack_runs(*runs.values()), system_names=runs, state_names=["x", "v"])
    assert report.flagged_systems == ["swapped", "stiff", "reversed"]
    assert [system.residual.swapped_columns for system in report.systems[:4]] == [None, None, None, (0, 1)]
    assert "System swapped fits better with x and v exchanged" in str(report)
    assert "System stiff has a residual" in str(report)


@pytest.mark.slow
def test_swaps_are_found_under_process_noise():
    runs = ground_robot.simulate_runs(120)
    model = fe_fast.FunctionEncoder(3, 2, 4, (32,), control_history=3)
    fe_fast.train(model, *stack_runs(*(runs[name] for name in ground_robot.TRAINING_TERRAINS)), False, steps=200)
    states, times, controls = runs["mulch"]
    swapped = [(states[:, [1, 0, 2]], times, controls), (states, times, controls[:, ::-1])]
    report = evaluate(model, *stack_runs(*runs.values(), *swapped))
    assert report.flagged_systems == ["9", "10"]
    assert [system.residual.swapped_columns for system in report.systems[-2:]] == [(0, 1), (3, 4)]


@pytest.mark.slow
def test_errors_do_not_depend_on_angle_wrapping():
    times = 0.05 * torch.arange(80, dtype=torch.float64)
    x0 = torch.tensor([[0.0, 8.0], [1.0, -9.0], [2.0, 7.0]], dtype=torch.float64)
    states = systems.simulate(systems.pendulum(torch.tensor([0.01, 0.03, 0.02])), x0, times)
    wrapped = torch.stack([(states[..., 0] + pi) % tau - pi, states[..., 1]], dim=-1)
    model = fe_fast.FunctionEncoder(2, 0, 2, (16,), angles=(0,))
    fe_fast.train(model, wrapped, times, progress=False, steps=10)
    shifted = states + torch.tensor([5 * tau, 0], dtype=torch.float64)
    expected, actual = (evaluate(model, values, times, horizon=20) for values in (shifted, wrapped))
    for method, errors in expected.errors.items():
        np.testing.assert_allclose(actual.errors[method], errors, rtol=1e-3, err_msg=method)
        assert errors[:, 0].max() <= pi
    changes = (states[:, 27:61, 0] - states[:, 26:60, 0]).flatten().numpy()
    assert actual.errors["no_change"][0, 0] == pytest.approx(compute_rms(changes))
    assert abs(np.diff(actual.systems[0].examples.measured[..., 0].ravel())).max() < 1


@pytest.mark.slow
def test_errors_do_not_depend_on_origin_of_ignored_state():
    model = train_model(steps=10, ignored=(0,))
    states, times, controls = simulate_run(3.5, 60, seed=9, noise=NOISE)
    expected, actual = (evaluate(model, states + np.array([offset, 0]), times, controls) for offset in (0, 1e6))
    for method, errors in expected.errors.items():
        np.testing.assert_allclose(actual.errors[method], errors, rtol=1e-3, err_msg=method)


@pytest.mark.slow
def test_context_model():
    model = train_model(steps=300, model_class=fe_fast.ContextODE)
    errors = evaluate(model, *simulate_run(3.5, seed=9, noise=NOISE)).errors
    assert (errors["model"][-1] < errors["no_change"][-1] / 2).all()


@torch.no_grad()
@pytest.mark.slow
def test_neural_ode_without_noise_levels():
    model = fe_fast.NeuralODE.load(Path(__file__).parent / "fixtures" / "neural_ode_1.safetensors")
    times = model.time_scale / 20 * torch.arange(40, dtype=torch.float64)
    controls = torch.zeros(40, model.control_dim) if model.control_dim else None
    report = evaluate(model, model.rollout(model.scaling.center[: model.state_dim], times, controls), times, controls)
    assert list(report.errors) == ["model", "forecaster", "arx", "no_change"]
    assert (report.errors["model"] < 1e-2 * report.errors["no_change"]).all()
    assert report.to_dict()["systems"][0]["residual"] is None
    assert np.isnan(report.coverage).all()


@pytest.mark.slow
def test_divergence_is_reported(tmp_path):
    model = fe_fast.NeuralODE([2, 8, 2], physics=lambda x, u: x**3)
    times = DT * np.arange(60)
    states = np.column_stack([np.sin(times), np.cos(times)])
    fe_fast.train(model, 0.1 * states, times, progress=False, steps=2, loss="integral")
    report = evaluate(model, 2 * states, times, horizon=5)
    assert np.isinf(report.errors["model"][-1]).all()
    assert report.coverage[-1].max() == 0
    assert "does NOT beat predicting no change" in str(report)
    assert "The model diverges in 35 of 35 windows" in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["combined_errors"]["model"] is None
    report.plot(tmp_path / "figure.svg")


@pytest.mark.slow
def test_names_stay_text(tmp_path):
    names = {"state_names": [r"$\invalid$", "a\x1b[2J\nb"], "system_names": ["$x^$ {0}"]}
    report = evaluate(train_model(), *simulate_run(3.5, 60, noise=NOISE), **names)
    assert all(line.isprintable() for line in str(report).split("\n"))
    assert r"a\x1b[2J\nb" in str(report)
    assert report.to_dict()["state_names"] == names["state_names"]
    figure = report.plot(tmp_path / "figure.png")  # mathtext would raise
    assert figure.axes[0].get_ylabel() == r"$\invalid$"
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), report.errors["model"][:, 0])
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("point_count", "options", "message"),
    [
        (12, {}, "system '0' is too short.*4 are for adapting"),
        (22, {"horizon": 15}, "horizon of at most 14 without a gap, got horizon=15"),
        (60, {"adapt_duration": 100}, "0 remain after adapting"),
        (60, {"adapt_fraction": 1}, "adapt_fraction must be between 0 and 1"),
        (60, {"adapt_fraction": 0.5, "adapt_duration": 1}, "either adapt_fraction or adapt_duration"),
        (60, {"horizon": 0}, "horizon"),
        (60, {"state_names": "xv"}, "state_names must have 2 entries"),
    ],
)
def test_invalid_arguments(point_count, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(train_model(), *simulate_run(3.5, point_count), **options)


def test_untrained_model_is_refused():
    with pytest.raises(ValueError, match="has not been trained"):
        evaluate(fe_fast.NeuralODE([3, 8, 2]), *simulate_run(3.5))


def test_arx_runs_at_the_step_between_bursts():
    times = (DT * np.arange(100)[:, None] + 1e-5 * np.arange(3)).ravel()
    run = simulate_run(3.5, times=times, controls=np.sin(times // 0.5)[:, None])
    errors = evaluate(train_model(), *run, horizon=9).errors
    assert (errors["arx"][-1] < 0.2 * errors["no_change"][-1]).all()
