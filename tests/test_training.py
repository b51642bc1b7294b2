import shutil
import signal
import socket
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch

import fe_fast
from fe_fast import FunctionEncoder, NeuralODE
from fe_fast.demos import multiple_shooting, systems
from fe_fast.training.objective import Objective, split_sums
from fe_fast.training.ranks import Ranks
from fe_fast.training.soap import SOAP
from fe_fast.training.windows import WindowTraining

from .compare import assert_near
from .families import FIXTURES, TIMES, build_small_model, simulate_oscillators, train


def compute_prediction_error(model, unit=1, time_unit=1, offset=0):
    states = simulate_oscillators(5, 2, seed=1)
    measured = states * unit + offset
    prediction = model.rollout(measured[:, 1, 0], TIMES * time_unit, model.adapt(measured[:, 0], TIMES * time_unit))
    return ((prediction - offset) / unit - states[:, 1]).square().mean().item()


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in [{"loss": "shooting"}, {"group_size": 3, "continuity_term": 0.01}]
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("mix", ["field", pytest.param("step", marks=pytest.mark.slow)])
def test_training_reduces_prediction_error(options, mix):
    model = FunctionEncoder(mix=mix)
    losses = train(model, simulate_oscillators(16, 4), steps=400, **options)
    assert len(losses) == 400
    assert compute_prediction_error(model) < 0.01


def train_and_compute_error(unit=1, time_unit=1, offset=0):
    model = build_small_model()
    train(model, simulate_oscillators(16, 4) * unit + offset, TIMES * time_unit, steps=300, learning_rate=0.01)
    return compute_prediction_error(model, unit, time_unit, offset)


@pytest.fixture(scope="module")
def error_in_original_units():
    return train_and_compute_error()


@pytest.mark.parametrize(
    "units", [{"unit": 1000}, {"time_unit": 0.001}, {"unit": torch.tensor([1e-4, 1e3])}, {"offset": 5e6}], ids=str
)
def test_accuracy_is_independent_of_units(units, error_in_original_units):
    assert 0.5 < error_in_original_units / train_and_compute_error(**units) < 2


def test_rescaled_float64_data_gives_identical_weights():
    original = build_small_model()
    train(original)
    rescaled = build_small_model()
    train(rescaled, 1000 * simulate_oscillators() + 7, 0.001 * TIMES)
    assert torch.equal(original.net.weight, rescaled.net.weight)


def test_integer_nanoseconds_constant_columns_and_two_point_runs():
    states = torch.cat([simulate_oscillators(), torch.full((4, 2, 40, 1), 0.1)], -1)
    timestamps = 1_700_000_000_000_000_000 + (TIMES * 1e9).long()
    for data in (states, timestamps, 0 * states), (states[0, 0, :2], timestamps[:2], states[0, 0, :1]):
        model = build_small_model(state_dim=3, control_dim=3)
        losses = train(model, *data, steps=100)
        assert losses[-1] < losses[0] / 10
        assert model.adapt(*data).isfinite().all()


def test_training_gradients_match_finite_differences(monkeypatch):
    """The objective is the logarithm of the summed errors, and with one state its windows' weights are equal."""
    errors, gradients = [], []
    model = build_small_model(state_dim=1, hidden=(3,)).double()
    compute_errors, compute_gradients = Objective.compute_errors, Objective.compute_gradients

    def record_errors(*arguments, **options):
        errors.append(compute_errors(*arguments, **options))
        return errors[-1]

    def compare_gradients(objective, batch, coefficients):
        weight, direction, objectives = model.net.weight.data, 1e-6 * torch.randn_like(model.net.weight), []
        for shift in 1, -2, 1:
            weight += shift * direction
            sums = compute_gradients(objective, batch, coefficients)
            objectives.append(errors[-1].square().mean((1, 2)).sqrt().sum().log().item())
        _, gradient, _ = split_sums(sums, weight, coefficients)
        gradients.append(((gradient * direction).sum().item(), (objectives[0] - objectives[1]) / 2))
        return sums

    monkeypatch.setattr(Objective, "compute_errors", record_errors)
    monkeypatch.setattr(Objective, "compute_gradients", compare_gradients)
    train(model, simulate_oscillators()[..., :1], steps=1)
    assert gradients[0][0] == pytest.approx(gradients[0][1], rel=1e-5)


