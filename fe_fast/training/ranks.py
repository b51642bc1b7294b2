"""The processes of a `torchrun` job. Without one, there is a single rank and the collectives do nothing."""

import atexit
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

Result = TypeVar("Result")


class Ranks:
    def __init__(self) -> None:
        self.rank, self.world_size = 0, 1
        if not distributed.is_available():
            return
        is_distributed_job = distributed.is_torchelastic_launched() and os.environ["WORLD_SIZE"] != "1"
        if is_distributed_job and not distributed.is_initialized():
            has_nccl = distributed.is_nccl_available() and torch.cuda.is_available()
            distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
            atexit.register(_destroy_process_group)
        if distributed.is_initialized():
            self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()

    def all_gather(self, value: Any) -> list[Any]:
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the ranks, in place."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def run_on_main_rank(self, function: Callable[[], Result]) -> Result:
        """Calls `function` on rank 0. Every rank gets its result, or raises its `OSError` or `ValueError`."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = function()
            except (OSError, ValueError) as error:
                outcome = error
        outcome = self.all_gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
