"""The training loop, for every method. It owns the state, the losses, the checkpoint and the progress bar."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from ..models.dynamics import Dynamics
from ..models.storage import FilePath
from .checkpoint import StartingPoint, save_checkpoint
from .state import TrainingMethod, TrainingState, copy_state_dict

CHECKPOINT_INTERVAL = 10  # seconds


class TrainingLoop:
    """Creating it loads the starting point into the model."""

    def __init__(
        self,
        model: Dynamics,
        start: StartingPoint,
        identity: dict[str, Any],
        checkpoint: FilePath | None,
        callback: Callable[[int, float], object] | None,
    ) -> None:
        self._model, self._checkpoint, self._callback = model, checkpoint, callback
        self._identity = identity | {"initial_weights": start.initial_weights}
        self._last_save_time = -float("inf")
        self._progress_bar: Any = tqdm(disable=True)  # until `run`
        model.load_state_dict(start.state.snapshot)
        weight = start.state.weight.to(model.net.weight)
        self.state: TrainingState = start.state._replace(weight=weight, snapshot=copy_state_dict(model))
        self.losses: list[float] = start.losses

    def run(self, method: TrainingMethod, shows_progress: bool) -> None:
        """However it ends, the model is complete, and has the best weights so far."""
        self._save_checkpoint(self.state.snapshot)  # so that a path that cannot be written fails now
        self._progress_bar = tqdm(
            total=method.iteration_count,
            initial=self.state.position,
            unit=method.unit,
            desc="Training",
            disable=not shows_progress,
        )
        try:
            index = self.state.position
            while index < method.iteration_count:
                index = method.run_iterations(index, self)
        finally:
            with _defer_interrupt():
                self._finish(method)

    def _finish(self, method: TrainingMethod) -> None:
        result = self.state.snapshot
        try:
            result = method.get_result(self.state)
        finally:
            self._model.load_state_dict(result)
            self._model.net.weight.grad = None
            self.discard_losses()
            self._save_checkpoint(result)
            self._update_progress_bar()
            self._progress_bar.close()

    def commit_state(self, **changes: Any) -> None:
        self.state = self.state._replace(loss_count=len(self.losses), **changes)
        if time.monotonic() - self._last_save_time > CHECKPOINT_INTERVAL:
            self._save_checkpoint(self.state.snapshot)

    def record_loss(self, loss: float) -> None:
        self.losses.append(loss)
        self._progress_bar.set_postfix_str(f"loss {loss:.2e}", refresh=False)
        self._update_progress_bar()
        if self._callback:
            self._callback(len(self.losses), loss)

    def discard_losses(self) -> None:
        """Drops the losses recorded since the last committed state."""
        del self.losses[self.state.loss_count :]

    def _update_progress_bar(self) -> None:
        self._progress_bar.update(self.state.position - self._progress_bar.n)

    def _save_checkpoint(self, model_tensors: dict[str, Tensor]) -> None:
        self._last_save_time = time.monotonic()
        if self._checkpoint is not None:
            model_file = self._model.to_model_file()._replace(tensors=model_tensors)
            save_checkpoint(self._checkpoint, model_file, self.state, self.losses, self._identity)


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Ctrl-C takes effect after the block. Only the main thread receives it."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received = []
    previous_handler = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if received:
            signal.raise_signal(signal.SIGINT)