def build_interrupting_callback(count):
    def callback(loss_count, loss):
        if loss_count == count:
            raise KeyboardInterrupt

    return callback


def test_interrupted_training_resumes_bitwise(tmp_path):
    uninterrupted = build_small_model()
    expected = train(uninterrupted)
    barely_trained = build_small_model()
    train(barely_trained, steps=1)
    model, path = build_small_model(), tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        train(model, checkpoint=path, callback=build_interrupting_callback(17))
    assert (
        compute_prediction_error(model)
        == compute_prediction_error(FunctionEncoder.load(path))
        < compute_prediction_error(barely_trained)
    )
    resumed = build_small_model(seed=5)
    assert train(resumed, checkpoint=path) == expected
    assert all(map(torch.equal, resumed.state_dict().values(), uninterrupted.state_dict().values()))
    assert train(build_small_model(), checkpoint=path, callback=build_interrupting_callback(31)) == expected


@pytest.mark.slow
def test_neural_ode_resumes_from_checkpoint(tmp_path):
    states, path = multiple_shooting.simulate_spiral(), tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        train(
            NeuralODE([2, 16, 2], 3),
            states,
            multiple_shooting.TIMES,
            steps=None,
            checkpoint=path,
            callback=build_interrupting_callback(400),
        )
    node = NeuralODE([2, 16, 2], 3)
    train(node, states, multiple_shooting.TIMES, steps=None, checkpoint=path)
    assert_near(node.rollout(states[0], multiple_shooting.TIMES), states, 1e-3)


def train_further_and_resume(path):
    model = FunctionEncoder.load(path)
    train(model, steps=2)
    train(model, checkpoint=path)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("other data", lambda path: train(build_small_model(), simulate_oscillators(seed=1), checkpoint=path)),
        ("other model", lambda path: train(build_small_model(n_basis=2), checkpoint=path)),
        ("other settings", lambda path: train(build_small_model(), checkpoint=path, loss="shooting")),
        ("other learning_rate", lambda path: train(build_small_model(), checkpoint=path, learning_rate=0.001)),
        ("other rescale", lambda path: train(build_small_model(), checkpoint=path, rescale=False)),
        ("other validation", lambda path: train(build_small_model(), checkpoint=path, validation=False)),
        ("beyond steps=1", lambda path: train(build_small_model(), checkpoint=path, steps=1)),
        ("would replace its trained weights", train_further_and_resume),
        ("not a checkpoint", lambda path: train(build_small_model(), checkpoint=path.with_name("model"))),
    ],
)
def test_mismatched_checkpoint_is_not_overwritten(tmp_path, message, call):
    model = build_small_model()
    train(model, checkpoint=tmp_path / "checkpoint", steps=2)
    model.save(tmp_path / "model")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=message):
        call(tmp_path / "checkpoint")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_non_finite_loss_restores_last_finite_weights():
    model, recorded_weights = build_small_model(), []

    def inject_nan(loss_count, loss):
        recorded_weights.append(model.net.weight.detach().clone())
        if loss_count == 5:
            model.net.weight.register_hook(lambda gradient: gradient * torch.nan)

    with pytest.raises(FloatingPointError, match="keeps its last good weights"):
        train(model, callback=inject_nan)
    assert len(recorded_weights) == 5
    assert torch.equal(model.net.weight, recorded_weights[-1])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_multiple_shooting_fits_spiral_and_single_shooting_does_not(seed):
    states = multiple_shooting.simulate_spiral()
    assert_near(
        states[[1, 10, 29]], torch.tensor([[1.024065, 1.848677], [0.397155, 1.335817], [-0.263013, 0.930246]]), 1e-4
    )
    assert multiple_shooting.fit_spiral(states, seed).error < 1e-5
    assert multiple_shooting.fit_spiral(states, seed, **multiple_shooting.SETTINGS["Single shooting"]).error > 0.5


