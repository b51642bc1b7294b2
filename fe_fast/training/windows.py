"""Stochastic training: each step predicts random windows, and updates the weights and the systems' coefficients.

Steps run in blocks. A block's batches are drawn together, and its losses are read together after its last step.
"""

from functools import partial
from math import isfinite

import torch
from torch import Tensor

from ..models.context_ode import ContextODE
from ..models.dynamics import Dynamics
from ..models.family import Family
from ..models.function_encoder import FunctionEncoder
from ..models.storage import add_prefix, select_prefixed
from . import soap
from .coefficients import SHRINKAGE_INTERVAL, CoefficientState, shrink_coefficients
from .graphs import GraphRecorder
from .objective import Objective, StepBatch, split_sums
from .ranks import Ranks
from .selection import Outcome, Review, Selection
from .state import Recorder, TrainingSettings, TrainingState
from .update import Parameters, Schedule, StepState, apply_gradients
from .validation import fit_systems

STEPS, LEARNING_RATE, WARM_UP_STEPS = 2500, 1e-2, 50
BLOCK_STEPS = SHRINKAGE_INTERVAL  # the shrinkage follows each block, when the host has waited for the device anyway
# The weight decay has a term in the squared and one in the cubed relative error. It is less beyond a number of rows.
SQUARE_WEIGHT_DECAY, CUBE_WEIGHT_DECAY, MAX_WEIGHT_DECAY, WEIGHT_DECAY_ROWS = 0.3, 2.4, 0.8, 10_000
CONTEXT_WEIGHT_DECAY = 0.01  # at least; without it, the one deep net diverges from some states between the data's
NOISE_RAMP_STEPS = 200
FULL_LENGTH_STEPS, MAX_LENGTH_FACTOR = 2500, 3
AVERAGE_DECAY = 0.98
REVIEW_COUNT, MAX_REVIEW_INTERVAL = 35, 200
CLEAN_REVIEW_COUNT = 8  # clean data is not overfitted, so reviews of its held-out blocks have little to select
MAX_CONSECUTIVE_FAILURES = 20  # steps with a non-finite loss or gradient


def get_length_factor(steps: int) -> float:
    """A short run needs a larger learning rate and more shrinkage to find the family's structure in time."""
    return min(max(FULL_LENGTH_STEPS / steps, 1) ** 0.5, MAX_LENGTH_FACTOR)


def _get_noise_ramp(index: int) -> float:
    """Scales the measures against noise, since the first errors are those of an untrained model."""
    return min(index / NOISE_RAMP_STEPS, 1) ** 2


