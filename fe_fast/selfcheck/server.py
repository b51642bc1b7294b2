"""Answers the requests of a `CheckProcess`."""

import json
import os
import pickle
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from fe_fast.kernels.launch import RejectedKernelError

from ..backends.check_process import Request
from ..backends.gpu import build_kernel
from ..backends.selection import TRITON, use_backend
from ..backends.verdicts import PASSED, UNAVAILABLE, UNSUPPORTED, Verdict, get_fingerprint
from ..core._compat import fill_empty_with_nan
from ..core.signatures import Signature
from .probes import Probe, build_accuracy_probes, build_timing_probe

CHECK_REPEATS = 3  # a race may show in only some runs
MAX_TIMING_REPEATS, MAX_TIMING_SECONDS = 50, 0.1


def serve_requests() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing that a library prints is taken for a reply
    torch.set_num_threads(1)
    with suppress(EOFError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            signal.alarm(int(request.timeout) + 10)  # ends a hung check even if the parent has been killed
            verdict = handle_request(request)
            signal.alarm(0)
            print(json.dumps(verdict), file=replies, flush=True)


def handle_request(request: Request) -> Verdict:
    action, _, device, signature, candidates = request
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.empty_cache()
        if signature is None:
            torch.ones(1, device=device)
            return Verdict(PASSED, detail=get_fingerprint(device))
        if action == "compile":
            return _compile_candidates(signature, candidates, device)
        if candidates:
            return _check_candidate(signature, candidates[0], device)
        return _time_torch(signature, device)
    except Exception as error:
        detail = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if isinstance(error, OutOfResources | RejectedKernelError):
            return Verdict(UNSUPPORTED, detail=detail)
        return Verdict("crashed" if _is_context_lost(device) else UNAVAILABLE, detail=detail)


def _is_context_lost(device: torch.device) -> bool:
    """After a fault in a kernel, every CUDA call fails. After other errors, such as a failed allocation, none does."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def _compile_candidates(signature: Signature, candidates: tuple[Any, ...], device: torch.device) -> Verdict:
    if not TRITON.is_interpreted:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for candidate in candidates:
                for launcher in build_kernel(signature, candidate, device).launcher.launchers:
                    pool.submit(launcher.compile)
    return Verdict(PASSED)


def _check_candidate(signature: Signature, candidate: Any, device: torch.device) -> Verdict:
    def select_candidate(probe_signature: Signature, *_: Any) -> Any:
        if probe_signature.without_buckets() != signature.without_buckets():
            raise RuntimeError(f"the probe has the signature {probe_signature}, expected {signature}")
        return candidate

    with TRITON.override_selector(select_candidate), use_backend("triton"):
        for probe, expected, tolerance in build_accuracy_probes(signature, device):
            for _ in range(CHECK_REPEATS):
                with fill_empty_with_nan():  # so that an output that the kernel leaves unwritten shows
                    actual = probe()
                for name, reference in expected.items():
                    error = float((actual[name] - reference).norm() / reference.norm().clamp(min=1e-30))
                    if not error <= tolerance:
                        return Verdict("wrong", detail=f"{name} has relative error {error:.1e}, above {tolerance:.0e}")
        return Verdict(PASSED, _time_probe(build_timing_probe(signature, device), device))


def _time_torch(signature: Signature, device: torch.device) -> Verdict:
    probe, matmul = build_timing_probe(signature, device), torch.backends.cuda.matmul
    matmul.fp32_precision = "tf32" if getattr(signature, "allows_tf32", False) else "ieee"
    try:
        with use_backend("torch"):
            return Verdict(PASSED, _time_probe(probe, device))
    finally:
        matmul.fp32_precision = "ieee"  # building a probe with physics needs the accuracy of float32


def _time_probe(probe: Probe, device: torch.device) -> float:
    """The shortest wall time of a call, host time included. The minimum ignores other work on the card."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < MAX_TIMING_REPEATS and sum(times[1:]) < MAX_TIMING_SECONDS):
        start = time.perf_counter()
        probe()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
