"""`FunctionEncoder`: coefficient recovery, input formats and input validation."""

import re
from math import pi, tau

import numpy as np
import pandas as pd
import pytest
import torch

import fe_fast

from . import reference
from .compare import assert_near
from .families import TIMES, build_small_model, simulate_oscillators, train


@pytest.fixture(scope="module")
def model():
    model = build_small_model()
    train(model, steps=200)
    return model


def make_unregularised_model(**options):
    """Returns a float64 model without noise, and weights doubled so that the basis is well conditioned."""
    model = build_small_model(**options).double()
    model.net.weight.data *= 2
    model.calibration.is_trained = True
    return model.requires_grad_(False)


@pytest.mark.parametrize("mix", ["field", "step"])
@pytest.mark.parametrize("per_dim", [False, True])
def test_adapt_recovers_rollout_coefficients(mix, per_dim):
    model = make_unregularised_model(mix=mix, per_dim=per_dim, control_dim=1)
    times = (0.01 + 0.02 * torch.rand(80).double()).cumsum(0)
    coefficients = torch.randn(4, 2 if per_dim else 1, 3).double()
    controls = torch.randn(4, 79, 1).double()
    x0 = torch.randn(4, 2).double()
    states = model.rollout(x0, times, coefficients, controls)
    nets = [reference.mlp(row, [3, 16, 2]) for row in model.net.weight]
    assert_near(states, reference.rollout(nets, x0, times, coefficients, controls, mix=mix), 1e-12)
    assert_near(model.adapt(states, times, controls), coefficients, 1e-5)
    permutation = torch.randperm(79)
    x, x_next = states[:, permutation], states[:, permutation + 1]
    dt = times.diff()[None, permutation]
    assert_near(model.adapt_pairs(x, x_next, dt, controls[:, permutation]), coefficients, 1e-5)


def test_adapt_invariant_to_sampling_rate():
    model = make_unregularised_model()
    coefficients = torch.randn(1, 3).double()
    model.calibration.measurement_variance.fill_(0.15)
    times = torch.linspace(0, 2, 401).double()
    states = model.rollout(torch.ones(2).double(), times, coefficients)
    coarse = model.adapt(states[::10], times[::10])
    fine = model.adapt(states, times)
    assert_near(coarse, fine, 1e-3)
    assert (fine - coefficients).norm() > 0.1  # the prior is large enough to affect the fit


def test_gradcheck_adapt_and_rollout():
    model = make_unregularised_model()
    model.calibration.process_variance.fill_(0.01)
    states = simulate_oscillators(2, 1)[:, 0, :6].clone().requires_grad_()

    def adapt_and_roll_out(states):
        coefficients = model.adapt(states, TIMES[:6])
        return model.rollout(states[:, 0], TIMES[:3], coefficients)

    assert torch.autograd.gradcheck(adapt_and_roll_out, states)


def test_adapt_gradient_when_the_states_depend_on_the_weights():
    model = make_unregularised_model()
    model.calibration.process_variance.fill_(0.01)
    weight, recording = model.net.weight.requires_grad_(), simulate_oscillators(1, 1)[0, 0, :6]
    states = recording.clone().requires_grad_()
    grad_weight, grad_states = torch.autograd.grad(model.adapt(states, TIMES[:6]).sum(), (weight, states))
    dependent_states = recording + (weight - weight.detach()).sum()
    (total,) = torch.autograd.grad(model.adapt(dependent_states, TIMES[:6]).sum(), weight)
    assert grad_weight.abs().max() > 0
    assert_near(total, grad_weight + grad_states.sum(), 1e-10)


STATES = simulate_oscillators(3, 2, seed=1)
INPUT_FORMATS = {
    "numpy": lambda: (STATES.numpy(), TIMES.numpy()),
    "read-only big-endian": lambda: (np.broadcast_to(STATES.numpy().astype(">f8"), STATES.shape), TIMES),
    "negative strides": lambda: (STATES.numpy()[:, ::-1], TIMES),
    "python lists": lambda: (STATES.tolist(), TIMES.tolist()),
    "lists of runs": lambda: ([list(runs) for runs in STATES], [[TIMES] * 2] * 3),
    "data frames": lambda: ([[pd.DataFrame(run.numpy()) for run in runs] for runs in STATES], pd.Series(TIMES.numpy())),
    "times for each run": lambda: (STATES, TIMES + torch.rand(3, 2, 1)),
    "unix times": lambda: (STATES, TIMES + 1.7e9),
    "one run with a gap": lambda: (STATES.flatten(1, 2), torch.cat([TIMES, TIMES + 60])),
}


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
@pytest.mark.filterwarnings("ignore::fe_fast.GapWarning")
def test_input_formats(model, input_format):
    states, times = INPUT_FORMATS[input_format]()
    assert_near(model.adapt(states, times), model.adapt(STATES, TIMES), 1e-4)


def test_ragged_batch_matches_unbatched(model):
    runs = [[STATES[0, 0, :9]], [STATES[1, 0], STATES[1, 1, :17]]]
    times = [[TIMES[: len(run)] for run in system] for system in runs]
    first_system = model.adapt(runs[0][0], times[0][0])
    second_system = model.adapt(runs[1:], times[1:])[0]
    assert_near(model.adapt(runs, times), torch.stack([first_system, second_system]), 1e-5)


