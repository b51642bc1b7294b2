"""Recursive Gauss-Newton on the objective of `adapt`.

The torch code here defines the update, and runs it wherever the C++ kernel of fused_update.py does not.
"""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..backends.pure_torch import get_widest_float
from ..data.gaps import is_gap
from ..data.history import append_history
from ..data.trajectories import Segments
from ..data.transitions import is_finite, read_transitions
from ..data.windows import POINTS_PER_WINDOW
from ..ops.autograd import disable_autocast
from ..ops.step_limit import STEP_TOLERANCE
from ..ops.validation import make_shape_error
from . import fused
from .dynamics import MAX_SCALED_INPUT
from .estimation import LONG_WINDOWS, factor_precision, get_min_variance, select_systems
from .fused_update import EstimatorConstants, FusedUpdate
from .native_model import get_native_model, list_model_tensors
from .prediction_error import MIN_NOISE_RATIO, MIN_VARIANCE, OUTLIER_THRESHOLD, get_filter_noise, update_filter

if TYPE_CHECKING:
    from .family import Family

WINDOW_COUNT = LONG_WINDOWS.overlap
MAX_HISTORY_STEPS = 4096
# Within a run, an error has built up over the earlier steps too. So it is compared with the noise of at least this
# fraction of the time scale. Otherwise a very short step, as in a burst of time stamps, would outweigh all others.
MIN_ERROR_DURATION = 1 / 32
CHANGED_WEIGHTS_MESSAGE = (
    "the model's weights have changed since this estimator was made, so its coefficients no longer apply; "
    "make a new one with model.online()"
)


class _State(NamedTuple):
    """Of each system. The last of its W + 1 predictions is the filter's, from which the W windows restart."""

    normal_equations: Tensor  # [S, n, n + 1]: J'W [J y] for the n offsets from the starting coefficients
    residual_sums: Tensor  # [S, 2]: of the squared errors relative to training, and of their weights
    offsets: Tensor  # [S, n]
    precision_root: Tensor  # [S, n, n]
    last_state: Tensor  # [S, d], in the data's units; NaN if the next transition starts a new run
    errors: Tensor  # [S, W + 1, d]: each prediction's difference from the last state
    tangents: Tensor  # [S, W + 1, d, n]
    ages: Tensor  # [S, W], as fractions of a window
    filter_variance: Tensor  # [S, d]

    def copy_tensors(self) -> "_State":
        """The C++ kernel updates the tensors in place, so they must be contiguous and belong to one estimator."""
        return _State._make(tensor.clone(memory_format=torch.contiguous_format) for tensor in self)


def get_estimator_constants(model: "Family", dtype: torch.dtype) -> EstimatorConstants:
    """For the C++ kernel and the exported C."""
    time_scale = model.calibration.time_scale
    return EstimatorConstants(
        window_count=WINDOW_COUNT,
        max_history_steps=MAX_HISTORY_STEPS,
        gap_threshold=time_scale,
        max_scaled_input=MAX_SCALED_INPUT,
        window_duration=LONG_WINDOWS.duration * time_scale,
        max_window_fraction=1 / LONG_WINDOWS.min_steps,
        min_error_duration=MIN_ERROR_DURATION * time_scale,
        points_per_window=POINTS_PER_WINDOW,
        outlier_threshold=OUTLIER_THRESHOLD,
        min_noise_ratio=MIN_NOISE_RATIO,
        min_variance=MIN_VARIANCE,
        min_error_variance=torch.finfo(dtype).eps ** 2,
    )


