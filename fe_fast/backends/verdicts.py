"""The results of checking kernels on a card, kept on disk."""

import ctypes
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from fe_fast.kernels.source import get_source_hash

from ..core.signatures import Signature

PASSED = "passed"
FAULTS = ("wrong", "crashed", "timed out")
UNSUPPORTED = "unsupported"  # the kernel needs more than the card has, or has a rejected instruction
UNAVAILABLE = "unavailable"  # the check itself could not run, as with too little free memory; never stored


class Verdict(NamedTuple):
    status: str
    seconds: float = 0.0
    detail: str = ""


def get_cache_directory() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FE_FAST_CACHE_DIR") or Path(user_cache, "fe_fast"))


@cache
def get_fingerprint(device: torch.device) -> str:
    """Everything outside the call that a verdict depends on."""
    parts = [f"Triton {import_module('triton').__version__}", f"torch {torch.__version__}", get_source_hash()]
    if device.type == "cuda":
        card, api_version = torch.cuda.get_device_properties(device), ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(api_version))
        driver = ""
        with suppress(OSError):  # absent under WSL
            driver = Path("/proc/driver/nvidia/version").read_text().partition("\n")[0]
        parts += [card.name, f"{card.multi_processor_count} multiprocessors", f"driver {api_version.value} {driver}"]
    return "; ".join(parts)


class VerdictFile:
    """The verdicts of all signatures that share their binaries.

    A failure rules a candidate out at every size. A pass counts for the signature that was checked.
    """

    def __init__(self, signature: Signature, device: torch.device) -> None:
        self._header = {"fingerprint": get_fingerprint(device), "signature": repr(signature.without_buckets())}
        self.path = get_cache_directory() / f"{hashlib.sha256(repr(self._header).encode()).hexdigest()[:32]}.json"
        self._bucket_key = ",".join(str(value) for value in signature if isinstance(value, int))
        self._verdicts: dict[str, Verdict] = {}

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Reads the file, and excludes other processes. So under `torchrun` one rank checks, and the others wait.

        If the directory cannot be written, the verdicts last as long as this object.
        """
        with ExitStack() as stack:
            with suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path.with_suffix(".lock")))
            with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):  # a damaged file counts as empty
                stored = json.loads(self.path.read_text())["verdicts"]
                self._verdicts = {key: Verdict(**verdict) for key, verdict in stored.items()}
            yield

    def get_verdict(self, name: str) -> Verdict | None:
        return self._verdicts.get(name) or self._verdicts.get(f"{name} at {self._bucket_key}")

    def add_verdict(self, name: str, verdict: Verdict) -> None:
        self._verdicts[f"{name} at {self._bucket_key}" if verdict.status == PASSED else name] = verdict
        verdicts = {key: value._asdict() for key, value in self._verdicts.items() if value.status != UNAVAILABLE}
        with suppress(OSError):
            with tempfile.NamedTemporaryFile("w", dir=self.path.parent, suffix=".tmp", delete=False) as file:
                json.dump(self._header | {"verdicts": verdicts}, file, indent=1)
            os.replace(file.name, self.path)
