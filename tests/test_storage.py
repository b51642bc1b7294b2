import json
import subprocess
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch

from fe_fast import FunctionEncoder, NeuralODE
from fe_fast.models import storage

from .compare import assert_near
from .families import FIXTURES, TIMES, build_small_model, simulate_oscillators, train


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_save_load_round_trip(tmp_path, dtype):
    model, states = (
        build_small_model(control_dim=2, per_dim=True, mix="step", angles=[1], activation="silu").to(dtype),
        simulate_oscillators(),
    )
    train(model, states, controls=states, steps=3)
    path = tmp_path / "new directory" / "modèle.safetensors"
    model.save(path)
    random_state = torch.get_rng_state()
    loaded = FunctionEncoder.load(str(path))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert loaded.config == model.config
    assert torch.equal(loaded.adapt(states, TIMES, states), model.adapt(states, TIMES, states))
    assert train(loaded, states, controls=states, steps=1)


def test_version_1_files_reproduce_stored_results():
    expected = {
        name: torch.tensor(value) for name, value in json.loads((FIXTURES / "format_1.json").read_text()).items()
    }
    states, times, controls = (expected[name] for name in ("states", "times", "controls"))
    model = FunctionEncoder.load(FIXTURES / "function_encoder_1.safetensors")
    stored_tensors = safetensors.torch.load_file(FIXTURES / "function_encoder_1.safetensors")
    del stored_tensors["prior.ridge"]
    assert all(torch.equal(tensor, model.state_dict()[name]) for name, tensor in stored_tensors.items())
    coefficient_sets = model.adapt(states, times, controls), expected["coefficients"]
    errors = [(model.rollout(states[0], times, fit, controls) - states).square().mean() for fit in coefficient_sets]
    assert errors[0] < 1.1 * errors[1]
    assert_near(model.rollout(states[0], times, expected["coefficients"], controls), expected["encoder_rollout"], 1e-5)
    assert_near(
        NeuralODE.load(FIXTURES / "neural_ode_1.safetensors").rollout(states[0], times), expected["node_rollout"], 1e-4
    )


def rewrite_file(path, **changes):
    storage.write_model_file(path, storage.read_model_file(path)._replace(**changes))


def write_newer_version(path):
    rewrite_file(path, version=3)


def zero_bytes(path):
    content = path.read_bytes()
    path.write_bytes(content[:-400] + bytes(300) + content[-100:])


