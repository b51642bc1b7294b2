"""Selects the fastest kernel among those that have matched a float64 reference on the caller's own card."""

import atexit
import logging
import threading
import warnings

import torch

from fe_fast.kernels.candidates import Candidate, list_candidates

from ..core.signatures import Signature
from .check_process import CheckProcess
from .verdicts import PASSED, UNSUPPORTED, Verdict, VerdictFile, get_cache_directory

IDLE_TIMEOUT = 20.0  # seconds, after which the child process exits and frees its GPU memory
_TORCH = "torch"

logger = logging.getLogger("fe_fast")


class Tuner:
    def __init__(self, process: CheckProcess | None = None) -> None:
        self._process = process or CheckProcess()
        self._lock = threading.Lock()
        self._idle_timer: threading.Timer | None = None
        self._has_announced = False
        self._reported_failures: set[tuple[Signature, str]] = set()
        atexit.register(self._process.stop)

    def select_candidate(self, signature: Signature, device: torch.device, allows_torch: bool) -> Candidate | str:
        """The fastest candidate that passes, or the reason why the torch backend must run."""
        file = VerdictFile(signature, device)
        with self._lock, file.lock():
            try:
                verdicts = self._check_tiers(file, signature, device)
                passed = [candidate for candidate, verdict in verdicts.items() if verdict.status == PASSED]
                torch_verdict = self._time_torch(file, signature, device) if passed and allows_torch else None
            finally:
                self._restart_idle_timer()
        fastest = min(passed, key=lambda candidate: verdicts[candidate].seconds, default=None)
        failures = {candidate.name: verdict for candidate, verdict in verdicts.items() if verdict.status != PASSED}
        if fastest is None:
            if allows_torch:
                self._report_failures(signature, failures, "the torch backend")
            return f"no kernel passed its check on this card ({_describe_failures(failures)})"

        faults = {name: verdict for name, verdict in failures.items() if verdict.status != UNSUPPORTED}
        seconds = verdicts[fastest].seconds
        if torch_verdict is not None and torch_verdict.status == PASSED and torch_verdict.seconds < seconds:
            self._report_failures(signature, faults, "the torch backend")
            return f"torch was faster on this card: {1e3 * torch_verdict.seconds:.3g} against {1e3 * seconds:.3g} ms"
        self._report_failures(signature, faults, fastest.name)
        return fastest

    def _check_tiers(self, file: VerdictFile, signature: Signature, device: torch.device) -> dict[Candidate, Verdict]:
        """The verdicts of the candidates, up to the first tier in which one passes."""
        is_cuda = device.type == "cuda"
        multiprocessor_count = torch.cuda.get_device_properties(device).multi_processor_count if is_cuda else 1
        verdicts = {}
        for tier in list_candidates(signature, multiprocessor_count):
            unchecked = [candidate for candidate in tier if file.get_verdict(candidate.name) is None]
            if unchecked:
                self._announce_check()
                self._process.compile_candidates(signature, unchecked, device)
            for candidate in tier:
                verdict = file.get_verdict(candidate.name)
                if verdict is None:
                    verdict = self._process.check_candidate(signature, candidate, device)
                    file.add_verdict(candidate.name, verdict)
                verdicts[candidate] = verdict
            if any(verdict.status == PASSED for verdict in verdicts.values()):
                break
        return verdicts

    def _time_torch(self, file: VerdictFile, signature: Signature, device: torch.device) -> Verdict:
        verdict = file.get_verdict(_TORCH)
        if verdict is None:
            verdict = self._process.check_candidate(signature, None, device)
            file.add_verdict(_TORCH, verdict)
        return verdict

    def _announce_check(self) -> None:
        if not self._has_announced:
            self._has_announced = True
            logger.warning(
                "fe_fast is checking new kernels on this card; results are kept in %s", get_cache_directory()
            )

    def _report_failures(self, signature: Signature, failures: dict[str, Verdict], replacement: str) -> None:
        keys = {(signature.without_buckets(), name) for name in failures}
        if not keys <= self._reported_failures:
            self._reported_failures |= keys
            message = f"fe_fast runs {replacement}, since these kernels did not pass their check on this card"
            warnings.warn(f"{message}: {_describe_failures(failures)}", RuntimeWarning, stacklevel=2)

    def _restart_idle_timer(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._idle_timer = threading.Timer(IDLE_TIMEOUT, self._stop_process)
        self._idle_timer.daemon = True
        self._idle_timer.start()

    def _stop_process(self) -> None:
        with self._lock:
            self._process.stop()


def _describe_failures(failures: dict[str, Verdict]) -> str:
    return "; ".join(f"{name} {verdict.status}: {verdict.detail}" for name, verdict in failures.items())
