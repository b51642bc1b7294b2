"""What training on windows minimises between two reviews: its batches, its loss and the gradients."""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.operands import Operands
from ..core.problem import Problem, VectorField
from ..core.tableaus import METHODS
from ..models.dynamics import Dynamics
from ..ops.integration import integrate
from ..ops.step_limit import STEP_TOLERANCE
from . import graphs, soap
from .grid import Grid, select_points, subdivide_windows
from .ranks import Ranks
from .rate_groups import find_rate_groups
from .sampler import Sampler
from .selection import Review
from .state import TrainingSettings

BATCH_STEPS, MIN_WINDOW_COUNT = 640, 32  # RK4 steps and windows in each batch, over all ranks
# Many short windows fit clean data best. With noise, or dynamics that the state does not capture, long ones do.
CLEAN_WINDOW_STEPS, NOISY_WINDOW_STEPS = 4, 12
# Stiff or coarse data has fewer intervals in a window, so that a batch still has enough windows.
MAX_CLEAN_RK4_STEPS, MAX_NOISY_RK4_STEPS, MIN_WINDOW_STEPS = 8, 12, 2
# Clean data with this many rows, whose intervals need one RK4 step each, is fitted nearly as well by a smaller batch.
# With fewer rows the model then generalises worse, and with longer intervals it fits worse.
DENSE_ROWS, DENSE_BATCH_STEPS, DENSE_WINDOW_STEPS = 10_000, 256, 2
NOISY_STEP_FACTOR = 1.7


class StepBatch(NamedTuple):
    """One rank's windows of T points. The first axis of every field is the window."""

    systems: Tensor  # [B]
    x0: Tensor  # [B, d]
    factors: Tensor | None  # [B, d, k], of the coefficients
    states: Tensor  # [B, T, d], as recorded
    error_scales: Tensor  # [B, T, d]: the inverse gain, and 0 for the first point and the padding
    dt: Tensor  # this and the next two are those of a `Grid`
    controls: Tensor | None
    ends: Tensor | None


