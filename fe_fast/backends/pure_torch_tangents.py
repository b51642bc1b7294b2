"""Forward tangents in PyTorch: the definition of the sensitivities op.

A dual tensor has an axis of size 1 + n before the batch's axes, which holds a value and then its n tangents. A
Runge-Kutta step is linear in its stage derivatives, so only the nets and their mix need rules for dual tensors.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from ..core.architecture import ACTIVATIONS
from ..core.expression import Expression
from ..core.expression_derivatives import build_jvp
from ..core.operands import Operands, Seeds
from ..core.problem import Problem, VectorField
from .backward_precision import keep_backward_precision
from .pure_torch import Basis, Nets, compute_increment, integrate, mix_nets, roll_out
from .pure_torch_expression import evaluate_expression

# Maps inputs [k or 1, 1, ..., inputs] and their tangents [k or 1, n, ..., inputs] to the outputs and their tangents.
TangentRule = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _push_through_mlps(field: VectorField, inputs: Tensor, input_tangents: Tensor) -> tuple[Tensor, Tensor]:
    architecture, k = field.architecture, field.weight.shape[0]
    activation = ACTIVATIONS[architecture.activation]

    def multiply(values: Tensor, matrix: Tensor) -> Tensor:
        product = keep_backward_precision(torch.bmm(values.flatten(1, -2).expand(k, -1, -1), matrix.mT))
        return product.unflatten(1, values.shape[1:-1])

    values, tangents = architecture.map_inputs(inputs), architecture.map_tangents(inputs, input_tangents)
    for index, (matrix, bias) in enumerate(architecture.split(field.weight)):
        if index > 0:
            values, tangents = activation.function(values), activation.derivative(values) * tangents
        values, tangents = multiply(values, matrix), multiply(tangents, matrix)
        if bias is not None:
            values = values + bias.reshape(k, *[1] * (values.ndim - 2), bias.shape[-1])
    return values, tangents


def _push_through_callable(basis: Basis, inputs: Tensor, input_tangents: Tensor) -> tuple[Tensor, Tensor]:
    if input_tangents.shape[1] == 0:
        values = basis(inputs[:, 0])[:, None]
        return values, values[:, :0]
    # Inference mode turns forward-mode gradients off, and its tensors cannot carry them.
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
        primal = inputs[:, 0].clone()
        push = torch.vmap(lambda tangent: torch.func.jvp(basis, (primal,), (tangent,))[:2], in_dims=1)
        values, tangents = push(input_tangents.clone())
    return values[0, :, None], tangents.movedim(0, 1)


_get_jvp = lru_cache(maxsize=64)(build_jvp)


def _push_through_physics(physics: Expression, inputs: Tensor, input_tangents: Tensor) -> tuple[Tensor, Tensor]:
    jvp_inputs = torch.cat([inputs.expand_as(input_tangents), input_tangents], dim=-1)
    return evaluate_expression(physics, inputs), evaluate_expression(_get_jvp(physics), jvp_inputs)


def _apply_to_dual(rule: TangentRule, has_time: bool, inputs: Tensor) -> Tensor:
    tangents = inputs[:, 1:]
    if has_time:  # the time input is a constant
        tangents = functional.pad(tangents[..., 1:], (1, 0))
    return torch.cat(rule(inputs[:, :1], tangents), dim=1)


def _mix_dual(values: Tensor, coefficients: Tensor | None, coefficient_tangents: Tensor | None) -> Tensor:
    mixed = mix_nets(values, coefficients)
    if coefficient_tangents is None:
        return mixed
    return torch.cat([mixed[:, :1], mixed[:, 1:] + mix_nets(values[:, :1], coefficient_tangents)], dim=1)


def _move_tangent_axis(seed: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`[..., n]` to `[n, *shape]`."""
    return seed.expand(*shape, -1).movedim(-1, 0)


def _make_dual(value: Tensor, seed: Tensor | None, shape: tuple[int, ...], tangent_count: int) -> Tensor:
    tangents = value.new_zeros((tangent_count, *shape)) if seed is None else _move_tangent_axis(seed, shape)
    return torch.cat([value.expand(1, *shape), tangents])


def integrate_tangents(nets: Nets, problem: Problem, operands: Operands, seeds: Seeds) -> tuple[Tensor, Tensor]:
    """The result of `integrate` with fixed steps, and its tangents along a last axis."""
    rule = partial(_push_through_mlps, nets) if isinstance(nets, VectorField) else partial(_push_through_callable, nets)
    basis = partial(_apply_to_dual, rule, operands.start is not None)
    return integrate_duals(basis, partial(compute_increment, basis, problem.tableau), problem, operands, seeds)


def integrate_duals(
    basis: Basis, compute_net_increments: Callable[..., Tensor], problem: Problem, operands: Operands, seeds: Seeds
) -> tuple[Tensor, Tensor]:
    """`basis` and `compute_net_increments` are as for `roll_out`, on dual tensors `[k or 1, 1 + n, ..., size]`.

    Each of the 1 + n rows has the time input's value, so `basis` must take that input's tangents as zero.
    """
    x, dt, start, controls, coefficients = operands
    batch, n = problem.batch, seeds.get_tangent_count()
    x = _make_dual(x, seeds.x, (*batch, x.shape[-1]), n)
    if controls is not None:
        control_shape = controls.shape[-1 if problem.mix == "none" else -2 :]
        controls = _make_dual(controls, seeds.controls, (*batch, *control_shape), n)
    dual_problem, dual_operands = problem._replace(batch=(1 + n, *batch)), Operands(x, dt, start, controls)
    if problem.mix == "none":
        result = integrate(basis, dual_problem, dual_operands)
    else:
        coefficient_tangents, physics = seeds.coefficients, None
        if coefficient_tangents is not None:
            coefficient_tangents = _move_tangent_axis(coefficient_tangents, (*batch, -1, -1))
        mix = partial(_mix_dual, coefficients=coefficients, coefficient_tangents=coefficient_tangents)
        if problem.physics is not None:
            physics = partial(_apply_to_dual, partial(_push_through_physics, problem.physics), start is not None)
        result = roll_out(basis, compute_net_increments, dual_problem, dual_operands, mix, physics)
    return result[0].clone(), result[1:].movedim(0, -1).contiguous()
