"""read_log's treatment of time: rates, bursts, dropouts, angles and held controls."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fe_fast.data.logs import LogError, read_log, read_logs
from fe_fast.demos import ground_robot

UNIX_TIME = 1_700_000_000


@pytest.fixture
def write_csv(tmp_path):
    def write(name="log.csv", **columns):
        pd.DataFrame(columns).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write


def assert_close(actual, expected, tolerance=1e-12):
    np.testing.assert_allclose(np.ma.filled(actual, np.nan), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("start", "dt"), [(0, 0.1), (5.25, 1 / 30), (UNIX_TIME, 0.001), (UNIX_TIME, 0.0123457)])
def test_uniform_data_is_unchanged(write_csv, start, dt):
    times = start + dt * np.arange(3000)
    x, u = np.random.default_rng(0).integers(-1000, 1000, (2, 3000)) / 8
    run = read_log(write_csv(time=times, x=x, u=u), "x", "u")
    assert np.array_equal(run.states[:, 0], x)
    assert np.array_equal(run.controls[:, 0], u)
    assert_close(run.times, times, 2e-6)
    assert run.dt == pytest.approx(dt, rel=1e-7)
    assert (run.report.dropouts, run.report.repair_counts) == ((), {})


@pytest.mark.parametrize("missing_fraction", [0.05, 0.15, 0.3])
def test_missing_rows_do_not_change_default_dt(write_csv, missing_fraction):
    times = np.arange(1000)[np.random.default_rng(0).random(1000) > missing_fraction] / 50
    assert read_log(write_csv(time=times, x=times), "x").dt == 0.02


@pytest.mark.parametrize("jitter", [0, 2e-4])
@pytest.mark.parametrize("vibration_frequency", [8, 13, 21, 47])
def test_decimation_removes_aliases_without_delay_or_attenuation(write_csv, vibration_frequency, jitter):
    times = np.arange(2000) / 200 + np.random.default_rng(0).uniform(-jitter, jitter, 2000)
    x = np.sin(4 * np.pi * times) + np.sin(2 * np.pi * vibration_frequency * times + 1)
    run = read_log(write_csv(time=times, x=x), "x", dt=0.1)
    assert_close(run.states[4:-4, 0], np.sin(4 * np.pi * run.times[4:-4]), 0.01)


@pytest.mark.parametrize("dt", [0.004, 0.01, 0.013, 0.1, 2.9])
def test_linear_trend_is_exact_up_to_the_ends(write_csv, dt):
    times = np.random.default_rng(0).uniform(0.005, 0.015, 300).cumsum()
    run = read_log(write_csv(time=times, x=3 * times + 5e6), "x", dt=dt)
    assert_close(run.states[:, 0], 3 * run.times + 5e6, 1e-7)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([0.01, 0.037, 0.1, 0.5]))
def test_control_is_mean_of_held_signal(tmp_path_factory, seed, dt):
    directory = tmp_path_factory.mktemp("run")
    generator = np.random.default_rng(seed)
    command_times = generator.uniform(0.02, 0.1, 40).cumsum()
    commands = generator.standard_normal(40)
    pd.DataFrame({"time": command_times, "u": commands}).to_csv(directory / "commands.csv")
    pd.DataFrame({"time": np.arange(300) / 100, "x": 0}).to_csv(directory / "states.csv")
    _, times, controls = read_log(directory, "x", "u", dt=dt)
    ends = np.append(command_times[1:], np.inf)
    overlaps = np.minimum(ends, times[:, None] + dt) - np.maximum(command_times, times[:, None])
    assert times[0] >= command_times[0]
    assert_close(controls[:, 0], overlaps.clip(0) @ commands / dt, 1e-3)


@pytest.mark.parametrize("dt", [None, 0.05])
@pytest.mark.parametrize("as_empty_cells", [False, True])
def test_dropout_is_one_masked_row_and_nothing_crosses_it(write_csv, dt, as_empty_cells):
    times = np.arange(1001) / 100
    x = np.where(times <= 4, 1.0, np.where(times >= 6, 100.0, np.nan))
    rows = slice(None) if as_empty_cells else ~np.isnan(x)
    path = write_csv(time=times[rows], x=x[rows], y=times[rows], u=times[rows])
    run = pickle.loads(pickle.dumps(read_log(path, ["x", "y"], "u", dt=dt)))
    before, after = run.split_segments()
    assert_close(before.states[:, 0], 1)
    assert_close(after.states[:, 0], 100, 1e-10)
    assert_close([before.times[-1], after.times[0]], [4, 6])
    assert run.states.mask.sum(0).tolist() == [1, 1]
    assert np.isfinite(run.controls).all()
    assert (np.diff(run.times) > 0).all()
    assert run.report.dropouts == ((str(path), 4, 6),)
    assert "Kept 8 s of 10 s" in str(run.report)
    assert "no samples for 2 s, 4 s into the run" in str(run.report)


@pytest.mark.parametrize("dt", [0.003, 0.01, 0.05])
def test_result_is_independent_of_chunk_size(write_csv, monkeypatch, dt):
    time_steps, x, u = np.random.default_rng(0).uniform(0.005, 0.015, (3, 200))
    path = write_csv(time=time_steps.cumsum(), x=x, u=u)
    expected = read_log(path, "x", "u", dt=dt)
    monkeypatch.setattr("fe_fast.data.logs.resampling.CHUNK_SIZE", 2)
    for actual_array, expected_array in zip(read_log(path, "x", "u", dt=dt), expected, strict=True):
        assert_close(actual_array, expected_array)


def test_dropouts_may_cover_most_of_the_time(write_csv):
    times = (np.arange(12)[:, None] * 2 + np.arange(30) / 100).ravel()
    run = read_log(write_csv(time=times, x=times), "x")
    assert (run.dt, run.report.segment_count, run.report.row_count) == (0.01, 12, 360)


def test_command_dropout_splits_run_unless_commands_hold(write_csv):
    command_times = np.r_[10:40, 70:90] / 10
    paths = [write_csv(time=np.arange(1001) / 100, x=0), write_csv("cmd.csv", time=command_times, u=command_times)]
    run = read_log(paths, "x", "u", dt=0.1)
    assert_close([segment.times[[0, -1]] for segment in run.split_segments()], [[1, 4], [7, 9]])
    assert_close([dropout[1:] for dropout in run.report.dropouts], [[0, 1], [4, 7], [9, 10]])
    held = read_log(paths, "x", "u", dt=0.1, max_hold=math.inf)
    assert_close(held.times, np.arange(10, 101) / 10)
    assert_close(held.controls[29:60], 3.9)


def test_max_gap_sets_longest_interpolation(write_csv):
    times = np.r_[0:20, 21:40, 50:60] / 10
    path = write_csv(time=times, x=times)
    counts = [read_log(path, "x", max_gap=max_gap).report.segment_count for max_gap in (0.1, None, 2)]
    assert counts == [3, 2, 1]


@pytest.mark.parametrize(("burst_size", "spacing"), [(3, 1e-5), (3, 0), (20, 1e-5)])
@pytest.mark.parametrize("is_buffered", [False, True])
def test_bursts_cause_no_delay_or_loss(write_csv, burst_size, spacing, is_buffered):
    indices = np.arange(1200)
    stamps = (indices // burst_size * burst_size + burst_size - 1) / 100 + spacing * (indices % burst_size)
    x = np.sin(indices / 100 if is_buffered else stamps)
    run = read_log(write_csv(time=stamps, x=x), "x", dt=0.1)
    assert run.report.segment_count == 1
    assert run.report.kept_duration > 11.7
    assert_close(run.states[:, 0], np.sin(run.times), 0.005 if burst_size == 20 else 0.001)


def test_uneven_bursts_are_not_dropouts(write_csv):
    sizes = np.random.default_rng(0).choice([(5, 0), (1, 4)], 300, p=[0.9, 0.1])
    stamps = (np.arange(300)[:, None] / 20 + [0, 0.002]).ravel().repeat(sizes.ravel())
    run = read_log(write_csv(time=stamps, x=np.sin(np.arange(1500) / 100)), "x")
    assert (run.dt, run.report.segment_count) == (0.01, 1)


def test_range_with_higher_rate_is_not_a_burst(write_csv):
    times = np.r_[np.arange(200) / 1000, 0.2 + np.arange(97) / 20]
    run = read_log(write_csv(time=times, x=np.sin(times)), "x")
    assert (run.dt, run.report.segment_count) == (0.05, 1)
    assert_close(run.states[:, 0], np.sin(run.times), 1e-3)


@pytest.mark.parametrize(
    "order",
    [
        np.random.default_rng(0).permutation(200),
        np.arange(200)[::-1],
        np.r_[100:200, 0:100],
        np.r_[0:150, 50:200],
        np.arange(200).repeat(2),
    ],
    ids=["shuffled", "reversed", "swapped", "overlapping", "duplicated"],
)
def test_row_order_and_duplicates_do_not_matter(write_csv, order):
    run = read_log(write_csv(time=order / 10, x=order**2, u=-order), "x", "u")
    assert np.array_equal(run.states[:, 0], np.arange(200) ** 2)
    assert np.array_equal(run.controls[:, 0], -np.arange(200))
    assert run.report.repair_counts


@pytest.mark.parametrize("length", [10, 100])
def test_clock_reset_is_an_error(write_csv, length):
    path = write_csv(time=np.tile(np.arange(length) / 10, 2), x=np.arange(2 * length))
    with pytest.raises(LogError, match=rf"log\.csv, line {length + 2}: the time goes back"):
        read_log(path, "x")


def test_zero_stamp_among_unix_times_is_dropped(write_csv):
    times = UNIX_TIME + np.arange(50) / 10
    times[0] = 0
    run = read_log(write_csv(time=times, x=np.arange(50)), "x")
    assert np.array_equal(run.states[:, 0], np.arange(1, 50))


def test_interleaved_rows_of_two_rates(write_csv):
    indices = np.arange(501)
    path = write_csv(time=indices / 100, x=indices, u=np.where(indices % 10 == 0, indices, np.nan))
    run = read_log(path, "x", "u")
    assert np.array_equal(run.states[:, 0], indices)
    assert np.array_equal(run.controls[:, 0], indices // 10 * 10)


@pytest.mark.parametrize("angles", [(), "yaw", [1]])
@pytest.mark.parametrize(("period", "lower_bound"), [(2 * np.pi, -np.pi), (2 * np.pi, 0), (360, -180)])
def test_angles_are_unwrapped_before_filtering(write_csv, angles, period, lower_bound):
    times = np.arange(1000) / 100
    path = write_csv(time=times, x=times, yaw=(0.4 * period * times - lower_bound) % period + lower_bound)
    run = read_log(path, ["x", "yaw"], dt=0.1, angles=angles)
    assert_close(run.states[:, 1], 0.4 * period * run.times, 1e-9)
    assert run.angles == (() if period == 360 else (1,))
    assert run.report.unwrapped_columns == ("yaw",)


def test_other_jumps_are_not_unwrapped(write_csv):
    times = np.arange(1000) / 100
    columns = {
        "impacts": 2.8 - 5.6 * (times % 1),
        "noise": np.random.default_rng(0).uniform(-np.pi, np.pi, 1000),
        "switch": np.where(times % 2 < 1, 3.0, -3.0),
        "degrees": 80 * np.sin(9 * times),
    }
    run = read_log(write_csv(time=times, **columns), list(columns), angles="degrees")
    assert_close(run.states, np.column_stack(list(columns.values())))
    wrapped = 3 * times % (2 * np.pi)
    assert_close(read_log(write_csv(time=times, x=wrapped), "x", detect_angles=False).states[:, 0], wrapped)


def test_read_logs_uses_step_of_slowest_run(write_csv):
    paths = [write_csv(f"{rate}.csv", time=np.arange(200) / rate, x=np.arange(200) / rate) for rate in (100, 40)]
    for run in read_logs(paths, "x"):
        assert run.dt == 0.025
        assert_close(run.states[:, 0], run.times)


def test_files_on_different_clocks_are_an_error(write_csv):
    times = np.arange(50) / 10
    paths = [write_csv(time=times, x=0), write_csv("cmd.csv", time=UNIX_TIME + times, u=0)]
    with pytest.raises(LogError, match=r"log\.csv spans 0\.000 to 4\.900 s; .*cmd\.csv spans 1700000000\.000"):
        read_log(paths, "x", "u")


def test_ground_robot_logs_match_clean_runs(tmp_path):
    ground_robot.write_logs({"pavement": ground_robot.simulate_raw_logs(70)["pavement"]}, tmp_path)
    clean = ground_robot.simulate_runs(70)["pavement"]
    run = read_log(tmp_path / "pavement", [*ground_robot.STATE_COLUMNS, "yaw"], ground_robot.CONTROL_COLUMNS, dt=0.1)
    assert 62 < run.report.kept_duration < 69
    assert run.angles == (3,)
    for states, times, _ in run.split_segments():
        expected = np.interp(times - ground_robot.START_TIME, clean.times, clean.states[:, 0])
        assert np.std(states[:, 0] - expected) < 1.5 * ground_robot.SENSOR_NOISE[0]
