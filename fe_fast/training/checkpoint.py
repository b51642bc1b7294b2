"""Checkpoints: model files that also hold the state of training."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.trajectories import Trajectories
from ..models import storage
from ..models.dynamics import Dynamics
from ..models.storage import TRAINING_PREFIX, add_prefix, select_prefixed
from .state import TrainingState, copy_state_dict

_SNAPSHOT_PREFIX, _METHOD_PREFIX = "snapshot.", "method."
_REMEDY = "give another path, or remove the file to start afresh"
VERSION_1_GAP_FACTOR = 5


class StartingPoint(NamedTuple):
    """On the CPU, so that it can be sent to other ranks."""

    state: TrainingState
    losses: list[float]
    initial_weights: str  # their hash


def hash_tensors(tensors: Iterable[Tensor | None], prefix: str = "") -> str:
    digest = hashlib.sha256(prefix.encode())
    for tensor in tensors:
        if tensor is not None:
            digest.update(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def hash_trajectories(data: Trajectories) -> str:
    return hash_tensors((data.states, data.dt, data.controls), repr(data.system_sizes))


def read_checkpoint(path: storage.FilePath | None, data: Trajectories) -> storage.ModelFile | None:
    """None if there is no file yet. One of format version 1 comes back in today's form."""
    if path is None or not Path(path).expanduser().exists():
        return None
    file = storage.read_model_file(path)
    if file.training is None:
        raise ValueError(f"{path} is a saved model, not a checkpoint; {_REMEDY}")
    return _upgrade_checkpoint(file, data) if file.version == 1 else file


def _upgrade_checkpoint(file: storage.ModelFile, data: Trajectories) -> storage.ModelFile:
    """Version 1 holds the latest weights as its model, and hashes the data after cutting steps far above the median."""
    assert file.training is not None
    runs = data.dt.split(data.get_segment_lengths().tolist())
    max_dt = torch.cat([(VERSION_1_GAP_FACTOR * dt[:-1].median()).expand(len(dt)) for dt in runs])
    training = dict(file.training)
    if training["data"] == hash_trajectories(data.keep_steps(data.dt <= max_dt)):
        training["data"] = hash_trajectories(data)
    model_tensors, optimizer_state = file.get_model_tensors(), file.get_training_tensors()
    tensors = {"losses": optimizer_state.pop("losses"), "weight": model_tensors["net.weight"]}
    tensors |= add_prefix(optimizer_state, _METHOD_PREFIX + "soap.") | add_prefix(model_tensors, _SNAPSHOT_PREFIX)
    return file._replace(tensors=model_tensors | add_prefix(tensors, TRAINING_PREFIX), training=training)


def start_afresh(model: Dynamics) -> StartingPoint:
    snapshot, seed = copy_state_dict(model), int(torch.randint(2**31, ()))
    weight = snapshot["net.weight"]
    return StartingPoint(TrainingState(weight, 0, 0, {}, snapshot, seed), [], hash_tensors([weight]))


def resume_from(
    file: storage.ModelFile, path: storage.FilePath, model: Dynamics, identity: dict[str, Any], steps: int
) -> StartingPoint:
    """`identity` holds the data's hash and the settings. A checkpoint with others is refused."""
    assert file.training is not None
    stored_identity = file.training | {"model": file.config}
    config = model.config | ({"activation": file.config["activation"]} if model.has_default_activation else {})
    for name, expected in (identity | {"model": config}).items():
        if stored_identity.get(name, expected) != expected:  # version 1 lacks some entries
            raise ValueError(f"{path} is for other {name}: {stored_identity[name]}, not {expected}; {_REMEDY}")
    position, tensors = file.training["position"], file.get_training_tensors()
    if position > steps and "soap.0.left" in select_prefixed(tensors, _METHOD_PREFIX):
        raise ValueError(f"{path} is at step {position}, beyond steps={steps}; {_REMEDY}")

    weight_hash = hash_tensors([model.net.weight])
    initial_weights = file.training.get("initial_weights", weight_hash)
    if model.calibration.is_trained and weight_hash not in (
        initial_weights,
        hash_tensors([file.tensors["net.weight"]]),
    ):
        raise ValueError(f"{path} is not from this model's training, and would replace its trained weights; {_REMEDY}")
    losses = tensors["losses"].tolist()
    method_state, snapshot = select_prefixed(tensors, _METHOD_PREFIX), select_prefixed(tensors, _SNAPSHOT_PREFIX)
    state = TrainingState(tensors["weight"], position, len(losses), method_state, snapshot, file.training["seed"])
    return StartingPoint(state, losses, initial_weights)


def save_checkpoint(
    path: storage.FilePath,
    model_file: storage.ModelFile,
    state: TrainingState,
    losses: list[float],
    identity: dict[str, Any],
) -> None:
    tensors = {"weight": state.weight, "losses": torch.tensor(losses[: state.loss_count], dtype=torch.float64)}
    tensors |= add_prefix(state.method_state, _METHOD_PREFIX) | add_prefix(state.snapshot, _SNAPSHOT_PREFIX)
    training = identity | {"position": state.position, "seed": state.seed}
    tensors = model_file.tensors | add_prefix(tensors, TRAINING_PREFIX)
    storage.write_model_file(path, model_file._replace(tensors=tensors, training=training))
