"""The state of training, and the interface between the loop and a training method."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn


class TrainingSettings(NamedTuple):
    """The arguments of `train`, with their defaults filled in."""

    loss: str
    steps: int
    learning_rate: float
    group_size: int | None
    continuity_term: float
    stops_early: bool


class TrainingState(NamedTuple):
    """All that is needed to resume. It is replaced whole and never written to, so Ctrl-C cannot damage it."""

    weight: Tensor  # the last weights that gave a finite loss
    position: int  # the iteration to resume at
    loss_count: int  # losses recorded before that iteration
    method_state: dict[str, Tensor]
    snapshot: dict[str, Tensor]  # the `state_dict` of the best complete model so far
    seed: int


class Recorder(Protocol):
    """What a method reports its progress to."""

    state: TrainingState

    def commit_state(self, **changes: Any) -> None:
        """Replaces these fields of `state`."""

    def record_loss(self, loss: float) -> None: ...

    def discard_losses(self) -> None: ...


class TrainingMethod(Protocol):
    iteration_count: int
    unit: str  # of the progress bar

    def run_iterations(self, index: int, recorder: Recorder) -> int:
        """Runs one or more from `index` on, and returns the next index. `iteration_count` ends training."""

    def get_result(self, state: TrainingState) -> dict[str, Tensor]:
        """The final `state_dict`, after the last iteration, an error or Ctrl-C. It uses no other rank."""


def copy_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """On the CPU, so that it can be sent to other ranks."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