class Objective:
    """`compute_gradients` is replayed from a CUDA graph, so anything that reads a value belongs in another method."""

    def __init__(
        self, model: Dynamics, sampler: Sampler, review: Review, settings: TrainingSettings, ranks: Ranks
    ) -> None:
        self.model, self.sampler, self.ranks = model, sampler, ranks
        self.continuity_term, self.is_clean = settings.continuity_term, review.is_clean()
        window_steps = CLEAN_WINDOW_STEPS if self.is_clean else NOISY_WINDOW_STEPS
        steps_per_sample = ceil(sampler.step_size / model.calibration.max_step - STEP_TOLERANCE)
        max_rk4_steps = MAX_CLEAN_RK4_STEPS if self.is_clean else MAX_NOISY_RK4_STEPS
        self.step_count = max(min(window_steps, max_rk4_steps // max(steps_per_sample, 1)), MIN_WINDOW_STEPS)
        batch_steps, self.averaging = BATCH_STEPS, soap.DEFAULT_AVERAGING
        if settings.group_size is not None:
            self.step_count = settings.group_size - 1
        elif self.is_clean and steps_per_sample <= 1 and len(sampler.systems) >= DENSE_ROWS:
            self.step_count = DENSE_WINDOW_STEPS
            batch_steps, self.averaging = DENSE_BATCH_STEPS, soap.SMALL_BATCH_AVERAGING
        # On noisy data, integrating far more accurately than the model fits would only cost time.
        self.step_factor = 1 if self.is_clean or model.mix == "step" else NOISY_STEP_FACTOR
        substeps, max_substeps = (
            ceil(step / (self.step_factor * model.calibration.max_step) - STEP_TOLERANCE)
            for step in (sampler.step_size, sampler.max_step_size)
        )
        # On the CPU, `integrate` divides uneven windows with less padding than one grid for all of them has.
        self.uses_grid = substeps == max_substeps or graphs.supports_graphs(model.net.weight.device)
        window_count = batch_steps // (self.step_count * max(substeps, 1)) // 16 * 16
        self.window_count = max(window_count, MIN_WINDOW_COUNT, ranks.world_size)
        self.value_count = self.step_count * model.state_dim  # in each window
        self.rate_groups = find_rate_groups(model, float(review.relative_error), len(sampler.data.system_sizes))
        # Halfway between equal weights and the inverse variances of maximum likelihood.
        dim_weights = (review.variance + 0.01 * review.variance.mean() + 1e-30).rsqrt()
        self.dim_scales = (dim_weights / dim_weights.mean() / self.value_count).sqrt().to(model.net.weight)

    @torch.no_grad()
    def draw_batches(self, seeds: range, coefficients: Tensor, factor_exponent: float) -> list[StepBatch]:
        """One for each seed. The model's current weights and `coefficients` filter the starts of all of them.

        `factor_exponent`, from 0 to 1, weakens the rate groups' factors.
        """
        model, shard = self.model, slice(self.ranks.rank, None, self.ranks.world_size)
        batch = self.sampler.draw_batches(seeds, self.window_count, self.step_count, shard)
        states, dt, controls = batch.windows
        x0, factors = states[:, 0].contiguous(), None
        if not self.is_clean:
            x0 = self.sampler.filter_starts(model, batch, coefficients[batch.systems])
            if self.rate_groups is not None:
                factors = self.rate_groups.draw_factors(seeds, self.window_count)[:, shard] ** factor_exponent
                factors = factors.flatten(0, 1).to(x0)
        error_scales = torch.nn.functional.pad(dt > 0, (1, 0))[..., None] / model.scaling.gain
        grid = Grid(dt, controls, None)
        if self.uses_grid:
            grid = subdivide_windows(dt, controls, self.step_factor * model.max_step / float(model.scaling.time))

        fields = StepBatch(batch.systems, x0, factors, states, error_scales, *grid)
        chunks = [[None] * len(seeds) if field is None else field.chunk(len(seeds)) for field in fields]
        return list(map(StepBatch._make, zip(*chunks, strict=True)))

    def compute_gradients(self, batch: StepBatch, coefficients: Tensor) -> Tensor:
        """This rank's part of the sums that `split_sums` takes, as one vector. It reads the model's weights."""
        coefficients = coefficients.detach().requires_grad_()
        errors = self.compute_errors(batch, coefficients)
        # Summing RMS errors, and not their squares, keeps a few badly fitted windows from dominating the gradient.
        losses = torch.linalg.vector_norm(errors * self.dim_scales, dim=(1, 2))
        if self.continuity_term:
            gaps = self.continuity_term / self.step_count * errors[:, -1].abs().mean(-1)
            losses = (losses.square() + gaps + torch.finfo(losses.dtype).tiny).sqrt()
        error = losses.sum(0, keepdim=True)
        weight_gradient, coefficient_gradient = torch.autograd.grad(error, (self.model.net.weight, coefficients))
        mean_square = errors.detach().square().sum().div_(self.value_count * self.window_count).view(1)
        return torch.cat([mean_square, error.detach(), weight_gradient.flatten(), coefficient_gradient.flatten()])

    def compute_errors(self, batch: StepBatch, coefficients: Tensor) -> Tensor:
        """`[B, T, d]` in units of the gain, for the coefficients `[S, q, k]` of all systems."""
        # Unlike that of indexing, the backward pass of `embedding` never waits for a GPU.
        coefficients = torch.embedding(coefficients.flatten(1), batch.systems).view(-1, *coefficients.shape[1:])
        if batch.factors is not None:
            coefficients = coefficients * batch.factors
        predictions = self._predict_windows(batch, coefficients)
        return self.model.scaling.wrap_angles(predictions - batch.states) * batch.error_scales

    def _predict_windows(self, batch: StepBatch, coefficients: Tensor) -> Tensor:
        model = self.model
        if not self.uses_grid:
            return model.integrate(batch.x0, batch.dt, coefficients, batch.controls, self.step_factor)
        window_count, step_count = batch.dt.shape
        coefficients, controls = model.bind_coefficients(coefficients, batch.controls, step_count)
        problem = Problem(METHODS["rk4"], model.mix, (window_count,), step_count, physics=model.scaled_physics)
        field = VectorField(model.net.architecture, model.net.weight)
        states = integrate(field, problem, Operands(batch.x0, batch.dt, None, controls, coefficients))
        return select_points(states, batch.ends)


def split_sums(sums: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean squared error, and the objective's gradients for the weights and the coefficients.

    The objective is the summed error's logarithm, so the gradients keep their size as the error falls. The first result
    is finite only if all three are.
    """
    gradients = sums[2:] / sums[1]
    weight_gradient, coefficient_gradient = gradients.split_with_sizes([weight.numel(), coefficients.numel()])
    loss = sums[0] + 0 * gradients.dot(gradients)
    return loss, weight_gradient.view_as(weight), coefficient_gradient.view_as(coefficients)
