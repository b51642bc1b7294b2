"""Repeated adaptive multiple shooting on one run, as one C++ call forward and one backward.

On a small problem, the torch calls that gather the groups and scale the gradient take longer than the solve.
"""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..backends.cpp import build_problem, get_address
from ..backends.selection import CPP
from ..core._compat import get_direct_apply, is_traced
from ..core.operands import Operands, make_dense
from ..core.problem import Integration, ShootingLoss, VectorField
from .autograd import needs_torch_backward, run_torch_backward
from .integration import IntegrationPlan, plan_integration
from .shooting_loss import integrate_with_loss


class ShootingRun:
    """Serves each later call with the metadata of a validated one. It keeps none of the caller's tensors.

    Args:
        field, operands, plan: Of the validated call, which `supports_call` accepts.
        points, fit_weights, gap_weights: The groups' indices into the run, and the default loss's masks.
    """

    def __init__(
        self,
        field: VectorField,
        operands: Operands,
        plan: IntegrationPlan,
        points: Tensor,
        fit_weights: Tensor,
        gap_weights: Tensor,
    ) -> None:
        self.architecture = field.architecture
        self.problem = plan.problem
        self.needs_gradient = plan.needs_input_grad.weight
        self.points, self.fit_weights, self.gap_weights = map(make_dense, (points, fit_weights, gap_weights))
        self.shape = (*points.shape, field.architecture.n_outputs)
        self.dt_count = len(points) * self.problem.steps
        module = plan.route.kernel.launcher
        call = Integration(field, plan.problem, operands, plan.needs_input_grad)
        native_problem, _ = build_problem(module, call, len(points))
        addresses = self.points.data_ptr(), self.fit_weights.data_ptr(), self.gap_weights.data_ptr()
        self.native_run = module.ShootingRun(native_problem, *addresses)

    @staticmethod
    def supports_call(operands: Operands, plan: IntegrationPlan) -> bool:
        """A fixed-step method is left to the general path, which keeps a tape."""
        is_adaptive = plan.problem.control is not None
        return plan.route.backend is CPP and is_adaptive and operands.start is None and not plan.needs_input_grad.x

    def compute_loss(self, weight: Tensor, states: Tensor, times: Tensor, term: float) -> tuple[Tensor, Tensor]:
        """The loss, and the predictions `[groups, points, d]`."""
        if self.needs_gradient:
            return _apply(weight, self, states, times, term)
        return self.run_forward(weight, states, times, term)[:2]

    def run_forward(self, weight: Tensor, states: Tensor, times: Tensor, term: float) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the predictions, and one flat tensor of the groups' data and step sizes."""
        value = weight.new_empty(())
        predictions = weight.new_empty(*self.shape)
        groups = weight.new_empty(prod(self.shape) + self.dt_count)
        tensors = make_dense(weight), make_dense(states), make_dense(times), groups, predictions, value
        self.native_run.compute_forward(torch.get_num_threads(), term, *map(Tensor.data_ptr, tensors))
        return value, predictions, groups

    def run_general_path(self, groups: Tensor, term: float, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Like `compute_loss`, from the `groups` of `run_forward`. Its backward pass can be differentiated."""
        data, dt = groups.split([prod(self.shape), self.dt_count])
        data = data.view(self.shape)
        field, operands = VectorField(self.architecture, weight), Operands(data[:, 0], dt.view(len(data), -1))
        plan = plan_integration(field, self.problem, operands)
        loss = ShootingLoss(data, self.fit_weights, self.gap_weights, term)
        return integrate_with_loss(field, self.problem, operands, plan, loss)


class _ShootRun(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, run: ShootingRun, states: Tensor, times: Tensor, term: float) -> Any:
        value, predictions, groups = run.run_forward(weight, states, times, term)
        ctx.options = run, term
        ctx.save_for_backward(weight, groups, predictions)
        ctx.set_materialize_grads(False)
        return value, predictions

    @staticmethod
    def backward(ctx: Any, grad_value: Tensor | None, grad_predictions: Tensor | None) -> Any:  # type: ignore[override]
        run, term = ctx.options
        weight, groups, predictions = ctx.saved_tensors
        if grad_value is None and grad_predictions is None:
            return None, None, None, None, None
        needs_general_path = grad_value is None or needs_torch_backward(grad_value) or is_traced()
        if needs_general_path or (grad_predictions is not None and needs_torch_backward(grad_predictions)):
            function = partial(run.run_general_path, groups, term)
            (grad_weight,) = run_torch_backward(function, [weight], [True], [grad_value, grad_predictions])
            return grad_weight, None, None, None, None

        grad_weight = weight.new_empty(*weight.shape)
        tensors = list(map(make_dense, (weight, groups, predictions, grad_value, grad_predictions, grad_weight)))
        run.native_run.compute_backward(torch.get_num_threads(), term, *map(get_address, tensors))
        return grad_weight, None, None, None, None


_apply = get_direct_apply(_ShootRun)
