"""Caches the result of a trace until the traced modules change."""

from collections.abc import Callable

from torch import nn
from torch.autograd.graph import disable_saved_tensors_hooks

from .match import Match
from .reachability import take_snapshot
from .snapshot import Snapshot
from .tracer import UnsupportedModel

# A trace costs about as much as this many unfused calls.
CALLS_PER_TRACE = 50
BACKOFF_FACTOR = 4
MAX_BACKOFF_CALLS = 100 * CALLS_PER_TRACE


class TraceCache:
    """Modules that change frequently are retraced with exponential backoff, and run unfused in between."""

    def __init__(self, method_name: str = "forward") -> None:
        self.last_match: Match | None = None
        self._method_name = method_name
        self._snapshot: Snapshot | None = None
        self._calls_since_trace = 0
        self._backoff_calls = 0
        self._was_uncacheable = False  # whether any trace had side effects or had no snapshot

    def get_match(self, modules: list[nn.Module], trace: Callable[[], Match]) -> Match | None:
        """Returns the match, calling `trace` if `modules` changed. None means that this call must run unfused."""
        self._calls_since_trace += 1
        # torch.utils.checkpoint repeats a call, which must then save the same tensors. So under its hooks, the result
        # cannot depend on the backoff.
        if self._was_uncacheable and _has_saved_tensor_hooks():
            return None
        if self._snapshot is not None and self._snapshot.is_current():
            return self.last_match
        if self._calls_since_trace < self._backoff_calls and not _has_saved_tensor_hooks():
            return None

        is_retrace = self._snapshot is not None or self._was_uncacheable
        if is_retrace and self._calls_since_trace < CALLS_PER_TRACE + self._backoff_calls:
            # The previous trace was invalidated before its cost was amortized.
            self._backoff_calls = min(BACKOFF_FACTOR * self._backoff_calls + 1, MAX_BACKOFF_CALLS)
        else:
            self._backoff_calls = 0
        self._calls_since_trace = 0
        self._snapshot = None
        self.last_match = None

        try:
            snapshot = take_snapshot(modules, self._method_name)
        except UnsupportedModel:
            self._was_uncacheable = True
            return None
        try:
            self.last_match = trace_without_side_effects(snapshot, trace)
            self._was_uncacheable |= self.last_match is None
        except UnsupportedModel:
            self.last_match = None
        self._snapshot = snapshot
        return self.last_match


def trace_without_side_effects(snapshot: Snapshot, trace: Callable[[], Match]) -> Match | None:
    """Calls `trace`, and reverts what it changed. Returns None if it changed anything, as a fused op would not."""
    try:
        match = trace()
    finally:
        has_side_effects = not snapshot.is_current()
        if has_side_effects:
            snapshot.revert()
    return None if has_side_effects else match


def _has_saved_tensor_hooks() -> bool:
    try:
        with disable_saved_tensors_hooks("saved tensor hooks are active"):
            return False
    except RuntimeError:
        return True