CORRUPTIONS = {
    "empty": (lambda path: path.write_bytes(b""), "cut off"),
    "cut in the header": (lambda path: path.write_bytes(path.read_bytes()[:50]), "cut off"),
    "cut in the data": (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut off"),
    "a pickle": (lambda path: torch.save(build_small_model().state_dict(), path), "not a model saved by fe_fast"),
    "foreign": (lambda path: safetensors.torch.save_file({"w": torch.ones(1)}, path), "fe_fast did not write it"),
    "newer": (write_newer_version, "has format version 3"),
    "zeroed bytes": (zero_bytes, "does not match its checksum"),
    "edited header": (lambda path: path.write_bytes(path.read_bytes().replace(b"tanh", b"relu")), "checksum"),
    "another class": (lambda path: NeuralODE([2, 2]).save(path), "holds a NeuralODE, not a FunctionEncoder"),
    "missing weights": (lambda path: rewrite_file(path, tensors={}), "is damaged"),
    "a huge configuration": (lambda path: rewrite_file(path, config={"n_basis": 10**9}), "is damaged"),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_invalid_file_error_message(tmp_path, name):
    path = tmp_path / "model"
    build_small_model().save(path)
    corrupt, message = CORRUPTIONS[name]
    corrupt(path)
    with pytest.raises(ValueError, match=message):
        FunctionEncoder.load(path)


def test_failed_save_keeps_existing_file(tmp_path):
    path = tmp_path / "model"
    build_small_model().save(path)
    before = path.read_bytes()
    with mock.patch("os.fsync", side_effect=OSError("disk full")), pytest.raises(OSError, match="disk full"):
        build_small_model(seed=1).save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_save_preserves_symlinks_and_permissions(tmp_path):
    path = tmp_path / "model"
    build_small_model().save(path)
    path.chmod(0o600)
    link = tmp_path / "latest"
    link.symlink_to(path)
    build_small_model(n_basis=5).save(link)
    assert len(FunctionEncoder.load(path).net) == 5
    assert path.stat().st_mode & 0o777 == 0o600


def test_model_pickled_by_version_0_1_loads():
    stored = torch.load(FIXTURES / "pickled_1.pt", weights_only=False)
    assert_near(stored["model"].rollout(*stored["inputs"], method=stored["tableau"]), stored["states"], 1e-6)


def test_estimator_pickled_by_version_0_1_loads():
    stored = torch.load(FIXTURES / "training_1.pt", weights_only=False)
    estimator, states = stored["estimator"], stored["states"][0, 0]
    coefficients = estimator.coefficients
    assert not torch.equal(coefficients, estimator.model.prior.mean)
    assert_near(estimator.update(states[1], states[2] * torch.nan, 0.1), coefficients, 1e-10)
    updated = estimator.update(states[1], states[2], 0.1)
    assert ((updated - coefficients) * (stored["updated"] - coefficients)).sum() > 0


@pytest.mark.parametrize("form", ["file", "state_dict"])
def test_version_1_model_gets_a_safe_step(tmp_path, form):
    path = FIXTURES / "function_encoder_1.safetensors"
    model = FunctionEncoder.load(path)
    if form == "state_dict":
        model = FunctionEncoder(**model.config)
        model.load_state_dict(safetensors.torch.load_file(path))
    model.save(tmp_path / "model")
    model = FunctionEncoder.load(tmp_path / "model")
    arguments = torch.ones(2), [0, 10 * model.time_scale], model.prior.mean, torch.ones(1, model.control_dim)
    assert_near(model.rollout(*arguments), model.rollout(*arguments, substeps=1000, max_step=None), 2e-3)


def test_paths_expand_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model = build_small_model()
    losses = train(model, checkpoint="~/run", steps=2)
    model.save("~/model")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "run"]
    assert torch.equal(FunctionEncoder.load("~/model").net.weight, model.net.weight)
    assert train(build_small_model(seed=1), checkpoint="~/run", steps=2) == losses


KILLED_SAVE = """
import os, signal, sys, fe_fast
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
fe_fast.FunctionEncoder().save(sys.argv[1])
"""


@pytest.mark.slow
def test_save_removes_drafts_of_killed_processes(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, tmp_path / "model"]).returncode == -9
    assert len(list(tmp_path.iterdir())) == 1
    build_small_model().save(tmp_path / "model")
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


def test_save_keeps_drafts_of_running_saves(tmp_path):
    with mock.patch("shutil.copymode", lambda *_: build_small_model().save(tmp_path / "other")):
        (tmp_path / "model").touch()
        build_small_model(n_basis=5).save(tmp_path / "model")
    assert len(FunctionEncoder.load(tmp_path / "model").net) == 5


def test_default_activation_follows_the_loaded_weights():
    """Version 1 has another default, and its `state_dict` does not name the activation."""
    old = FunctionEncoder.load(FIXTURES / "checkpoint_1.safetensors")
    old_state = storage.read_model_file(FIXTURES / "checkpoint_1.safetensors").get_model_tensors()
    for state in old_state, old.state_dict():
        model = FunctionEncoder(hidden=(3,), n_basis=2).double()
        model.load_state_dict(state)
        assert torch.equal(model.rollout([1, 0], TIMES, old.prior.mean), old.rollout([1, 0], TIMES, old.prior.mean))
    with pytest.raises(ValueError, match="the weights are for activation='tanh', not 'relu'"):
        FunctionEncoder(hidden=(3,), n_basis=2, activation="relu").load_state_dict(old.state_dict())
