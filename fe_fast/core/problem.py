"""What the ops hand to a backend, already validated."""

from typing import Any, NamedTuple

from torch import Tensor

from .architecture import Architecture
from .expression import Expression
from .operands import Gradients, NeedsInputGrad, Operands, Seeds
from .tableaus import Tableau

# A failed factorisation is tried again with the ridge k * eps * max(diag), and then with multiples of that.
RIDGE_RETRIES, RIDGE_GROWTH = 3, 1e3
# With ridge 0, a Gram matrix G is singular unless G - SINGULAR_TOLERANCE * k * eps * diag(G) is positive definite.
# Single pivots do not show that: each has the rounding error of the largest column that it depends on.
SINGULAR_TOLERANCE = 16


class VectorField(NamedTuple):
    """k MLPs of one architecture."""

    architecture: Architecture
    weight: Tensor  # [k, n_parameters]


class StepControl(NamedTuple):
    """A step is followed by one `safety * error ** (-1 / order)` times as long, within the two factors."""

    rtol: float
    atol: float
    max_steps: int  # attempts between two time points
    safety: float = 0.9
    min_factor: float = 0.2
    max_factor: float = 10.0
    min_fraction: float = 1e-12  # of the interval; a sample that needs a shorter step fails


class Problem(NamedTuple):
    """`mix` is "field" or "step" for a rollout, or "none" for one step of each net on its own."""

    tableau: Tableau
    mix: str
    batch: tuple[int, ...]
    steps: int = 1
    save_every: int = 1
    control: StepControl | None = None  # for an adaptive tableau, which crosses each dt in several steps
    max_step: float | None = None  # the ops apply it by splitting intervals, so a backend never gets one
    physics: Expression | None = None  # of [time, state, control], added to the mixed field; for mix "field" only

    def get_result_shape(self, n_outputs: int, n_nets: int) -> tuple[int, ...]:
        if self.mix == "none":
            return (*self.batch, n_outputs, n_nets)
        return (*self.batch, self.steps // self.save_every + 1, n_outputs)


class Integration(NamedTuple):
    """One call of `integrate`."""

    field: VectorField
    problem: Problem
    operands: Operands
    needs_input_grad: NeedsInputGrad

    def is_empty(self) -> bool:
        return self.problem.steps == 0 or 0 in self.problem.batch

    def allocate_gradients(self) -> Gradients:
        """Uninitialised."""
        weight, batch, needs = self.field.weight, self.problem.batch, self.needs_input_grad
        x, _, _, controls, coefficients = self.operands
        grad_controls = grad_coefficients = None
        if needs.controls and controls is not None:
            grad_controls = x.new_empty((*batch, *controls.shape[-1 if self.problem.mix == "none" else -2 :]))
        if needs.coefficients and coefficients is not None:
            grad_coefficients = x.new_empty((*batch, *coefficients.shape[-2:]))
        grad_weight = weight.new_empty(*weight.shape) if needs.weight else None
        grad_x = x.new_empty((*batch, x.shape[-1])) if needs.x else None
        return Gradients(grad_weight, grad_x, grad_controls, grad_coefficients)


class Sensitivity(NamedTuple):
    """One call of `integrate_tangents`. At least one seed is present."""

    field: VectorField
    problem: Problem
    operands: Operands
    seeds: Seeds

    def is_empty(self) -> bool:
        return self.problem.steps == 0 or 0 in self.problem.batch or self.seeds.get_tangent_count() == 0

    def allocate_results(self) -> tuple[Tensor, Tensor]:
        """Uninitialised: the result of `integrate`, and its tangents, which have one more axis of size n."""
        architecture, weight = self.field
        shape = self.problem.get_result_shape(architecture.n_outputs, weight.shape[0])
        return weight.new_empty(*shape), weight.new_empty(*shape, self.seeds.get_tangent_count())


class Estimation(NamedTuple):
    """One fit of each system's coefficients, as n offsets from the prior's mean. All tensors have one dtype."""

    # Each sample is a row of the data and the step after it, at the prior's mean. The seeds are those of the offsets.
    recording: Sensitivity
    system_sizes: list[int]
    start_tableau: Tableau
    gain: Tensor  # [d]
    process_variance: Tensor  # [d]
    measurement_variance: Tensor  # [d]
    directions: Tensor  # [q, k, n]
    candidates: Tensor  # [N, n]
    settings: dict[str, Any]  # the fields of `EstimationSettings` in csrc/estimation_problem.h


class Grid(NamedTuple):
    """Steps that subdivide the intervals between time points. A sample that needs fewer has steps of length 0."""

    fractions: Tensor  # [..., steps] of each step's interval; NaN where a sample failed
    intervals: Tensor  # [steps]
    ends: Tensor  # [T]: the number of steps before each time point


class Regression(NamedTuple):
    features: Tensor  # [..., N, d, k]
    targets: Tensor  # [..., N, d]
    weights: Tensor | None  # [..., N]
    per_dim: bool

    def get_solution_shape(self) -> tuple[int, ...]:
        *batch, _, dims, k = self.features.shape
        return (*batch, dims if self.per_dim else 1, k)


def get_input_and_field(call: Integration | Sensitivity | Regression) -> tuple[Tensor, VectorField | None]:
    """The tensor that has the call's dtype and device, and the call's nets. A regression has no nets."""
    return (call.features, None) if isinstance(call, Regression) else (call.operands.x, call.field)


class ShootingLoss(NamedTuple):
    """The sum over the errors e of `fit_weights * e**2 + term * gap_weights * |e|`, or infinity for NaN."""

    data: Tensor  # [..., d]
    fit_weights: Tensor  # [..., 1]
    gap_weights: Tensor  # [..., 1]
    term: float
