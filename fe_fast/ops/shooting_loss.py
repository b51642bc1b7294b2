"""One autograd node for the solve and the default loss of multiple shooting."""

from typing import Any

import torch
from torch import Tensor

from ..backends.pure_torch import Nets, compute_loss
from ..core._compat import get_direct_apply
from ..core.operands import Operands
from ..core.problem import Problem, ShootingLoss
from .autograd import requires_gradient
from .integration import Integrate, IntegrationPlan
from .solve import solve


class _IntegrateWithLoss(torch.autograd.Function):
    """Separate nodes would cost more than the whole solve of a small problem. The loss's tensors are constants."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        *arguments, loss = inputs
        predictions = Integrate.forward(ctx, *arguments)
        ctx.loss = loss
        value, ctx.grad_predictions = ctx.route.backend.compute_loss(predictions, loss)
        ctx.set_materialize_grads(False)
        return value, predictions

    @staticmethod
    def backward(ctx: Any, grad_value: Tensor | None, grad_output: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad_value is not None:
            *_, predictions, _ = ctx.saved_tensors
            gradient = compute_loss(predictions, ctx.loss)[1] if torch.is_grad_enabled() else ctx.grad_predictions
            grad_output = gradient * grad_value if grad_output is None else grad_output.addcmul(gradient, grad_value)
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        return Integrate.backward(ctx, grad_output)


_apply = get_direct_apply(_IntegrateWithLoss)


def integrate_with_loss(
    nets: Nets, problem: Problem, operands: Operands, plan: IntegrationPlan | None, loss: ShootingLoss
) -> tuple[Tensor, Tensor]:
    """The loss, and the predictions. The first four arguments are from `plan_rollout`."""
    result: Any
    if plan is None:
        result = solve(nets, problem, operands)[0]
    elif requires_gradient((loss.data, loss.fit_weights, loss.gap_weights)) or type(loss.fit_weights) is not Tensor:
        result = plan.run(nets, operands)
    else:
        result = plan.run(nets, operands, lambda *arguments: _apply(*arguments, loss))
    return result if isinstance(result, tuple) else (compute_loss(result, loss)[0], result)
