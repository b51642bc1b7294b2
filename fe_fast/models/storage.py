"""Model files: safetensors, with one JSON entry of metadata. Reading one runs no code."""

import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

FORMAT_VERSION = 2
TRAINING_PREFIX = "training."
_METADATA_KEY = "fe_fast"
_TEMPORARY_PREFIX = ".fe_fast-"

FilePath = str | os.PathLike[str]


class ModelFile(NamedTuple):
    model: str  # the class
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    training: dict[str, Any] | None = None  # in a checkpoint, whose further tensors have `TRAINING_PREFIX`
    log_format: dict[str, Any] | None = None
    version: int = FORMAT_VERSION

    def get_model_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if not name.startswith(TRAINING_PREFIX)}

    def get_training_tensors(self) -> dict[str, Tensor]:
        return select_prefixed(self.tensors, TRAINING_PREFIX)


def add_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def select_prefixed(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Named without the prefix."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def write_model_file(path: FilePath, model_file: ModelFile) -> None:
    header = model_file._asdict()
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in header.pop("tensors").items()}
    header["checksum"] = _compute_checksum(json.loads(json.dumps(header)), tensors)
    write_atomically(path, safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(header)}))


def write_atomically(path: FilePath, content: bytes) -> None:
    """The file at `path` is either the old one or the whole new one."""
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(target.parent)
    with (
        tempfile.TemporaryDirectory(dir=target.parent, prefix=_TEMPORARY_PREFIX) as directory,
        FileLock(Path(directory, "lock")),
    ):
        draft = Path(directory, "draft")
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def _remove_abandoned_drafts(directory: Path) -> None:
    """A draft whose lock is free belongs to a process that was killed while it saved."""
    for draft in directory.glob(f"{_TEMPORARY_PREFIX}*/draft"):
        with suppress(OSError), FileLock(draft.with_name("lock"), timeout=0):
            draft.unlink()
            shutil.rmtree(draft.parent)


def read_model_file(path: FilePath) -> ModelFile:
    source = Path(path).expanduser()
    source.open("rb").close()  # for the usual errors on a missing file or a directory
    try:
        with safetensors.safe_open(source, "pt") as file:
            header_json = (file.metadata() or {}).get(_METADATA_KEY)
            if header_json is None:
                raise ValueError(f"{path} is a safetensors file, but fe_fast did not write it")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not iterable)
        header = dict(json.loads(header_json))
        if header["version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"{path} has format version {header['version']}, and this fe_fast reads up to {FORMAT_VERSION}; "
                "upgrade it"
            )
        has_checksum = header["version"] > 1 or "checksum" in header
        if has_checksum and header.pop("checksum") != _compute_checksum(header, tensors):
            raise ValueError(f"{path} is damaged: its content does not match its checksum")
        return ModelFile(tensors=tensors, **header)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is cut off, damaged or not a model saved by fe_fast: {error}") from None


def _compute_checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """SHA-256 of the header, and of each tensor's name, dtype, shape and bytes in the order of their names."""
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
