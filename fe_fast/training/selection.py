"""Reviews training at intervals: calibrates the averaged weights, keeps the best model, and decides when to stop."""

from copy import deepcopy
from math import ceil, inf
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.trajectories import Trajectories
from ..models.dynamics import Dynamics
from ..models.function_encoder import FunctionEncoder
from .calibration import FitQuality, calibrate_model
from .intervals import calibrate_intervals
from .sampler import Sampler
from .state import copy_state_dict
from .validation import Validation

# Training stops when the best validation loss is older than this fraction of the steps, and than it took to reach.
TIMEOUT_FRACTION = 0.2
# The loss on held-out blocks is noisy, so later weights are preferred unless theirs is higher than the best by this
# fraction, times the relative error.
LOSS_TOLERANCE = 0.05
# Training is shortened while the relative error is large, and is most of what it was at an early fraction of the steps.
# More steps would fit the training systems' details, which helps on their held-out blocks and harms new systems.
PLATEAU_RELATIVE_ERROR, PLATEAU_ERROR_RATIO, PLATEAU_START_FRACTION = 0.35, 0.7, 0.06
SHORT_FRACTION, SHORT_ROWS = 0.25, 15_000  # of the steps; it grows with the square root of any more rows
# Blocks held out of the training data rejoin it once they show that there is little noise to overfit: when the
# validation loss of the weights at this fraction of the steps is well below that at half as many.
RELEASE_FRACTION, RELEASE_LOSS_RATIO = 0.4, 0.85
CLEAN_RELATIVE_ERROR = 0.02


class Review(NamedTuple):
    """Tensors on the CPU, so that a checkpoint can hold them."""

    relative_error: Tensor
    variance: Tensor  # [d]
    best_loss: Tensor  # on the validation data; infinite without any
    best_position: Tensor
    early_loss: Tensor  # the best at half of `RELEASE_FRACTION`
    uses_all_data: Tensor
    early_error: Tensor = torch.tensor(inf, device="cpu")  # the relative error at `PLATEAU_START_FRACTION`

    def is_clean(self) -> bool:
        """Whether the errors are small enough to be the model's own, rather than noise."""
        return bool(self.relative_error < CLEAN_RELATIVE_ERROR)


class Outcome(NamedTuple):
    review: Review
    state_dict: dict[str, Tensor]
    is_best: bool


class Selection:
    def __init__(
        self,
        model: Dynamics,
        data: Trajectories,
        training_data: Trajectories,
        validation: Validation | None,
        steps: int,
    ) -> None:
        """`training_data` is `data`, without any blocks that `validation` holds."""
        self.candidate, self.validation, self.steps = deepcopy(model).requires_grad_(False), validation, steps
        self.full_sampler = Sampler(model, data)
        self.has_held_blocks = training_data is not data
        # Enables the loss tolerance and the shortening. A single net learns more slowly, and gains from neither.
        self.is_encoder_with_holdout = self.has_held_blocks and isinstance(model, FunctionEncoder)
        self.partial_sampler = Sampler(model, training_data) if self.has_held_blocks else self.full_sampler

    def get_sampler(self, review: Review) -> Sampler:
        return self.full_sampler if review.uses_all_data else self.partial_sampler

    def has_own_validation(self) -> bool:
        """Whether the user gave validation data."""
        return self.validation is not None and not self.has_held_blocks

    def review_weights(self, weight: Tensor, coefficients: Tensor, position: int, previous: Review | None) -> Outcome:
        self.candidate.net.weight.data.copy_(weight)
        self.candidate.calibration.is_trained |= position > 0
        quality = calibrate_model(self.candidate, self.full_sampler, coefficients)
        review = _start_review(quality) if previous is None else previous._replace(**quality._asdict())
        if position <= PLATEAU_START_FRACTION * self.steps:
            review = review._replace(early_error=review.relative_error)
        is_best = True
        if self.validation is not None and not review.uses_all_data:
            loss = self.validation.compute_loss(self.candidate, coefficients)
            tolerance = LOSS_TOLERANCE * float(review.relative_error) if self.is_encoder_with_holdout else 0
            is_best = loss <= (1 + tolerance) * float(review.best_loss) or not self.candidate.calibration.is_trained
            if is_best and self.candidate.calibration.is_trained:
                review = review._replace(best_loss=review.best_loss.clamp(max=loss), best_position=_to_tensor(position))
            if position <= RELEASE_FRACTION / 2 * self.steps:
                review = review._replace(early_loss=review.best_loss)
            elif self.has_held_blocks and position <= (RELEASE_FRACTION + 0.1) * self.steps:
                is_improving = (
                    position >= RELEASE_FRACTION * self.steps and loss < RELEASE_LOSS_RATIO * review.early_loss
                )
                review = review._replace(uses_all_data=torch.tensor(bool(is_improving) or review.is_clean()))
        return Outcome(review, copy_state_dict(self.candidate), is_best)

    def complete_model(self, state_dict: dict[str, Tensor], loss_count: int) -> dict[str, Tensor]:
        """Adds the calibration that is too slow for each review."""
        model = self.candidate
        model.load_state_dict(state_dict)
        model.calibration.interval_fit = calibrate_intervals(model, self.full_sampler.data, loss_count)
        return copy_state_dict(model)

    def get_step_limit(self, review: Review) -> int:
        """The step at which the learning rate reaches 0, if training may stop early."""
        threshold = max(PLATEAU_RELATIVE_ERROR, PLATEAU_ERROR_RATIO * float(review.early_error))
        if not self.is_encoder_with_holdout or review.relative_error < threshold:
            return self.steps
        row_factor = max(len(self.full_sampler.systems) / SHORT_ROWS, 1) ** 0.5
        return ceil(min(SHORT_FRACTION * row_factor, 1) * self.steps)

    def has_timed_out(self, review: Review, position: int) -> bool:
        if position >= self.get_step_limit(review):
            return True
        if review.uses_all_data or review.best_loss == inf:
            return False
        best_position = int(review.best_position)
        return position - best_position > max(TIMEOUT_FRACTION * self.steps, best_position)


def _start_review(quality: FitQuality) -> Review:
    return Review(*quality, _to_tensor(inf), _to_tensor(0), _to_tensor(inf), torch.tensor(False))


def _to_tensor(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)
