"""Runs a validated integration on the route that `select_backend` returns."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import pure_torch
from ..backends.interface import Route
from ..backends.pure_torch import Nets
from ..backends.selection import (
    CALLABLE_REASON,
    CPP,
    REGISTERED_OP,
    TORCH,
    TRANSFORM_RULES,
    get_backend_name,
    select_backend,
    select_route,
)
from ..backends.transform_support import requires_gradient_at_any_level
from ..core._compat import enable_autograd_in_op, get_direct_apply, is_gradient_used, is_traced
from ..core.arguments import check_element_count
from ..core.operands import INPUT_NAMES, NO_GRADIENTS, NO_SEEDS, Gradients, NeedsInputGrad, Operands
from ..core.problem import Integration, Problem, VectorField
from ..core.tableaus import EULER, Tableau
from .autograd import (
    OPERANDS_SCHEMA,
    needs_torch_backward,
    requires_gradient,
    run_torch_backward,
)
from .integration_rules import IntegrationRules
from .schema import PROBLEM_SCHEMA, describe_problem, parse_problem
from .subdivision import integrate_adaptively
from .torch_route import integrate_in_torch

_INPUT_COUNT = len(INPUT_NAMES)


class IntegrationPlan(NamedTuple):
    """How a call runs. It holds no tensor, so it serves every call with the same metadata."""

    route: Route
    problem: Problem
    needs_input_grad: NeedsInputGrad

    def run(self, field: Any, operands: Operands, node: Callable[..., Any] | None = None) -> Tensor:
        """If the call comes down to one `Integrate`, `node` is applied in its place."""
        return _run_route(self.route, Integration(field, self.problem, operands, self.needs_input_grad), node)


def integrate(field: Nets, problem: Problem, operands: Operands) -> Tensor:
    return plan_integration(field, problem, operands).run(field, operands)


def plan_integration(field: Nets, problem: Problem, operands: Operands) -> IntegrationPlan:
    needs, fallback_reason, weight = NO_GRADIENTS, None, None
    if isinstance(field, VectorField):
        weight = field.weight
        needs = _get_needs_input_grad(weight, operands)
        if requires_gradient((operands.dt, operands.start)):
            fallback_reason = "gradients of times need the torch backend"
    else:
        fallback_reason = CALLABLE_REASON
    call = Integration(field, problem, operands, needs)  # type: ignore[arg-type]
    route = select_backend(call, (weight, *operands), fallback_reason)
    if route.kernel is TRANSFORM_RULES and torch.is_grad_enabled():
        differentiable = weight, operands.x, operands.controls, operands.coefficients
        needs = NeedsInputGrad(*map(requires_gradient_at_any_level, differentiable))
    # Small eager calls skip the check, which would take a tenth of their time.
    if route.backend is TORCH or (route.kernel is not REGISTERED_OP and prod(problem.batch) * problem.steps > 1024):
        _check_result_size(field, problem, operands.x, needs)
    return IntegrationPlan(route, problem, needs)


def _check_result_size(field: Nets, problem: Problem, x: Tensor, needs: NeedsInputGrad) -> None:
    if problem.save_every > 1 and any(needs):  # the backward pass needs the state at every step
        problem = problem._replace(save_every=1)
    sizes = (
        (field.architecture.n_outputs, field.weight.shape[0]) if isinstance(field, VectorField) else (x.shape[-1], 1)
    )
    check_element_count("the result", problem.get_result_shape(*sizes), "pass fewer samples or steps in one call", x)


def _get_needs_input_grad(weight: Tensor, operands: Operands) -> NeedsInputGrad:
    if not torch.is_grad_enabled():
        return NO_GRADIENTS
    x, _, _, controls, coefficients = operands
    return NeedsInputGrad(
        weight.requires_grad,
        x.requires_grad,
        controls is not None and controls.requires_grad,
        coefficients is not None and coefficients.requires_grad,
    )


def _run_route(route: Route, call: Integration, node: Callable[..., Any] | None = None) -> Tensor:
    field, problem, operands, needs = call
    backend: Any = route.backend
    if backend is TORCH:
        return integrate_in_torch(field, problem, operands)
    if route.kernel.per_round:
        return _integrate_per_round(route, field, problem, operands)
    if problem.save_every > 1 and any(needs):  # the backward pass takes a gradient for every step
        states = _run_route(route, call._replace(problem=problem._replace(save_every=1)))
        return states[..., :: problem.save_every, :].contiguous()
    if route.kernel is REGISTERED_OP:
        return integrate_op(field.weight, *operands, *describe_problem(get_backend_name(), field.architecture, problem))
    if route.kernel is TRANSFORM_RULES:
        return IntegrationRules(get_backend_name(), field.architecture, problem).apply(
            field.weight, *operands, *NO_SEEDS
        )[0]
    if any(needs):
        return (node or _apply)(field.weight, *operands, route, call)
    return backend.integrate(route.kernel, call)[0]


def _integrate_per_round(route: Route, field: Any, problem: Problem, operands: Operands) -> Tensor:
    """A rollout with one launch for each sum over the nets: for each stage with mix "field", or else for each step."""
    if problem.control:
        return integrate_adaptively(field, problem, operands, partial(_integrate_per_round, route))
    round_route = route._replace(kernel=route.kernel._replace(per_round=False))

    def run_round(tableau: Tableau, inputs: Operands) -> Tensor:
        needs = _get_needs_input_grad(field.weight, inputs)
        call = Integration(field, Problem(tableau, "none", problem.batch), inputs, needs)
        return _run_route(round_route, call).movedim(-1, 0)

    def compute_increments(x: Tensor, dt: Tensor, start: Tensor | None, control: Tensor | None) -> Tensor:
        return run_round(problem.tableau, Operands(x[0], dt[..., 0], None if start is None else start[..., 0], control))

    return pure_torch.roll_out(lambda x: run_round(EULER, Operands(x[0])), compute_increments, problem, operands)


def _save_context(ctx: Any, route: Route | str, call: Integration, result: Tensor, tape: Tensor | None) -> None:
    """`Integrate` and the registered op share this and `_run_backward`. The op's `route` is a backend's name."""
    (architecture, weight), problem, operands, needs = call
    ctx.route, ctx.description = route, (architecture, problem, needs)
    ctx.save_for_backward(weight, *operands, None if problem.mix == "none" else result, tape)


def _run_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, states, tape = ctx.saved_tensors
    route, (architecture, problem, needs) = ctx.route, ctx.description
    is_input_needed = ctx.needs_input_grad
    padding = [None] * (len(is_input_needed) - _INPUT_COUNT)
    if needs_torch_backward(grad_output):

        def integrate_inputs(weight: Tensor, *operands: Any) -> list[Tensor]:
            return [integrate_in_torch(VectorField(architecture, weight), problem, Operands(*operands))]

        needs_grad = is_input_needed[:_INPUT_COUNT]
        return *run_torch_backward(integrate_inputs, inputs, needs_grad, [grad_output]), *padding

    if isinstance(route, str) or is_traced():
        description = describe_problem(route if isinstance(route, str) else route.backend.name, architecture, problem)
        outputs = iter(integrate_backward_op(grad_output, states, list(needs), *inputs, *description))
        gradients = Gradients(*(next(outputs) if is_needed else None for is_needed in needs))
    else:
        weight, *operands = inputs
        # A planner asks for the gradient of the controls or the state alone, often without freezing the nets.
        may_skip_weight = needs.weight and (needs.x or needs.controls) and route.backend is CPP
        if may_skip_weight and not is_gradient_used(ctx.next_functions[0][0]):
            needs = needs._replace(weight=False)
        call = Integration(VectorField(architecture, weight), problem, Operands(*operands), needs)
        gradients = route.backend.integrate_backward(route.kernel, call, states, tape, grad_output)

    input_gradients = []
    for name, tensor, is_needed in zip(INPUT_NAMES, inputs, is_input_needed):  # noqa: B905
        gradient = getattr(gradients, name) if is_needed else None
        if gradient is not None and gradient.shape != tensor.shape:  # the input was broadcast
            gradient = gradient.sum_to_size(tensor.shape)
        input_gradients.append(gradient)
    return *input_gradients, *padding


class Integrate(torch.autograd.Function):
    """Its arguments are the tensors of `INPUT_NAMES`, which autograd must see, then the route and the call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        route, call = arguments[_INPUT_COUNT:]
        result, tape = route.backend.integrate(route.kernel, call)
        _save_context(ctx, route, call, result, tape)
        return result

    backward = staticmethod(_run_backward)  # type: ignore[assignment]


