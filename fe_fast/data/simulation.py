"""Makes recordings from known dynamics."""

from collections.abc import Callable

from torch import Tensor

from ..backends.selection import use_backend
from ..ops.rollout import rollout

Dynamics = Callable[[Tensor], Tensor]


def simulate(dynamics: Dynamics, x0: Tensor, times: Tensor, substeps: int = 1) -> Tensor:
    """The states at `times`, `[..., T, d]`, by RK4."""
    with use_backend("torch"):
        return rollout(dynamics, x0, times, substeps=substeps)
