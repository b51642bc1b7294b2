"""What the models of a family of systems have in common: adapting, online updates and predictions."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..core._compat import is_transformed
from ..data.trajectories import Trajectories
from ..data.transitions import chain_transitions, is_finite, read_transitions
from ..ops.autograd import disable_autocast, requires_gradient, run_torch_backward
from ..ops.validation import make_shape_error
from .dynamics import Dynamics
from .estimation import Estimate, estimate_coefficients
from .inference import roll_out
from .linearization import linearize
from .online import OnlineEstimator
from .prior import Prior
from .replicas import replace_weight
from .uncertainty import predict

# A fit beyond either of these is checked for a cause.
SUSPECT_RELATIVE_ERROR, SUSPECT_OFFSET = 0.5, 8
MAX_UNTRAINED_RELATIVE_ERROR = 0.01
UNTRAINED_MESSAGE = "the model has not been trained; call fe_fast.train first, or load a saved model"


class Family(Dynamics):
    """A model whose coefficients are fitted to each new system."""

    prior: Prior

    def get_mean_coefficients(self) -> Tensor:
        return self.prior.mean

    def list_initial_offsets(self) -> Tensor:
        """`[N, q k]`. A fit starts from the best of these."""
        return self.prior.mean.new_zeros(1, self.prior.mean.numel())

    @overload
    def adapt(
        self, states: Any, times: Any, controls: Any = ..., return_covariance: Literal[False] = ...
    ) -> Tensor: ...
    @overload
    def adapt(
        self, states: Any, times: Any, controls: Any = ..., *, return_covariance: Literal[True]
    ) -> tuple[Tensor, Tensor]: ...
    def adapt(self, states: Any, times: Any, controls: Any = None, return_covariance: bool = False) -> Any:
        """The coefficients of the recorded systems: `[q, k]` for one run `[T, d]`, or else `[S, q, k]`.

        They minimise the error of predictions over windows of the recording. The arguments are as for `train`, and
        gradients flow to the weights and to the data. With `return_covariance`, also returns `[..., q, k, k]`.
        """
        return self._adapt(self.read_trajectories(states, times, controls), return_covariance)

    def adapt_pairs(self, x: Any, x_next: Any, dt: Any, controls: Any = None, return_covariance: bool = False) -> Any:
        """`adapt` for transitions: `[q, k]` for `x` `[N, d]`, or `[S, q, k]` for `[S, N, d]`.

        `dt` is a number or `[..., N]`, and `controls` is `[..., N, m]`. Transitions that follow on from each other are
        fitted as a run.
        """
        d = self.state_dim
        transitions = read_transitions(x, x_next, dt, controls, d, self.control_dim, self.net.weight.device)
        if transitions.dt.ndim not in (2, 3) or 0 in transitions.dt.shape:
            raise make_shape_error("x", f"[N, {d}] or [S, N, {d}], not empty", transitions.states[..., 0, :])
        _raise_for_transition(~is_finite(transitions), "holds NaN or infinity; drop it")
        _raise_for_transition(transitions.dt[..., 0] <= 0, "has a dt that is not positive; drop it")
        data = chain_transitions(transitions)
        is_step = data.dt > 0
        for name, is_invalid, message in self.find_faults(data, checks_range=True):
            is_in_next_row = is_invalid.roll(-1) & (name == "states")
            is_invalid = (is_invalid | is_in_next_row)[is_step].view(transitions.dt.shape[:-1])
            _raise_for_transition(is_invalid, f"has invalid {name}: {message.replace('row {0}', 'it')}")
        history = self.structure.control_history
        if history and is_step.sum() < 2 * history * (~is_step).sum():
            raise ValueError(
                f"control_history={history} needs the controls before each transition, and most transitions do not "
                "follow on from the one before; pass them in order, or pass whole runs to adapt"
            )
        return self._adapt(data, return_covariance)

    def _adapt(self, data: Trajectories, return_covariance: bool) -> Any:
        scaled = self.scale_trajectories(data)
        inputs = self.net.weight, scaled.states, scaled.dt, scaled.controls
        if is_transformed() or not requires_gradient(inputs):
            estimate = _estimate(self, scaled)
        else:
            estimate = Estimate(*_Adapt.apply(self, scaled, *inputs))
        self._check_estimate(data, estimate)
        index = 0 if data.is_single_run else slice(None)
        if return_covariance:
            return estimate.coefficients[index], self.prior.compute_covariance(estimate.precision_root[index])
        return estimate.coefficients[index]

    @torch.no_grad()
    def _check_estimate(self, data: Trajectories, estimate: Estimate) -> None:
        if not self.net.weight.sum().isfinite():
            raise ValueError("the model's weights are not finite")
        for system in (~estimate.offsets.isfinite().all(-1)).nonzero()[:1, 0].tolist():
            raise ValueError(f"system {system} has no finite fit: its data is far out of range")
        if not self.calibration.is_trained and (estimate.relative_errors > MAX_UNTRAINED_RELATIVE_ERROR).any():
            raise ValueError(UNTRAINED_MESSAGE)
        is_suspect = (estimate.relative_errors > SUSPECT_RELATIVE_ERROR) | (
            estimate.offsets.norm(dim=-1) > SUSPECT_OFFSET
        )
        if is_suspect.any() and self.scaling.is_fitted:
            systems = data.split_systems()
            for index in is_suspect.nonzero()[:, 0].tolist():
                self.scaling.check_time_unit(systems[index], self.calibration, f"system {index} does not fit")

    def rollout(self, x0: Any, times: Any, coefficients: Any, controls: Any = None, **options: Any) -> Tensor:
        """The states at `times`, `[..., T, d]`, by RK4 in steps of at most `max_step`.

        Coefficients `[q, k]` serve every sample. Angles come back unwrapped, and a float64 `x0` gives float64. Shapes
        and `options` are those of `fe_fast.rollout`. With `control_history`, the option `past_controls`
        `[..., control_history, m]` gives the controls before `x0`, oldest first; by default they equal the first.
        """
        return roll_out(self, x0, times, coefficients, controls, **options)

    def linearize(
        self, x: Any, dt: Any, coefficients: Any, controls: Any = None, past_controls: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The state after `dt`, `[..., d]`, and its Jacobians A `[..., d, d]` by `x` and B `[..., d, m]` by `controls`.

        `dt` is a number or `[...]`, and `controls` is `[..., m]`. The step is that of `rollout`. B holds
        `past_controls` fixed; without them, they equal `controls` and change with it.
        """
        return linearize(self, x, dt, coefficients, controls, past_controls)

    def predict(
        self,
        x0: Any,
        times: Any,
        coefficients: Any,
        controls: Any = None,
        covariance: Any = None,
        past_controls: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """The states of `rollout`, and the standard deviation of their difference from measurements, `[..., T, d]`.

        `x0` is taken to be a measurement, and `mean ± 1.96 * std` is calibrated to hold 95% of the later ones.
        `covariance` `[..., q, k, k]` is that of the coefficients, from `adapt` or `online`; by default they are exact.
        """
        return predict(self, x0, times, coefficients, controls, covariance, past_controls)

    def online(self, coefficients: Any = None, forgetting: float = 0.99) -> OnlineEstimator:
        """An estimator that updates the coefficients with each transition, by default from the prior's mean."""
        if not self.calibration.is_trained:
            raise ValueError(UNTRAINED_MESSAGE)
        start = self.prior.mean if coefficients is None else self.validate_coefficients(coefficients)
        return OnlineEstimator(self, start, forgetting)


def _estimate(model: Family, data: Trajectories) -> Estimate:
    with disable_autocast(data.states):
        return estimate_coefficients(model, data)


class _Adapt(torch.autograd.Function):
    """Few calls are differentiated, so the forward pass records nothing, and the backward pass repeats it."""

    @staticmethod
    def forward(ctx: Any, model: Family, data: Trajectories, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        estimate = _estimate(model, data)
        ctx.model, ctx.data = model, data
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(*estimate[1:])
        return tuple(estimate)

    @staticmethod
    def backward(ctx: Any, grad_coefficients: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        def estimate(weight: Tensor, states: Tensor, dt: Tensor, controls: Tensor | None) -> list[Tensor]:
            data = ctx.data._replace(states=states, dt=dt, controls=controls)
            return [_estimate(replace_weight(ctx.model, weight), data).coefficients]

        return (
            None,
            None,
            *run_torch_backward(estimate, ctx.saved_tensors, ctx.needs_input_grad[2:], [grad_coefficients]),
        )


def _raise_for_transition(is_invalid: Tensor, message: str) -> None:
    for *system, row in is_invalid.nonzero()[:1].tolist():
        raise ValueError(f"transition {row}{f' of system {system[0]}' if system else ''} {message}")