_apply = get_direct_apply(Integrate)


def _parse_call(arguments: tuple[Any, ...], needs: NeedsInputGrad = NO_GRADIENTS) -> tuple[str, Integration]:
    """The backend's name and the call, from the inputs and their description."""
    weight, *operands = arguments[:_INPUT_COUNT]
    backend_name, architecture, problem = parse_problem(arguments[_INPUT_COUNT:])
    return backend_name, Integration(VectorField(architecture, weight), problem, Operands(*operands), needs)


# The registered ops keep no tape, whose size a tracer could not know.
@torch.library.custom_op(
    "fe_fast::integrate", mutates_args=(), schema=f"({OPERANDS_SCHEMA}, {PROBLEM_SCHEMA}) -> Tensor"
)
def integrate_op(*arguments: Any) -> Tensor:
    backend_name, call = _parse_call(arguments)
    with torch.no_grad():
        return _run_route(select_route(backend_name, call), call).contiguous()


@integrate_op.register_fake
def _(*arguments: Any) -> Tensor:
    (architecture, weight), problem, _, _ = _parse_call(arguments)[1]
    return weight.new_empty(problem.get_result_shape(architecture.n_outputs, weight.shape[0]))


def _save_op_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    is_needed = dict(zip(INPUT_NAMES, ctx.needs_input_grad, strict=False))
    needs = NeedsInputGrad(*(is_needed[name] for name in NeedsInputGrad._fields))
    _save_context(ctx, *_parse_call(inputs, needs), output, None)