@pytest.mark.parametrize(
    ("field", "x0"), [(systems.lotka_volterra(1.5), [1.0, 0.5]), (systems.pendulum(0.3), [2.0, 0.0])]
)
@pytest.mark.slow
def test_neural_ode_defaults_fit_other_systems(field, x0):
    times = torch.linspace(0, 8, 60)
    states = systems.simulate(field, torch.tensor(x0), times, substeps=8)
    node = NeuralODE([2, 16, 2])
    fe_fast.train(node, states, times, progress=False)
    assert (node.rollout(states[0], times) - states).square().mean() < 1e-4


def test_neural_ode_on_ragged_runs_with_controls():
    controls, x0 = torch.randn(2, 39, 1).double(), torch.randn(2, 1).double()
    states = fe_fast.rollout(lambda inputs: inputs[..., 1:] - inputs[..., :1], x0, TIMES, controls=controls)
    node = NeuralODE([2, 1])
    train(
        node,
        [states[0], states[1, :9]],
        [TIMES, TIMES[:9]],
        [controls[0], controls[1, :8]],
        steps=100,
    )
    assert_near(node.rollout(x0, TIMES, controls), states, 1e-4)


RANK_SCRIPT = """
import os, sys, torch
from tests.families import build_small_model, simulate_oscillators, train
rank, directory = int(os.environ["RANK"]), sys.argv[1]
for name, options in {"integral": {}, "shooting": {"group_size": 3}}.items():
    model = build_small_model(seed=rank).double()
    losses = train(model, steps=12, checkpoint=f"{directory}/{name}", **options)
    torch.save((losses, model.state_dict()), f"{directory}/{name}{rank}")
try:
    train(build_small_model(), simulate_oscillators(seed=rank))
except ValueError as error:
    print(error)
"""


