"""Full-batch multiple shooting for one system: Adam, then L-BFGS on ever longer groups."""

from copy import deepcopy
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from ..data.trajectories import Trajectories, accumulate_times
from ..models.dynamics import Dynamics
from ..ops.rollout import MAX_STEPS
from ..ops.shooting import multiple_shoot
from .selection import Review, Selection
from .state import Recorder, TrainingSettings, TrainingState

STEPS, LEARNING_RATE = 300, 1e-2
LBFGS_OPTIONS: dict[str, Any] = {
    "tolerance_grad": 0,
    "tolerance_change": 1e-12,
    "history_size": 30,
    "line_search_fn": "strong_wolfe",
}
GROUP_GROWTH = 3
# A stage is reverted, and training ends, if it multiplies the loss of the previous group size by more than this. That
# happens once groups are longer than the system's prediction horizon.
MAX_LOSS_RATIO, NEGLIGIBLE_LOSS = 2, 1e-6
# The objective where the loss is not finite: above any logarithm, and finite, so that a line search can backtrack.
FAILURE_OBJECTIVE = 1e3
MAX_UNDIVIDED_STEPS = 50  # too few to hold any out
VALIDATION_INTERVAL, SNAPSHOT_INTERVAL = 10, 100  # improvements of the loss, with and without validation data


def suits_full_batch(model: Dynamics, data: Trajectories) -> bool:
    """This method fits every detail, which is right unless there is noise, and enough data to tell it from the signal.

    Differences of higher order shrink for a smooth recording, and grow for noise.
    """
    is_step = data.dt > 0
    has_four_steps = is_step.unfold(0, 4, 1).all(-1)[:-1] if is_step.sum() > MAX_UNDIVIDED_STEPS else is_step[:0]
    if not has_four_steps.any():
        return True
    rates = model.scaling.unwrap_angles(data.states).diff(dim=0) / data.dt[:-1, None]
    second, fourth = rates.diff(dim=0)[:-2][has_four_steps], rates.diff(n=3, dim=0)[has_four_steps]
    rounding = 1e-3 * rates[:-3][has_four_steps].abs().median(0).values
    return bool((fourth.abs().median(0).values <= second.abs().median(0).values + rounding).all())


class GroupTraining:
    """A `TrainingMethod` whose iteration is one stage: a whole optimisation at one group size."""

    unit = "stage"

    def __init__(self, model: Dynamics, selection: Selection, settings: TrainingSettings) -> None:
        self.model, self.selection, self.settings = model, selection, settings
        data = selection.full_sampler.data
        self.coefficients = model.get_mean_coefficients().detach().expand(len(data.system_sizes), -1, -1)
        # The optimisers move a copy, and `model` gets the best weights. Line searches stall in float32's rounding.
        self.trial_model = deepcopy(model).double() if data.states.is_cpu else deepcopy(model)
        ends = data.get_segment_lengths().to(data.dt.device).cumsum(0) - 1
        states, dt, controls = data.gather_windows(data.get_segment_bounds()[0][ends], ends)
        weight = self.trial_model.net.weight
        self.states, self.times = model.scaling.unwrap_angles(states.to(weight)), accumulate_times(dt)
        self.controls = None if controls is None else controls.to(weight)
        self.point_mask = torch.nn.functional.pad(dt > 0, (1, 0), value=True)
        max_size = states.shape[-2]
        self.group_sizes = (
            _list_group_sizes(max_size) if settings.group_size is None else [min(settings.group_size, max_size)]
        )
        self.iteration_count = len(self.group_sizes)
        self.best_loss = inf

    def run_iterations(self, index: int, recorder: Recorder) -> int:
        weight, initial_state = self.trial_model.net.weight, recorder.state
        weight.data.copy_(initial_state.weight)
        previous_size = self.group_sizes[max(index - 1, 0)]
        max_loss = MAX_LOSS_RATIO * self._compute_loss(previous_size).item() + NEGLIGIBLE_LOSS

        self.best_loss = inf
        closure = partial(self._evaluate_objective, index, recorder)
        if index == 0:
            adam = torch.optim.Adam([weight], self.settings.learning_rate)
            for _ in range(self.settings.steps):
                adam.step(closure)
            weight.data.copy_(recorder.state.weight)
        torch.optim.LBFGS([weight], max_iter=self.settings.steps, **LBFGS_OPTIONS).step(closure)
        if index == 0 and self.best_loss == inf:
            raise FloatingPointError("the loss is not finite at the start; the model keeps its weights")

        weight.data.copy_(recorder.state.weight)
        if self._compute_loss(previous_size) > max_loss:
            recorder.commit_state(weight=initial_state.weight, position=self.iteration_count)
        else:
            recorder.commit_state(position=index + 1)
        recorder.commit_state(**self._review(recorder.state))
        has_improved = recorder.state.snapshot is not initial_state.snapshot
        if not has_improved and self.settings.stops_early:
            recorder.commit_state(position=self.iteration_count)
        return recorder.state.position

    def get_result(self, state: TrainingState) -> dict[str, Tensor]:
        if not state.loss_count:
            return state.snapshot
        return self.selection.complete_model(self._review(state).get("snapshot", state.snapshot), state.loss_count)

    def _review(self, state: TrainingState) -> dict[str, Any]:
        """The changes to `state`."""
        previous = Review(**state.method_state) if state.method_state else None
        review, state_dict, is_best = self.selection.review_weights(state.weight, self.coefficients, 1, previous)
        return {"method_state": review._asdict()} | ({"snapshot": state_dict} if is_best else {})

    def _compute_loss(self, group_size: int) -> Tensor:
        """The mean squared error."""
        model = self.trial_model
        loss, _ = multiple_shoot(
            model.net,
            self.states,
            self.times,
            group_size,
            self.settings.continuity_term,
            coefficients=model.get_output_gain()[None, :, None],
            controls=self.controls,
            weights=self.point_mask,
            **model.get_solver_options({"max_steps": MAX_STEPS}),
        )
        return loss / self.states.numel()

    def _evaluate_objective(self, stage: int, recorder: Recorder) -> float:
        """Returns the loss's logarithm and sets its gradient. Commits the weights if they are the best so far."""
        weight = self.trial_model.net.weight
        loss = self._compute_loss(self.group_sizes[stage])
        objective = (loss + torch.finfo(loss.dtype).tiny).log()
        (weight.grad,) = torch.autograd.grad(objective, weight)
        if not (objective + weight.grad.sum()).isfinite():
            weight.grad.zero_()
            return FAILURE_OBJECTIVE
        loss_value = loss.item()
        if loss_value < self.best_loss:
            self.best_loss = loss_value
            self.model.net.weight.data.copy_(weight)
            self.model.calibration.is_trained = True
            recorder.record_loss(loss_value)
            recorder.commit_state(weight=self.model.net.weight.detach().clone(), position=stage)
            interval = VALIDATION_INTERVAL if self.selection.validation else SNAPSHOT_INTERVAL
            if recorder.state.loss_count % interval == 1:
                recorder.commit_state(**self._review(recorder.state))
        return objective.item()


def _list_group_sizes(max_size: int) -> list[int]:
    """2, 3, 9, 27, ... up to `max_size`."""
    sizes = [2]
    while sizes[-1] < max_size:
        sizes.append(min(GROUP_GROWTH ** len(sizes), max_size))
    return sizes
