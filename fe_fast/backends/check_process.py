"""The child process in which kernels are checked, so that an illegal access or a hang cannot reach the caller.

It runs `fe_fast.selfcheck`, reads pickled requests from its standard input, and answers each with one line of JSON.
"""

import json
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from ..core.signatures import Signature
from .verdicts import PASSED, UNAVAILABLE, Verdict, get_fingerprint

START_TIMEOUT, COMPILE_TIMEOUT, CHECK_TIMEOUT = 120.0, 600.0, 120.0  # in seconds


class Request(NamedTuple):
    action: str  # "start", "compile" or "check"
    timeout: float
    device: torch.device
    signature: Signature | None = None
    candidates: tuple[Any, ...] = ()  # "check" takes one, or none for the torch backend


class CheckProcess:
    """Starts on the first request, and again after any failure, which may have corrupted its CUDA context."""

    def __init__(self, module: str = "fe_fast.selfcheck") -> None:
        self._module = module
        self._process: Any = None
        self._stderr: Any = None
        self._start_failure: Verdict | None = None

    def compile_candidates(self, signature: Signature, candidates: list[Any], device: torch.device) -> None:
        """Compiles them in parallel, into Triton's cache. A failure shows again in that candidate's check."""
        self._run_request(Request("compile", COMPILE_TIMEOUT, device, signature, tuple(candidates)))

    def check_candidate(self, signature: Signature, candidate: Any, device: torch.device) -> Verdict:
        candidates = () if candidate is None else (candidate,)
        return self._run_request(Request("check", CHECK_TIMEOUT, device, signature, candidates))

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            for stream in process.stdin, process.stdout, self._stderr:
                with suppress(BrokenPipeError):
                    stream.close()

    def _run_request(self, request: Request) -> Verdict:
        if self._process is not None and self._process.poll() is not None:
            self.stop()
        if self._process is None and self._start_failure is None:
            self._start_failure = self._start(request.device)
        return self._start_failure or self._send_request(request)

    def _start(self, device: torch.device) -> Verdict | None:
        """Returns the failure, if there is one."""
        # The child must import the same fe_fast, wherever this process found it.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", *["-S"] * sys.flags.no_site, "-m", self._module]
        try:
            self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._stderr}
            # In a session of its own, so that Ctrl-C does not look like a crash of the kernel.
            self._process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
        except OSError as error:
            return Verdict(UNAVAILABLE, detail=f"cannot start {command[0]}: {error}")
        verdict = self._send_request(Request("start", START_TIMEOUT, device))
        if verdict.status != PASSED:
            return Verdict(UNAVAILABLE, detail=f"the child process did not start: {verdict.detail}")
        if verdict.detail != get_fingerprint(device):
            self.stop()
            return Verdict(UNAVAILABLE, detail=f"the child process has another card or version: {verdict.detail}")
        return None

    def _send_request(self, request: Request) -> Verdict:
        verdict = None
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.write(pickle.dumps(request))
                self._process.stdin.flush()
            verdict = self._read_verdict(request.timeout)
            return verdict
        finally:
            if verdict is None or verdict.status != PASSED:
                self.stop()

    def _read_verdict(self, timeout: float) -> Verdict:
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            if not selector.select(timeout):
                return Verdict("timed out", detail=f"no result within {timeout:g} s")
        if line := self._process.stdout.readline():
            return Verdict(*json.loads(line))
        exit_code = self._process.wait()
        self._stderr.seek(0)
        last_lines = self._stderr.read().decode(errors="replace").strip().splitlines()[-1:]
        was_killed = exit_code in (-signal.SIGKILL, -signal.SIGTERM)  # from outside, as by the out-of-memory killer
        return Verdict(
            UNAVAILABLE if was_killed else "crashed", detail=" ".join([f"exit code {exit_code}", *last_lines])
        )