class OnlineEstimator:
    """Made by a model's `online`. Leading axes of the starting coefficients are independent systems.

    It carries two staggered multi-step predictions along, and adds their errors to the normal equations. Forgetting
    applies to those, not to the prior. So the covariance stays below the prior's even if the state is constant, and
    directions that the data no longer excites return to the starting coefficients.

    Attributes:
        coefficients: `[..., q, k]`.
        skipped: For each system, the number of transitions that were ignored: gaps, and those that hold NaN, infinity
            or values far from all training data.
    """

    _fused_update: FusedUpdate | None = None

    def __init__(self, model: "Family", coefficients: Tensor, forgetting: float) -> None:
        if not 0 < forgetting <= 1:
            raise ValueError(f"forgetting must be above 0 and at most 1, got {forgetting}")
        nonfinite_count = int((~coefficients.isfinite()).sum())
        if nonfinite_count:
            raise ValueError(f"coefficients must be finite, got {nonfinite_count} NaN or inf values")
        self.model, self.forgetting = model, forgetting
        self.coefficients = coefficients.detach().clone(memory_format=torch.contiguous_format)
        self.skipped = coefficients.new_zeros(coefficients.shape[:-2], dtype=torch.int64)
        self._start = self.coefficients.reshape(-1, *coefficients.shape[-2:]).clone()
        self._weight = model.net.weight.detach().clone()
        self._past: Segments | None = None  # the latest controls and their steps, for a control history

        count, size, d = len(self._start), model.prior.mean.numel(), model.state_dim
        wide = self._start.new_empty((), dtype=get_widest_float(coefficients.device))
        self._state = _State(
            wide.new_zeros(count, size, size + 1),
            wide.new_zeros(count, 2),
            wide.new_zeros(count, size),
            factor_precision(wide.new_zeros(count, size, size)),
            wide.new_full((count, d), torch.nan),
            self._start.new_zeros(count, WINDOW_COUNT + 1, d),
            self._start.new_zeros(count, WINDOW_COUNT + 1, d, size),
            self._start.new_zeros(count, WINDOW_COUNT),
            self._start.new_zeros(count, d),
        ).copy_tensors()

    def __getstate__(self) -> dict[str, Any]:
        """A shallow copy, or a process that receives shared memory, must not see later updates."""
        past = self._past and Segments._make(part if part is None else part.clone() for part in self._past)
        state = vars(self) | {"_state": self._state.copy_tensors(), "_past": past}
        state.pop("_fused_update", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_state" in state:
            vars(self).update(state, _state=state["_state"].copy_tensors())
            return
        # As pickled by version 0.1, with one block of normal equations for each row of the coefficients.
        OnlineEstimator.__init__(self, state["model"], state["_start"], state["forgetting"])
        self.coefficients, self.skipped = state["coefficients"], state["skipped"]
        blocks = state["_evidence"].reshape(-1, *state["_evidence"].shape[-3:])
        gram = torch.stack([torch.block_diag(*system[..., :-1]) for system in blocks])
        moments, factor = blocks[..., -1].flatten(1)[..., None], factor_precision(gram)
        self._state = self._state._replace(
            normal_equations=torch.cat([gram, moments], dim=-1),
            offsets=torch.cholesky_solve(moments, factor)[..., 0],
            precision_root=factor,
        ).copy_tensors()

    @property
    def covariance(self) -> Tensor:
        """Of the coefficients, `[..., q, k, k]`."""
        covariance = self.model.prior.compute_covariance(self._state.precision_root)
        return covariance.reshape(*self.skipped.shape, *covariance.shape[1:])

    def update(self, x: Any, x_next: Any, dt: Any, control: Any = None) -> Tensor:
        """Adds one transition of each system, `[..., d]`, and returns the new coefficients.

        Predictions span several transitions as long as each `x` equals the `x_next` before it.
        """
        if fused.is_enabled():
            with suppress(fused.Declined):
                return self._get_fused_update().run(self, x, x_next, dt, control)
        return self._update_in_torch(x, x_next, dt, control)

    def _get_fused_update(self) -> FusedUpdate:
        native_model = get_native_model(self.model, list_model_tensors(self.model))
        if self._fused_update is None or self._fused_update.native_model is not native_model:
            constants = get_estimator_constants(self.model, native_model.dtype)
            self._fused_update = FusedUpdate(self, native_model, constants)
        return self._fused_update

    @torch.no_grad()
    def _update_in_torch(self, x: Any, x_next: Any, dt: Any, control: Any) -> Tensor:
        model, weight = self.model, self.model.net.weight
        if (weight.device, weight.dtype, weight.shape) != (self._weight.device, self._weight.dtype, self._weight.shape):
            raise RuntimeError(CHANGED_WEIGHTS_MESSAGE)
        transition = read_transitions(x, x_next, dt, control, model.state_dim, model.control_dim, weight.device)
        if transition.dt.shape[:-1] != self.skipped.shape:
            raise make_shape_error("x", str([*self.skipped.shape, model.state_dim]), transition.states[..., 0, :])
        transition = Segments._make(
            part if part is None else part[None].flatten(0, self.skipped.ndim) for part in transition
        )
        is_valid = is_finite(transition)
        faults = [(weight != self._weight).any(), (is_valid & (transition.dt[:, 0] <= 0)).any()]
        has_changed_weights, has_invalid_dt = torch.stack(faults).tolist()  # one wait for a GPU
        if has_changed_weights:
            raise RuntimeError(CHANGED_WEIGHTS_MESSAGE)
        if has_invalid_dt:
            raise ValueError(f"dt must be positive, got {transition.dt.reshape(self.skipped.shape).tolist()}")

        with disable_autocast(weight):
            step, is_in_range = self._scale_transition(transition)
            is_valid &= is_in_range & ~is_gap(step.dt[:, 0], model.calibration.time_scale)
            state = self._advance(transition.states, self._add_history(step, is_valid))
            is_valid &= (state.normal_equations.sum((1, 2)) + state.offsets.sum(1)).isfinite()
        previous = self._state._replace(last_state=torch.full_like(state.last_state, torch.nan))
        pairs = zip(state, previous, strict=True)
        self._state = _State._make(select_systems(is_valid, *pair).contiguous() for pair in pairs)
        self.skipped = self.skipped + ~is_valid.view(self.skipped.shape)
        self.coefficients = model.prior.apply_offsets(self._start, self._state.offsets).view(self.coefficients.shape)
        return self.coefficients

    def _scale_transition(self, transition: Segments) -> tuple[Segments, Tensor]:
        """The scaled step, whose states are its start and its change, and whether its values are plausible."""
        model, scaling = self.model, self.model.scaling
        start = model.zero_free_dims(scaling.scale_states(transition.states[:, 0]))
        change = scaling.wrap_angles(transition.states.diff(dim=1)[:, 0] / scaling.scale[: model.state_dim])
        states = torch.stack([start, change.to(start.dtype)], dim=1)
        controls = None if transition.controls is None else scaling.scale_controls(transition.controls)
        values = (
            states.flatten(1).clone() if controls is None else torch.cat([states.flatten(1), controls[:, 0]], dim=1)
        )
        if model.structure.ignored:
            values[:, model.structure.ignored] = 0
        is_in_range = (values.abs().amax(1) <= MAX_SCALED_INPUT) | ~scaling.is_fitted
        return Segments(states, (transition.dt / scaling.time).to(start.dtype), controls), is_in_range

    def _add_history(self, step: Segments, is_valid: Tensor) -> Segments:
        """Also replaces each invalid step by one of length 0, so that it costs nothing."""
        step = step._replace(dt=torch.where(is_valid[:, None], step.dt, 0))
        count, interval = self.model.structure.control_history, self.model.calibration.sample_interval
        if not count:
            return step
        assert step.controls is not None
        dt, controls = step.dt, torch.where(is_valid[:, None, None], step.controls, 0)
        if self._past is not None and self._past.controls is not None:
            # As at the start of a run, the control after a skipped transition counts as held before it.
            past_controls = torch.where(self._past.dt[:, -1:, None] > 0, self._past.controls, controls)
            dt, controls = torch.cat([self._past.dt, dt], dim=1), torch.cat([past_controls, controls], dim=1)
        is_needed = (dt.flip(1).cumsum(1) < count * interval) & is_valid[:, None]
        kept_count = min(int(is_needed.any(0).sum()) + 1, MAX_HISTORY_STEPS)
        self._past = Segments(step.states, dt[:, -kept_count:], controls[:, -kept_count:])
        return step._replace(controls=append_history(controls, dt, count, interval)[:, -1:])

    def _advance(self, measured_states: Tensor, step: Segments) -> _State:
        model, state, dt = self.model, self._state, step.dt
        noise = get_filter_noise(model.calibration.get_noise(), dt)
        continues = (measured_states[:, 0] == state.last_state).all(1, keepdim=True)
        initial_ages = torch.arange(WINDOW_COUNT, dtype=dt.dtype, device=dt.device) / WINDOW_COUNT
        ages = torch.where(continues, state.ages, initial_ages)
        errors, tangents = model.integrate_tangents(
            step.states[:, :1] + state.errors * continues[..., None],
            dt[:, None],
            self.coefficients.reshape(-1, 1, *self._start.shape[1:]),
            None if step.controls is None else step.controls[:, None],
            state.tangents * continues[..., None, None],
            model.prior.get_directions(),
        )
        errors, tangents = errors[:, :, 1] - step.states.sum(1, keepdim=True), tangents[:, :, 1]

        # Each step covers this fraction of a window, which is no longer than half of the memory.
        fractions = (dt / (LONG_WINDOWS.duration * model.calibration.time_scale)).clamp(max=1 / LONG_WINDOWS.min_steps)
        fractions = fractions.clamp(min=2 * (1 - self.forgetting))
        weights = torch.where(continues, (POINTS_PER_WINDOW * fractions).clamp(max=1), 1) / WINDOW_COUNT
        durations = torch.where(continues, dt.clamp(min=MIN_ERROR_DURATION * model.calibration.time_scale), dt)
        std = get_min_variance(model, durations).sqrt()[:, None] * model.scaling.gain
        rows = torch.cat([tangents, errors[..., None]], dim=-1)[:, :WINDOW_COUNT] / std[..., None]
        updated = self._add_errors(rows.to(state.offsets.dtype), weights)

        # The predictions follow the coefficients, to first order.
        errors = errors + (tangents * (updated.offsets - state.offsets).to(dt.dtype)[:, None, None]).sum(-1)
        filter_variance = torch.where(continues, state.filter_variance, noise.measurement)
        filter_errors, filter_variance = update_filter(errors[:, -1], filter_variance, noise, dt)
        ages = ages + fractions
        is_complete = ages >= 1 - STEP_TOLERANCE
        restarts = torch.nn.functional.pad(is_complete, (0, 1), value=True)[..., None]
        return updated._replace(
            last_state=measured_states[:, 1],
            errors=torch.where(restarts, filter_errors[:, None], errors),
            tangents=torch.where(restarts[..., None], 0, tangents),
            ages=torch.where(is_complete, (ages - 1).clamp(min=0) % 1, ages),
            filter_variance=filter_variance,
        )

    def _add_errors(self, rows: Tensor, weights: Tensor) -> _State:
        """`rows` is `[S, W, d, n + 1]`: the Jacobians and the errors, in standard deviations of training's errors."""
        state = self._state
        jacobians, errors = rows[..., :-1], rows[..., -1]
        whitened = torch.linalg.solve_triangular(state.precision_root, jacobians.flatten(1, 2).mT, upper=False)
        scale = _get_variance_scale(state.residual_sums)
        distances = (errors.square() / (scale + whitened.square().sum(1).view_as(errors))).mean(-1)
        robust_weights = 1 / (1 + distances / OUTLIER_THRESHOLD)
        residuals = torch.stack([scale[:, 0] * distances * robust_weights, torch.ones_like(distances)], dim=-1)
        residual_sums = (weights * residuals.sum(1)).add_(state.residual_sums, alpha=self.forgetting)

        targets = (jacobians * state.offsets[:, None, None]).sum(-1) - errors
        weighted = ((weights * robust_weights)[..., None, None] * jacobians).flatten(1, 2)
        rows = torch.cat([jacobians, targets[..., None]], dim=-1).flatten(1, 2)
        normal_equations = torch.baddbmm(state.normal_equations, weighted.mT, rows, beta=self.forgetting)
        scaled = normal_equations / _get_variance_scale(residual_sums)
        factor = factor_precision(scaled[..., :-1])
        offsets = torch.cholesky_solve(scaled[..., -1:], factor)[..., 0]
        return _State(normal_equations, residual_sums, offsets, factor, *state[4:])


def _get_variance_scale(residual_sums: Tensor) -> Tensor:
    """`[S, 1, 1]`: the errors' variance, relative to that in training and at least as large."""
    return (residual_sums[:, :1, None] / (residual_sums[:, 1:, None] + 1)).clamp(min=1)
