"""Coarse grids, gaps, bursts and faulty rows, through every entry point of a trained model."""

import warnings
from copy import deepcopy
from functools import cache
from math import pi, tau

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import fe_fast
from fe_fast.demos import systems

from .compare import assert_near
from .families import FIXTURES, build_small_model, train

TIMES = 0.05 * torch.arange(101, dtype=torch.float64)
ENTRY_POINTS = ["adapt", "adapt_pairs", "online"]


def solve_van_der_pol(times, x0=(1.0, 0.0)):
    def field(_, state):
        return [state[1], 1.3 * (1 - state[0] ** 2) * state[1] - state[0]]

    return torch.tensor(solve_ivp(field, (0, float(times[-1])), x0, t_eval=times.numpy(), rtol=1e-10, atol=1e-12).y.T)


@cache
def simulate_training_runs():
    x0 = 4 * torch.rand(16, 4, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 2
    return systems.simulate(systems.van_der_pol(torch.linspace(0.5, 2.5, 16)[:, None]), x0, TIMES)


@pytest.fixture(scope="module")
def model():
    """3 nets of 32 x 32, trained with the defaults on `simulate_training_runs`."""
    return fe_fast.FunctionEncoder.load(FIXTURES / "van_der_pol_2.safetensors").requires_grad_(False)


def fit_recording(model, entry_point, states, times):
    if entry_point == "adapt":
        return model.adapt(states, times)
    if entry_point == "adapt_pairs":
        return model.adapt_pairs(states[:-1], states[1:], times.diff())
    estimator = model.online(forgetting=1)
    for transition in zip(states, states[1:], times.diff(), strict=False):
        estimator.update(*transition)
    return estimator.coefficients


def compute_error(model, coefficients):
    return (model.rollout([-1, 1], TIMES, coefficients) - solve_van_der_pol(TIMES, (-1, 1))).square().mean()


@settings(max_examples=10)
@given(st.lists(st.integers(1, 99), unique=True, max_size=6))
def test_rollout_is_independent_of_output_grid(model, indices):
    coefficients, indices = model.adapt(solve_van_der_pol(TIMES), TIMES), [0, *sorted(indices), 100]
    expected = model.rollout([-1, 1], TIMES, coefficients, substeps=8)[indices]
    assert_near(model.rollout([-1, 1], TIMES[indices], coefficients), expected, 5e-3)
    assert_near(expected[-1], solve_van_der_pol(TIMES, (-1, 1))[-1], 0.05)


def test_max_step_option_is_in_the_data_unit(model):
    coefficients = model.prior.mean
    expected = model.rollout([-1, 1], [0, 1], coefficients, substeps=2, max_step=None)
    assert_near(model.rollout([-1, 1], [0, 1], coefficients, max_step=0.5), expected, 1e-6)


GRIDS = {
    "coarse": torch.arange(20).double(),
    "two rates": torch.cat([0.001 * torch.arange(200), 0.2 + 0.05 * torch.arange(97)]).double(),
    "bursts": (0.03 * torch.arange(100).double()[:, None] + 1e-5 * torch.arange(3)).flatten(),
    "five points": TIMES[:5],
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("grid", GRIDS)
def test_fit_is_independent_of_sampling(model, grid, entry_point):
    times = GRIDS[grid]
    with warnings.catch_warnings():
        warnings.simplefilter("error", fe_fast.GapWarning)
        coefficients = fit_recording(model, entry_point, solve_van_der_pol(times, (0.5, 1.5)), times)
    assert compute_error(model, coefficients) < (0.01 if grid in ("coarse", "five points") else 0.001)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_stamps_that_arrive_in_bursts(model, entry_point):
    """The samples are 10 ms apart, and their stamps are those of their arrival."""
    states = solve_van_der_pol(0.01 * torch.arange(450).double())
    stamps = (0.03 * torch.arange(150).double()[:, None] + 1e-5 * torch.arange(3)).flatten()
    assert compute_error(model, fit_recording(model, entry_point, states, stamps)) < 0.01


def test_dropout_is_cut_and_reported(model):
    times = torch.cat([TIMES[:50], TIMES[50:] + 2])
    states = torch.cat([solve_van_der_pol(TIMES[:50]), solve_van_der_pol(TIMES[:51], (0.3, -1.0))])
    expected = model.adapt([[states[:50], states[50:]]], [[times[:50], times[50:]]])[0]
    assert compute_error(model, expected) < 0.001
    report = "1 of 100 steps, covering 2.05 of 7 time units"
    for entry_point in "adapt", "adapt_pairs":
        with pytest.warns(fe_fast.GapWarning, match=report):
            assert_near(fit_recording(model, entry_point, states, times), expected, 1e-5)
    with pytest.warns(fe_fast.GapWarning, match=report):
        train(deepcopy(model).requires_grad_(), states, times, steps=1)
    estimator = model.online()
    for transition in zip(states, states[1:], times.diff(), strict=False):
        estimator.update(*transition)
    assert estimator.skipped == 1
    assert compute_error(model, estimator.coefficients) < 0.001


def test_fully_masked_row_cuts_a_run(model):
    states = np.ma.concatenate([solve_van_der_pol(TIMES[:50]), solve_van_der_pol(TIMES[:51], (0.3, -1.0))])
    states[50] = np.ma.masked
    expected = model.adapt([[states.data[:50], states.data[51:]]], [[TIMES[:50], TIMES[51:]]])[0]
    assert_near(model.adapt(states, TIMES), expected, 1e-5)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("value", [0.0, 4.0, -30.0])
def test_outliers_within_range_are_outweighed(model, entry_point, value):
    states = solve_van_der_pol(TIMES)
    states[[20, 61, 62]] = value
    assert compute_error(model, fit_recording(model, entry_point, states, TIMES)) < 0.001


@pytest.mark.parametrize("row", [0, 37, 100])
def test_missing_value_marker_is_named(model, row):
    states = solve_van_der_pol(TIMES)
    states[row, 1] = -9999
    with pytest.raises(ValueError, match=f"states: row {row} holds -9999 in column 1"):
        model.adapt(states, TIMES)
    with pytest.raises(ValueError, match=f"states: row {row} holds -9999 in column 1"):
        train(build_small_model(), states, TIMES)
    with pytest.raises(ValueError, match=f"transition {max(row - 1, 0)} .* -9999 in column 1"):
        fit_recording(model, "adapt_pairs", states, TIMES)
    with pytest.raises(ValueError, match=f"controls: row {min(row, 99)} holds -9999 in column 1"):
        train(build_small_model(control_dim=2), solve_van_der_pol(TIMES), TIMES, states[row // 100 :])
    assert compute_error(model, fit_recording(model, "online", states, TIMES)) < 0.001


@pytest.mark.parametrize(("step", "factor"), [(0.05, 1000), (0.05, 60), (0.001, 1000), (0.05, 0.001)])
def test_times_in_another_unit_are_refused(model, step, factor):
    times = torch.arange(0, 3, step).double()
    with pytest.raises(ValueError, match="times are probably in another unit"):
        model.adapt(solve_van_der_pol(times), factor * times)


def test_change_across_a_dropout_is_not_a_wrapped_angle(model):
    states, times = solve_van_der_pol(TIMES), TIMES + 8 * (TIMES > 2.52)
    states[:, 1] += torch.where(TIMES > 2.52, pi, -pi)
    with pytest.warns(fe_fast.GapWarning):
        assert model.adapt(states, times).isfinite().all()
    with pytest.raises(ValueError, match="like a wrapped angle"):
        model.adapt(states, TIMES)


def test_training_on_transitions_far_shorter_than_the_safe_step():
    x, rates = torch.randn(4, 2000, 1, 2).double(), torch.linspace(1, 2, 4).double()[:, None, None, None]
    encoder = build_small_model()
    train(encoder, torch.cat([x, x * (-1e-5 * rates).exp()], dim=2), [0, 1e-5], steps=30)
    assert encoder.sample_interval == pytest.approx(1e-5)
    assert encoder.max_step > 1000 * encoder.sample_interval
    assert encoder.calibration.interval_fit is not None


def test_slow_system_at_the_training_rate_is_not_refused(model):
    times = 0.05 * torch.arange(1500).double()
    assert model.adapt(solve_van_der_pol(times / 50), times).isfinite().all()


def test_states_in_another_unit_are_refused(model):
    with pytest.raises(ValueError, match="probably in another unit or frame"):
        model.adapt(1000 * solve_van_der_pol(TIMES), TIMES)


@pytest.mark.parametrize(("state_factor", "time_factor"), [(1e3, 1), (1e-3, 1), ([1, 1e-3], 1), (1, 1e3), (1, 1e-3)])
def test_further_training_in_other_units_is_refused(model, state_factor, time_factor):
    copy, states = deepcopy(model).requires_grad_(), simulate_training_runs() * torch.tensor(state_factor)
    with pytest.raises(ValueError, match="another unit"):
        train(copy, states, TIMES * time_factor)
    assert torch.equal(copy.net.weight, model.net.weight)


def test_untrained_model_is_refused():
    with pytest.raises(ValueError, match="has not been trained"):
        fe_fast.FunctionEncoder().adapt(solve_van_der_pol(TIMES), TIMES)
    with pytest.raises(ValueError, match="has not been trained"):
        fe_fast.FunctionEncoder().online()


def test_rollout_refuses_float32_unix_times(model):
    with pytest.raises(ValueError, match="keep Unix times out of float32"):
        model.rollout([1, 0], (1.7e9 + 0.01 * torch.arange(50).double()).float(), model.prior.mean)
    assert_near(model.rollout([1, 0], torch.zeros(2), model.prior.mean)[1], torch.tensor([1.0, 0]), 1e-7)


@pytest.mark.parametrize("cast", [lambda model: model.to("cpu", torch.float32), lambda model: model.double().float()])
def test_casting_keeps_precision_of_offsets(model, cast):
    shifted = deepcopy(model)
    shifted.scaling.center += 5.4e6
    states = solve_van_der_pol(TIMES)
    assert_near(cast(shifted).adapt(states + 5.4e6, TIMES), model.adapt(states, TIMES), 1e-5)


def simulate_wrapped_pendulum():
    states = systems.simulate(systems.pendulum(0.1), torch.tensor([0.0, 7.5]).double(), TIMES[:40], substeps=4)
    return states, torch.stack([(states[:, 0] + pi) % tau - pi, states[:, 1]], dim=-1)


def test_sincos_input_implies_an_angle():
    losses = []
    for states, angles in zip(simulate_wrapped_pendulum(), ([0], []), strict=True):
        torch.manual_seed(0)
        node = fe_fast.NeuralODE([3, 8, 2], ["sincos", "identity"], angles=angles).double()
        losses.append(train(node, states, TIMES[:40], steps=2, group_size=3)[0])
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)


@pytest.mark.parametrize(("factor", "message"), [(1, r"pass angles=\(0,\)"), (180 / pi, "convert it to radians")])
def test_undeclared_wrapped_angle_is_named(factor, message):
    with pytest.raises(ValueError, match=f"column 0 jumps by a full turn .* {message}"):
        train(build_small_model(), factor * simulate_wrapped_pendulum()[1], TIMES[:40])


def test_time_scale_is_independent_of_sampling_rate_and_noise():
    time_scales = []
    for step, noise in (0.05, 0), (0.2, 0), (0.002, 0), (0.002, 0.05):
        times, model = torch.arange(0, 20, step).double(), build_small_model()
        train(model, solve_van_der_pol(times) + noise * torch.randn(len(times), 2), times, steps=1)
        time_scales.append(model.time_scale)
    assert max(time_scales) / min(time_scales) < 1.25


def test_ragged_recordings_are_padded_in_proportion():
    from fe_fast.data.windows import WindowSize, cover_with_windows

    lengths = [4000] + [20] * 200
    runs, times = [torch.randn(length, 2) for length in lengths], [0.01 * torch.arange(length) for length in lengths]
    data = build_small_model().read_trajectories(runs, times, None)
    batches = cover_with_windows(data, WindowSize(2, 2, 6))
    assert sum(batch.weights.numel() for batch in batches) < 2 * sum(lengths)
    step_rows = torch.cat([(b.starts[:, None] + torch.arange(b.weights.shape[1]))[b.weights > 0] for b in batches])
    assert torch.equal(step_rows.unique(), data.dt.nonzero()[:, 0])


@pytest.mark.parametrize("has_shared_times", [False, True])
def test_stacked_runs_are_read_like_lists(has_shared_times):
    model = build_small_model(control_dim=1)
    states, controls = torch.randn(3, 2, 9, 2), torch.randn(3, 1, 8, 1).numpy()
    times = torch.arange(9) if has_shared_times else torch.rand(1, 2, 9).cumsum(-1)
    actual = model.read_trajectories(states, times, controls)
    expected = model.read_trajectories([list(system) for system in states], times, controls)
    assert all(map(torch.equal, actual[:3], expected[:3]))
    assert actual.system_sizes == expected.system_sizes == [18] * 3
    states[2, 1, 4, 0] = torch.nan
    with pytest.raises(ValueError, match="states of system 2, run 1: row 4 is NaN"):
        model.read_trajectories(states, times, controls)


def test_row_indices_restart_in_each_system():
    runs = [[torch.randn(2, 2), torch.randn(3, 2)], [torch.randn(3, 2)]]
    times = [[torch.arange(len(run)) for run in system] for system in runs]
    data = build_small_model().read_trajectories(runs, times, None)
    assert data.get_row_indices().tolist() == [0, 1, 2, 3, 4, 0, 1, 2]
    assert data.get_row_indices(data.dt > 0).tolist() == [0, 1, 1, 2, 3, 0, 1, 2]
