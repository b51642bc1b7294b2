"""One call of a model beside its JAX peer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..cases import Workload
from ..peers import compute_relative_error
from ..timing import time_interleaved


class Baseline(NamedTuple):
    """Another call of fe_fast, against which the cost is also stated."""

    name: str
    run: Callable[[], Any]


@dataclass(frozen=True)
class Comparison:
    """`run` and `run_peer` do the timed work once, and return a tuple of arrays. `run_peer` waits for its result.

    Attributes:
        tolerance: Of the relative error between their outputs, in the 2-norm.
        check_calls: Each is called this many times, and the last outputs are compared. For calls that carry state.
        goal: The target speed-up over the peer.
    """

    name: str
    run: Workload
    run_peer: Workload
    tolerance: float = 1e-4
    check_calls: int = 1
    goal: float = 2
    baseline: Baseline | None = None


def time_comparison(comparison: Comparison, rounds: int) -> dict[str, Any]:
    """Checks that both sides agree, then times them. Times are in seconds."""
    for _ in range(comparison.check_calls):
        outputs, peer_outputs = comparison.run(), comparison.run_peer()
    error = compute_relative_error(outputs, peer_outputs, first_layer_only=False)
    if not error <= comparison.tolerance:
        raise SystemExit(f"{comparison.name}: expected a relative error of at most {comparison.tolerance}, got {error}")

    row: dict[str, Any] = {"case": comparison.name, "goal": comparison.goal, "relative_error": error}
    functions = {"fe_fast": comparison.run, "peer": comparison.run_peer}
    if comparison.baseline:
        row["baseline"] = comparison.baseline.name
        functions["baseline"] = comparison.baseline.run
    for name, timing in time_interleaved(functions, max(rounds, 2)).items():
        row |= {f"{name}_{field}": seconds for field, seconds in timing._asdict().items()}
    return row
