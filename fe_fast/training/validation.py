"""Scores a model on data that training does not fit."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.trajectories import Trajectories
from ..models.dynamics import Dynamics
from ..models.estimation import estimate_coefficients
from ..models.family import Family
from ..models.prediction_error import limit_errors
from .sampler import Sampler

WINDOW_COUNT, WINDOW_STEPS = 256, 12
# One block in every so many is held out. A block lasts two time scales if the data is long enough.
BLOCKS_PER_GROUP, BLOCK_DURATION, MIN_BLOCK_ROWS, MIN_GROUP_COUNT = 8, 2, 6, 4
MIN_BLOCKS_PER_SYSTEM = 3
# Coefficients for the user's validation data are fitted to this much of it.
MAX_SYSTEMS, MAX_FITTED_ROWS = 16, 256


class Validation(NamedTuple):
    sampler: Sampler
    fitted: Trajectories | None  # to fit its systems' coefficients to; None if they are the training systems

    @torch.no_grad()
    def compute_loss(self, model: Dynamics, training_coefficients: Tensor) -> float:
        """The mean over windows of their RMS error."""
        coefficients = training_coefficients if self.fitted is None else fit_systems(model, self.fitted)
        errors = self.sampler.compute_errors(
            model, self.sampler.draw_batch(0, WINDOW_COUNT, WINDOW_STEPS), coefficients
        )
        return float(limit_errors(errors).square().mean((1, 2)).sqrt().mean())


@torch.no_grad()
def fit_systems(model: Dynamics, data: Trajectories) -> Tensor:
    """Approximate coefficients `[S, q, k]`, from the first rows of each system."""
    if not isinstance(model, Family):
        return model.get_mean_coefficients().expand(len(data.system_sizes), -1, -1)
    return estimate_coefficients(model, data.keep_steps(data.get_row_indices() < MAX_FITTED_ROWS), False).coefficients


def split_validation_data(model: Dynamics, data: Trajectories) -> Validation:
    """For the user's scaled validation data. Each system is adapted to on its start, and scored on the rest."""
    if not isinstance(model, Family):
        return Validation(Sampler(model, data), data)
    systems, sizes = data.get_system_indices(), torch.tensor(data.system_sizes, device=data.dt.device)
    data = data.keep_steps(systems % (len(sizes) // (MAX_SYSTEMS + 1) + 1) == 0)
    is_fitted = data.get_row_indices() < (sizes // 2).clamp(max=MAX_FITTED_ROWS)[systems]
    fitted, scored = data.keep_steps(is_fitted), data.keep_steps(~is_fitted)
    if not (fitted.dt.any() and scored.dt.any()):
        raise ValueError("validation is too short: its systems need steps in both their first and their second half")
    return Validation(Sampler(model, scored), fitted)


def hold_out_blocks(model: Dynamics, data: Trajectories) -> tuple[Trajectories, Validation | None]:
    """The scaled data to train on, and the rest. Data that is too small to divide is all trained on."""
    row_count, calibration = len(data.dt), model.calibration
    block_rows = round(BLOCK_DURATION * calibration.time_scale / calibration.sample_interval)
    max_block_rows = min(row_count // (BLOCKS_PER_GROUP * MIN_GROUP_COUNT), max(data.system_sizes) // BLOCKS_PER_GROUP)
    block_rows = max(min(block_rows, max_block_rows), MIN_BLOCK_ROWS)
    blocks = torch.arange(row_count) // block_rows
    groups = blocks // BLOCKS_PER_GROUP
    held_blocks = torch.randint(BLOCKS_PER_GROUP, (int(groups[-1]) + 1,), generator=torch.Generator().manual_seed(0))
    is_large = torch.tensor(data.system_sizes) >= MIN_BLOCKS_PER_SYSTEM * block_rows
    is_held = (blocks % BLOCKS_PER_GROUP == held_blocks[groups]) & is_large[data.get_system_indices().cpu()]
    is_held = is_held.to(data.dt.device)
    if row_count < BLOCKS_PER_GROUP * block_rows or not (data.dt[is_held].any() and data.dt[~is_held].any()):
        return data, None
    return data.keep_steps(~is_held), Validation(Sampler(model, data.keep_steps(is_held)), None)