class WindowTraining:
    """A `TrainingMethod` whose iteration is one SOAP step."""

    unit = "step"
    state: StepState
    snapshot: dict[str, Tensor]
    # The averages at the start of the block filter the starts of all its windows. One step's scatter would bias them.
    filter_parameters: Parameters

    def __init__(
        self,
        model: Dynamics,
        selection: Selection,
        settings: TrainingSettings,
        ranks: Ranks,
        state: TrainingState,
        has_callback: bool,
    ) -> None:
        self.model, self.selection, self.settings, self.ranks = model, selection, settings, ranks
        self.iteration_count = settings.steps
        self.failure_count = 0
        self.single_step_end = settings.steps if has_callback else 0  # before this index, each loss is read at once
        self.graph_recorder = GraphRecorder(model.net.weight.device)
        self.apply_gradients = self.graph_recorder.wrap_function(partial(apply_gradients, model))
        self.review: Review | None = None
        self.block: dict[int, tuple[StepBatch, Schedule]] = {}  # each step's batch and schedule
        self._restore_state(state)

    def run_iterations(self, index: int, recorder: Recorder) -> int:
        if self.review is None or self._is_review_due(index):
            outcome = self.ranks.run_on_main_rank(lambda: self._review(*self.state.average, index))
            self._apply_outcome(outcome, index)
            if self.settings.stops_early and self.selection.has_timed_out(outcome.review, index):
                self._commit_state(self.state, self.iteration_count, recorder)
                return self.iteration_count
        if index % BLOCK_STEPS == 0:
            self.filter_parameters = self.state.average
        if index not in self.block:
            self._draw_block(index, recorder.state.seed)

        end = self._find_next_check(index)
        state, loss_tensors = self.state, []
        for step in range(index, end):
            last_state = state
            state, loss = self._take_step(last_state, step)
            loss_tensors.append(loss)
        losses = torch.stack(loss_tensors).tolist()
        if not all(map(isfinite, losses)):
            return self._handle_failure(index, end, recorder)

        self.failure_count = 0
        for loss_value in losses[:-1]:
            recorder.record_loss(loss_value)
        self._commit_state(last_state, end - 1, recorder)
        recorder.record_loss(losses[-1])
        self.state = self._shrink_coefficients(state, end - 1) if end % BLOCK_STEPS == 0 else state
        if end == self.iteration_count:
            self._commit_state(self.state, end, recorder)
        return end

    def get_result(self, state: TrainingState) -> dict[str, Tensor]:
        """The last weights, unless an earlier model was better on the validation data."""
        if state.position == 0:
            return state.snapshot
        self._restore_state(state)
        outcome = self._review(*self.state.get_parameters(), state.position)
        return self.selection.complete_model(
            outcome.state_dict if outcome.is_best else state.snapshot, state.loss_count
        )

    def _find_next_check(self, index: int) -> int:
        """The end of the steps that run before their losses are read."""
        end = index + 1
        while self.single_step_end < end < self.iteration_count and end in self.block and not self._is_review_due(end):
            end += 1
        return end

    def _take_step(self, state: StepState, index: int) -> tuple[StepState, Tensor]:
        """The next state and the loss. It leaves the model with the weights that gave the loss."""
        batch, schedule = self.block[index]
        self.model.net.weight.data.copy_(state.weight)
        sums = self.ranks.all_reduce(self.compute_gradients(batch, state.coefficients.coefficients))
        if soap.is_eigenbasis_step(index, self.objective.averaging):
            _, gradient, _ = split_sums(sums, *state.get_parameters())
            optimizer = soap.update_eigenbases(
                self.model.net.architecture, gradient, state.optimizer, schedule.step_sizes
            )
            state = state._replace(optimizer=optimizer)
        return self.apply_gradients(state, sums, schedule)

    def _handle_failure(self, index: int, end: int, recorder: Recorder) -> int:
        """For a non-finite loss among these steps. Returns the index to continue at."""
        if end > index + 1:  # repeat them one at a time, to keep those before the failure
            self.single_step_end = end
            return index
        self.failure_count += 1
        if self.failure_count == MAX_CONSECUTIVE_FAILURES or end == self.iteration_count:
            raise FloatingPointError(f"the loss is not finite at step {index}; the model keeps its last good weights")
        self._restore_state(recorder.state)
        recorder.discard_losses()
        return end

    def _draw_block(self, index: int, seed: int) -> None:
        """Always the whole block, so that a resumed run rounds as an uninterrupted one does."""
        start = index - index % BLOCK_STEPS
        steps = range(start, min(start + BLOCK_STEPS, self.iteration_count))
        self.model.net.weight.data.copy_(self.filter_parameters.weight)
        seeds = range(seed + steps.start, seed + steps.stop)
        batches = self.objective.draw_batches(seeds, self.filter_parameters.coefficients, _get_noise_ramp(start))
        self.block = dict(zip(steps, zip(batches, self.list_schedules(steps), strict=True), strict=True))

    def _get_learning_rate(self, index: int) -> float:
        warm_up = min((index + 1) / min(WARM_UP_STEPS, self.iteration_count / 10), 1)
        assert self.review is not None
        step_limit = self.selection.get_step_limit(self.review) if self.settings.stops_early else self.iteration_count
        return self.settings.learning_rate * warm_up * max(1 - index / step_limit, 0)

    def list_schedules(self, steps: range) -> list[Schedule]:
        rows = []
        for index in steps:
            learning_rate = self._get_learning_rate(index)
            weight_factor = 1 - min(learning_rate * self._get_weight_decay(index), 0.1)
            step_sizes = soap.get_step_sizes(index, self.objective.averaging, learning_rate, weight_factor)
            rows.append([*step_sizes, max(1 - AVERAGE_DECAY, 8 / (index + 8))])
        table = self.state.weight.new_tensor(rows)
        return list(map(Schedule, table[:, :-1], table[:, 0], table[:, -1]))

    def _get_weight_decay(self, index: int) -> float:
        assert self.review is not None
        error = float(self.review.relative_error)
        weight_decay = SQUARE_WEIGHT_DECAY * error**2
        if isinstance(self.model, FunctionEncoder):  # a single net has no coefficients to make up for small weights
            weight_decay += CUBE_WEIGHT_DECAY * _get_noise_ramp(index) * error**3
        weight_decay = min(weight_decay, MAX_WEIGHT_DECAY)
        if isinstance(self.model, ContextODE):
            weight_decay = max(weight_decay, CONTEXT_WEIGHT_DECAY)
        return weight_decay * min(WEIGHT_DECAY_ROWS / len(self.selection.full_sampler.systems), 1)

    def _shrink_coefficients(self, state: StepState, index: int) -> StepState:
        if not isinstance(self.model, Family):
            return state
        rates = self._get_learning_rate(index), get_length_factor(self.iteration_count)
        return state._replace(coefficients=shrink_coefficients(state.coefficients, *rates))

    def _is_review_due(self, index: int) -> bool:
        """They are more frequent at first, while the model changes quickly."""
        assert self.review is not None
        interval = min(self.iteration_count // REVIEW_COUNT, MAX_REVIEW_INTERVAL)
        if self.review.is_clean() and not self.selection.has_own_validation():
            interval = interval * REVIEW_COUNT // CLEAN_REVIEW_COUNT
        interval = max(interval // BLOCK_STEPS, 1) * BLOCK_STEPS
        is_power_of_two = index & (index - 1) == 0
        is_due = index % interval == 0 or (is_power_of_two and index < interval)
        return is_due and index != self.reviewed_index

    def _review(self, weight: Tensor, coefficients: Tensor, position: int) -> Outcome:
        self.selection.candidate.calibration.load_state_dict(self.model.calibration.state_dict())
        return self.selection.review_weights(weight, coefficients, position, self.review)

    def _apply_outcome(self, outcome: Outcome, index: int) -> None:
        """The model in training takes the calibration, so that a copy of it is complete at any step."""
        self.review, self.reviewed_index = outcome.review, index
        if outcome.is_best:
            self.snapshot = outcome.state_dict
        self.calibration = {name: tensor for name, tensor in outcome.state_dict.items() if name != "net.weight"}
        self.model.load_state_dict(self.calibration, strict=False)
        sampler = self.selection.get_sampler(self.review)
        self.objective, self.block = Objective(self.model, sampler, self.review, self.settings, self.ranks), {}
        self.compute_gradients = self.graph_recorder.wrap_function(self.objective.compute_gradients)

    def _commit_state(self, state: StepState, position: int, recorder: Recorder) -> None:
        assert self.review is not None
        parts = {
            "soap.": soap.name_tensors(self.model.net.architecture, state.optimizer),
            "coefficients.": state.coefficients._asdict(),
            "average.": state.average._asdict(),
            "filter.": self.filter_parameters._asdict(),
            "review.": self.review._asdict(),
            "model.": self.calibration,
        }
        tensors = {name: value for prefix, part in parts.items() for name, value in add_prefix(part, prefix).items()}
        recorder.commit_state(weight=state.weight, position=position, method_state=tensors, snapshot=self.snapshot)

    def _restore_state(self, state: TrainingState) -> None:
        model = self.model

        def select_tensors(prefix: str) -> dict[str, Tensor]:
            tensors = select_prefixed(state.method_state, prefix)
            return {name: tensor.to(model.net.weight) for name, tensor in tensors.items()}

        model.net.weight.data.copy_(state.weight)
        self.snapshot = state.snapshot
        optimizer = soap.restore_state(model.net.architecture, state.weight, select_tensors("soap."))
        if "average.weight" in state.method_state:
            coefficient_state = CoefficientState(**select_tensors("coefficients."))
            average = Parameters(**select_tensors("average."))
            review = Review(**select_prefixed(state.method_state, "review."))
            # A committed state has had its review.
            self._apply_outcome(Outcome(review, select_prefixed(state.method_state, "model."), False), state.position)
        else:
            data = self.selection.full_sampler.data
            coefficients = model.get_mean_coefficients().expand(len(data.system_sizes), -1, -1).clone()
            if model.calibration.is_trained:
                coefficients = fit_systems(model, data).clone()
            zeros = torch.zeros_like(coefficients), coefficients.new_zeros(())
            coefficient_state = CoefficientState(coefficients, *zeros)
            average, self.review = Parameters(state.weight, coefficients), None
        self.state = StepState(state.weight, optimizer, coefficient_state, average)
        # An earlier release's checkpoint has no "filter." entries.
        self.filter_parameters = self.state.average._replace(**select_tensors("filter."))
