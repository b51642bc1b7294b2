"""Consecutive steps of default training on Van der Pol runs, between two reviews. Both sides do all their work."""

from collections.abc import Iterator

import torch
from torch import Tensor

import fe_fast
from fe_fast.training import soap, windows
from fe_fast.training.checkpoint import start_afresh
from fe_fast.training.loop import TrainingLoop
from fe_fast.training.ranks import Ranks
from fe_fast.training.selection import Selection
from fe_fast.training.state import TrainingSettings

from .comparison import Comparison
from .jax_training import build_training_workload
from .trained import get_model, simulate_van_der_pol, train_van_der_pol

SYSTEM_COUNT, RUN_COUNT, POINT_COUNT = 64, 4, 100
# One period of the eigenbases' update, which comes after the compared losses.
FIRST_STEP, STEP_COUNT = 510, soap.SMALL_BATCH_AVERAGING.eigenbasis_interval
COMPARED_STEP_COUNT = 12  # training amplifies rounding errors, so later losses differ
LEARNING_RATE = 1e-3  # as near the end of a run


class _Steps(windows.WindowTraining):
    def _is_review_due(self, index: int) -> bool:
        return False


def build_comparisons(device: str) -> Iterator[Comparison]:
    model = get_model(train_van_der_pol, device).requires_grad_()
    method, loop = _start_training(model)

    def run_steps(start: int, stop: int) -> None:
        with torch.enable_grad():
            while start < stop:
                start = method.run_iterations(start, loop)

    run_steps(0, FIRST_STEP)
    if not method.objective.is_clean:
        raise SystemExit("fit: the peer is for clean data, and the model's errors are too large to count as that")
    steps, initial_state = range(FIRST_STEP, FIRST_STEP + STEP_COUNT), method.state

    def run() -> tuple[Tensor]:
        method.state = initial_state
        loop.losses.clear()
        run_steps(steps.start, steps.stop)
        return (torch.tensor(loop.losses[:COMPARED_STEP_COUNT]),)

    run_peer = build_training_workload(method, steps, loop.state.seed, COMPARED_STEP_COUNT)
    yield Comparison(f"fit, {STEP_COUNT} steps", run, run_peer, tolerance=2e-3)


def _start_training(model: fe_fast.FunctionEncoder) -> tuple[_Steps, TrainingLoop]:
    states, times = simulate_van_der_pol(SYSTEM_COUNT, RUN_COUNT * POINT_COUNT)
    with torch.no_grad():
        runs = states.unflatten(1, (RUN_COUNT, POINT_COUNT))
        data = model.scale_trajectories(model.read_trajectories(runs, times[:POINT_COUNT], None))
        selection = Selection(model, data, data, None, windows.STEPS)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        loop = TrainingLoop(model, start_afresh(model), {}, None, None)
    settings = TrainingSettings("integral", windows.STEPS, LEARNING_RATE, None, 0, False)
    return _Steps(model, selection, settings, Ranks(), loop.state, has_callback=False), loop