def test_wrapped_angles():
    unwrapped = simulate_oscillators() + torch.stack([4 * TIMES, 0 * TIMES], -1)
    wrapped_angles = (unwrapped[..., 0] + pi) % tau - pi
    wrapped = torch.stack([wrapped_angles, unwrapped[..., 1]], -1)
    models = [build_small_model(angles=[0]).double() for _ in range(2)]
    results = []
    for model, states in zip(models, (unwrapped, wrapped), strict=True):
        torch.manual_seed(0)
        losses = train(model, states, steps=1)
        run = states[0, 0]
        coefficients = models[0].adapt(states, TIMES)
        pair_coefficients = models[0].adapt_pairs(run[:-1], run[1:], TIMES.diff())
        results.append([torch.tensor(losses), model.scaling.gain, coefficients, pair_coefficients])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 1e-6)


def test_rollout_shapes_and_dtypes(model):
    coefficients, x0 = model.adapt(STATES, TIMES), STATES[:, 0, 0]
    assert model.rollout(x0.numpy(), TIMES, coefficients).dtype == torch.float64
    assert model.rollout(x0.float(), TIMES, coefficients, final_only=True).dtype == torch.float32
    assert torch.equal(model.rollout(x0, TIMES, coefficients)[:, 0], x0)
    assert model.rollout([1, 0], TIMES, coefficients).shape == (3, 40, 2)

    per_dim_model = build_small_model(per_dim=True)
    shared_coefficients = torch.randn(2, 3)
    x0 = torch.randn(2, 2)
    expected = per_dim_model.rollout(x0[1], TIMES, shared_coefficients)
    assert_near(per_dim_model.rollout(x0, TIMES, shared_coefficients)[1], expected, 1e-5)
    assert_near(per_dim_model.rollout(x0[1], TIMES.expand(2, -1), shared_coefficients)[0], expected, 1e-5)


def replace_row(values, value):
    """Broadcasts states or times to 3 systems of 2 runs, and sets row 7 of system 2, run 1 to `value`."""
    run_shape = values.shape[-2:]
    values = values.expand(3, 2, *run_shape).clone()
    values[2, 1, 7] = value
    return values


# Maps a substring of the expected error message to a function that returns the arguments.
INVALID_INPUTS = {
    "states of system 2, run 1: row 7 is NaN or infinite": lambda: (replace_row(STATES, torch.nan), TIMES),
    "states: row 0 is NaN": lambda: (np.ma.masked_all((40, 2)), TIMES),
    "times of system 2, run 1: row 6 or 7 is NaN": lambda: (STATES, replace_row(TIMES, torch.inf)),
    "times of system 2, run 1: row 7 repeats row 6": lambda: (STATES, replace_row(TIMES, TIMES[6])),
    "times of system 2, run 1: row 7 is earlier than row 6": lambda: (STATES, replace_row(TIMES, 0)),
    "times: row 1 is earlier than row 0": lambda: (STATES[0, 0], np.arange(40, dtype=np.uint64)[::-1]),
    "keep Unix times out of float32": lambda: (STATES, (TIMES + 1.7e9).float()),
    "convert it to seconds": lambda: (STATES, np.arange(40).astype("datetime64[s]")),
    "times of system 0, run 0 must have shape [40], got [39]": lambda: (STATES, TIMES[1:]),
    "times must have 1 or 3 axes": lambda: (STATES, TIMES.expand(3, -1)),
    "times must have 3 systems, like the states, got 2": lambda: (STATES, TIMES.expand(2, 2, -1)),
    "states must have shape [T, 2] with T at least 2, got [2, 40]": lambda: (STATES[0, 0].T, TIMES),
    "states of system 1 has no runs": lambda: ([[STATES[0, 0]], []], TIMES),
    "control_dim=0, and some were given": lambda: (STATES, TIMES, STATES),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
@pytest.mark.parametrize("call", [fe_fast.FunctionEncoder.adapt, fe_fast.train], ids=["adapt", "train"])
def test_invalid_data_raises_without_modifying_model(call, message):
    model = build_small_model()
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        call(model, *INVALID_INPUTS[message]())
    assert all(map(torch.equal, model.state_dict().values(), build_small_model().state_dict().values()))


def test_error_messages_locate_invalid_values(model):
    with pytest.raises(ValueError, match="controls of system 2, run 1: row 7 is NaN"):
        build_small_model(control_dim=2).adapt(STATES, TIMES, replace_row(STATES, torch.nan))
    with pytest.raises(ValueError, match="transition 7 of system 2 holds NaN"):
        model.adapt_pairs(STATES[:, 0], replace_row(STATES, torch.nan)[:, 1], 0.1)
    with pytest.raises(ValueError, match="transition 0 has a dt that is not positive"):
        model.adapt_pairs(STATES[0, 0], STATES[0, 1], 0)
    with pytest.raises(ValueError, match=r"states of system 2, run 1: row 7 holds 1e\+300"):
        model.adapt(replace_row(STATES, 1e300), TIMES)


def test_finite_coefficients_for_constant_state(model):
    assert model.adapt(torch.ones(40, 2), TIMES).isfinite().all()