integrate_op.register_autograd(_run_backward, setup_context=_save_op_context)


@torch.library.custom_op(
    "fe_fast::integrate_backward",
    mutates_args=(),
    schema=f"(Tensor grad_output, Tensor? states, bool[] needs_input_grad, {OPERANDS_SCHEMA}, {PROBLEM_SCHEMA})"
    " -> Tensor[]",
)
def integrate_backward_op(
    grad_output: Tensor, states: Tensor | None, needs_input_grad: list[bool], *arguments: Any
) -> list[Tensor]:
    backend_name, call = _parse_call(arguments, NeedsInputGrad(*needs_input_grad))
    route = select_route(backend_name, call)
    backend: Any = route.backend
    if backend is TORCH or route.kernel.per_round:
        return _differentiate_route(route, call, grad_output)
    gradients = backend.integrate_backward(route.kernel, call, states, None, grad_output)
    return [gradient for gradient in gradients if gradient is not None]


def _differentiate_route(route: Route, call: Integration, grad_output: Tensor) -> list[Tensor]:
    """For a route that autograd differentiates. The gradients have the whole batch, like those of the kernels."""
    inputs = {"weight": call.field.weight, **call.operands._asdict()}
    inputs = {name: tensor if tensor is None else tensor.detach() for name, tensor in inputs.items()}
    with enable_autograd_in_op():
        sources = []
        for name, buffer in call.allocate_gradients()._asdict().items():
            if buffer is not None:
                inputs[name] = buffer.copy_(inputs[name]).requires_grad_()
                sources.append(buffer)
        field = call.field._replace(weight=inputs.pop("weight"))
        result = _run_route(route, call._replace(field=field, operands=Operands(**inputs)))
        gradients = torch.autograd.grad(result, sources, grad_output, materialize_grads=True)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


@integrate_backward_op.register_fake
def _(grad_output: Tensor, states: Tensor | None, needs_input_grad: list[bool], *arguments: Any) -> list[Tensor]:
    gradients = _parse_call(arguments, NeedsInputGrad(*needs_input_grad))[1].allocate_gradients()
    return [gradient for gradient in gradients if gradient is not None]
