"""The simulated skid-steer robot and its logs."""

import numpy as np
import pandas as pd
import torch

from fe_fast.demos import ground_robot
from fe_fast.evaluation.baselines import fit_arx


def test_arx_error_is_comparable_to_that_on_real_robots():
    ratios = []
    for run in ground_robot.simulate_runs().values():
        states, _, controls = map(torch.from_numpy, run)
        model = fit_arx([states[:300]], [controls[:300]])
        windows = states[300:].unfold(0, 13, 1).mT
        prediction = model.predict(windows[:, :3], 10, controls[300:].unfold(0, 13, 1).mT)
        ratios.append((prediction[:, -1] - windows[:, -1]).norm() / (windows[:, 2] - windows[:, -1]).norm())
    assert len(ratios) == 9
    assert 0.6 < np.median(ratios) < 0.75


def test_simulation_is_seeded():
    first, repeated, other = (ground_robot.simulate_runs(2, seed)["ice"].states for seed in (0, 0, 1))
    assert np.array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_written_logs_have_bursts_repeated_stamps_and_dropouts(tmp_path):
    log = ground_robot.simulate_raw_logs(70)["ice"]
    ground_robot.write_logs({"ice": log}, tmp_path)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "ice" / "cmd_vel.csv"), log.commands, atol=1e-6, rtol=0)
    time_steps = pd.read_csv(tmp_path / "ice" / "odom.csv")["time"].diff()
    assert (time_steps == 0).any()
    assert time_steps.between(5e-6, 2e-5).sum() > 100
    assert time_steps.max() > 0.9