def test_two_ranks_match_single_process(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    script = tmp_path / "job.py"
    script.write_text(RANK_SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    result = subprocess.run([*torchrun, script, tmp_path], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("every rank must pass the same") == 2
    for name, options in {"integral": {}, "shooting": {"group_size": 3}}.items():
        (losses, first), (_, second) = (torch.load(tmp_path / f"{name}{rank}") for rank in (0, 1))
        assert all(map(torch.equal, first.values(), second.values()))
        single_process = build_small_model().double()
        expected = train(single_process, steps=12, **options)
        assert_near(torch.tensor(losses), torch.tensor(expected), 1e-6)
        assert_near(first["net.weight"], single_process.net.weight, 1e-5)


def test_version_1_checkpoint_resumes_from_its_weights_and_losses(tmp_path):
    stored = torch.load(FIXTURES / "training_1.pt", weights_only=False)
    path = shutil.copy(FIXTURES / "checkpoint_1.safetensors", tmp_path)
    stored_weight, weights = FunctionEncoder.load(path).net.weight, {}
    model = FunctionEncoder(hidden=(3,), n_basis=2).double()
    options = {"checkpoint": path, "callback": lambda count, loss: weights.update({count: model.net.weight.clone()})}
    losses = train(model, stored["states"], stored["times"], steps=25, **options)
    assert list(weights) == list(range(12, 26))
    assert torch.equal(weights[12], stored_weight)
    assert losses[:11] == stored["losses"][:11]
    assert losses[-1] < losses[11]
    assert model.net.architecture.activation == "tanh"
    model = FunctionEncoder(hidden=(3,), n_basis=2).double()
    assert train(model, stored["states"], stored["times"], steps=25, **options) == losses


def test_every_snapshot_is_a_complete_model(tmp_path, monkeypatch):
    monkeypatch.setattr("fe_fast.training.loop.CHECKPOINT_INTERVAL", 0)
    model, path, snapshots = build_small_model(), tmp_path / "checkpoint", []
    train(model, simulate_oscillators(16, 4), steps=300)

    def take_snapshots(loss_count, loss):
        if loss_count == 13:
            snapshots.extend([deepcopy(model), FunctionEncoder.load(path)])

    def compute_error(snapshot):
        states = simulate_oscillators(5, 2, seed=1)
        coefficients = snapshot.adapt(states[:, 0, :5], TIMES[:5])
        return (snapshot.rollout(states[:, 1, 0], TIMES, coefficients) - states[:, 1]).square().mean()

    train(model, simulate_oscillators(16, 4), steps=15, learning_rate=1e-4, checkpoint=path, callback=take_snapshots)
    assert max(map(compute_error, snapshots)) < 1.5 * compute_error(model)


def test_second_interrupt_loses_nothing(tmp_path, monkeypatch):
    expected, path, get_result = train(build_small_model()), tmp_path / "checkpoint", WindowTraining.get_result
    model, counts = build_small_model(), []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WindowTraining, "get_result", lambda *a: signal.raise_signal(signal.SIGINT) or get_result(*a))
        train(model, checkpoint=path, callback=build_interrupting_callback(17))
    assert torch.equal(model.net.weight, FunctionEncoder.load(path).net.weight)
    assert train(build_small_model(), checkpoint=path, callback=lambda count, loss: counts.append(count)) == expected
    assert counts[0] == 17


@pytest.mark.parametrize("build_model", [build_small_model, lambda: NeuralODE([2, 16, 2])], ids=["family", "node"])
def test_validation_keeps_the_best_weights_and_stops_early(build_model):
    """The scored half of the validation data runs backwards, so it only gets worse with training."""
    model, weights, states = build_model(), [], simulate_oscillators()
    options = {"steps": 100, "callback": lambda count, loss: weights.append(model.net.weight.detach().clone())}
    validation_states = states[:1].flip(2)
    if isinstance(model, FunctionEncoder):  # it adapts to the first run
        validation_states[:, 0] = states[:1, 0]
    losses = train(model, states[:1], validation=(validation_states, TIMES), **options)
    assert len(losses) < len(train(build_model(), states[:1], steps=100, validation=False))
    assert (model.net.weight - weights[0]).norm() < (model.net.weight - weights[-1]).norm()


def test_fitting_validation_data_does_not_stop_training():
    model = build_small_model(hidden=(16, 16))
    losses = train(model, simulate_oscillators(16, 4), validation=(simulate_oscillators(seed=2), TIMES), steps=200)
    assert len(losses) == 200
    assert compute_prediction_error(model) < 0.05


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (
            r"hidden must be a sequence of integers, got 64; for one entry, pass \(64,\)",
            lambda: FunctionEncoder(hidden=64),
        ),
        ("angles must be a sequence of integers, got 0", lambda: FunctionEncoder(angles=0)),
        ("n_basis must be a positive integer, got the float 8.0; pass 8", lambda: FunctionEncoder(n_basis=8.0)),
        ("layer_sizes must be a sequence", lambda: NeuralODE(2)),
        ("steps must be .* got the float 1000.0; pass 1000", lambda: train(build_small_model(), steps=1e3)),
        ("learning_rate must be a number", lambda: train(build_small_model(), learning_rate="1e-3")),
        ("group_size must be", lambda: train(build_small_model(), group_size=2.5)),
        ("validation must be", lambda: train(build_small_model(), validation=0.2)),
        ("validation times of system 0", lambda: train(build_small_model(), validation=(torch.ones(1, 5, 2), TIMES))),
        ("inference_mode", lambda: torch.inference_mode()(train)(build_small_model())),
        ("inference_mode", lambda: train(torch.inference_mode()(build_small_model)())),
    ],
)
def test_invalid_argument_is_named(message, call):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


def test_torchrun_uses_gloo_with_a_cuda_build_and_no_gpu(monkeypatch):
    backends = []
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.distributed, "init_process_group", backends.append)
    Ranks()
    assert backends == ["gloo"]


def test_soap_state_dict_round_trip():
    def take_steps(net, optimizer, count):
        for _ in range(count):
            optimizer.zero_grad()
            loss = (net(x) - x.sin()[..., None]).square().mean()
            loss.backward()
            optimizer.step()
        return loss.item()

    net, x = fe_fast.GroupedMLP([2, 8, 2], 2), torch.randn(50, 2)
    optimizer = SOAP(net, lr=0.02)
    first_loss = take_steps(net, optimizer, 1)
    resumed_net = deepcopy(net)
    resumed_optimizer = SOAP(resumed_net, lr=1.0)
    resumed_optimizer.load_state_dict(optimizer.state_dict())
    assert take_steps(net, optimizer, 60) == take_steps(resumed_net, resumed_optimizer, 60) < first_loss / 20
