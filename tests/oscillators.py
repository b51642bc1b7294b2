"""A family of driven oscillators with an exact solution, as arrays and as log files."""

import numpy as np
import pandas as pd
from scipy.linalg import expm

DT = 0.1


def simulate_run(stiffness, point_count=150, seed=0, noise=0.0, damping=0.8, times=None, controls=None):
    """x'' = -stiffness x - damping x' + 3 u. Returns states `[T, 2]`, times `[T]` and controls `[T, 1]`."""
    generator = np.random.default_rng(seed)
    times = DT * np.arange(point_count) if times is None else times
    if controls is None:
        controls = generator.uniform(-1, 1, (len(times), 1)).repeat(6, axis=0)[: len(times)]
    matrix = np.array([[0, 1, 0], [-stiffness, -damping, 3], [0, 0, 0]])
    states = [generator.uniform(-1, 1, 2)]
    for transition, control in zip(expm(np.diff(times)[:, None, None] * matrix), controls, strict=False):
        states.append(transition[:2] @ np.r_[states[-1], control])
    return np.array(states) + noise * generator.standard_normal((len(times), 2)), times, controls


def simulate_systems(stiffnesses, seed=0, **options):
    """Returns lists of states, times and controls, with one run for each system."""
    runs = [simulate_run(stiffness, seed=seed + index, **options) for index, stiffness in enumerate(stiffnesses)]
    return tuple(map(list, zip(*runs, strict=True)))


def write_run(path, run, columns=("x", "v", "u")):
    states, times, controls = run
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(np.column_stack([times, states, controls]), columns=["time", *columns]).to_csv(path, index=False)
    return path
