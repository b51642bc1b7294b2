"""Turns what a user passes as `net` into something that a backend can run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.backward_precision import call_with_backward_precision
from ..backends.pure_torch import Basis, Nets
from ..core.problem import VectorField
from .grouped_mlp import GroupedMLP
from .module_lists import stack_plain_mlps
from .validation import check_weight, is_autocast, make_shape_error, validate_floating, validate_tensor

Field = GroupedMLP | VectorField | Callable[[Tensor], Tensor] | Sequence[Callable[[Tensor], Tensor]]

TIME_INPUTS = (None, "step", "absolute")


def find_vector_field(net: Field) -> VectorField | None:
    """The nets' architecture and stacked weights, or None if they cannot be fused."""
    if isinstance(net, (GroupedMLP, VectorField)):
        return VectorField(net.architecture, net.weight)
    if type(net) is tuple or isinstance(net, (list, nn.ModuleList)):
        return stack_plain_mlps(net)
    return None


def resolve_field(net: Field, name: str, x: Any, n_coefficients: int | None = None) -> tuple[Nets, Tensor]:
    """The nets, and the validated states. A callable's output is checked against `n_coefficients`, if given."""
    nets: Nets | None = find_vector_field(net)
    if isinstance(nets, VectorField):
        check_weight(nets)
        x = validate_tensor(name, x, nets.weight, "the net")
    else:
        x = validate_floating(name, x)
        nets = _wrap_callable(net, n_coefficients, x.shape[-1] if x.ndim else 0)
        if is_autocast(x) and not torch.compiler.is_compiling():
            nets = partial(call_with_backward_precision, nets)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise make_shape_error(name, "[..., d] with d at least 1", x)
    return nets, x


def check_sizes(nets: Nets, name: str, x: Tensor, controls: Tensor | None, time_input: str | None) -> None:
    if time_input not in TIME_INPUTS:
        raise ValueError(f"time_input must be one of {list(TIME_INPUTS)}, got {time_input!r}")
    if not isinstance(nets, VectorField):
        return
    architecture, d = nets.architecture, x.shape[-1]
    if d != architecture.n_outputs:
        raise make_shape_error(name, f"[..., {architecture.n_outputs}], the net's output size", x)
    time, m = int(time_input is not None), 0 if controls is None else controls.shape[-1]
    if time + d + m != architecture.n_inputs:
        raise ValueError(
            f"the net takes {architecture.n_inputs} inputs, got {time + d + m}: "
            f"{time} for time_input={time_input!r}, {d} for the state and {m} for the controls"
        )


def _wrap_callable(net: Any, n_coefficients: int | None, d: int) -> Basis:
    is_list = isinstance(net, Sequence | nn.ModuleList)
    members = net if is_list else [net]
    if len(members) == 0 or not all(map(callable, members)):
        raise TypeError(f"net must be a GroupedMLP, a callable or a list of callables, got {type(net).__name__}")

    def evaluate_nets(inputs: Tensor) -> Tensor:
        """`[..., d, k]`."""
        output = torch.stack([member(inputs) for member in net], dim=-1) if is_list else net(inputs)
        expected = (*inputs.shape[:-1], d)
        values = output[..., None] if output.shape == expected else output
        if values.shape[:-1] != expected or n_coefficients not in (None, values.shape[-1]):
            k = "k" if n_coefficients is None else n_coefficients
            raise make_shape_error(
                "the field's output", f"{list(expected)}, with a last axis of {k} for a basis", output
            )
        return values

    def evaluate_net(index: int, inputs: Tensor) -> Tensor:
        return net[index](inputs) if is_list else evaluate_nets(inputs)[..., index]

    def evaluate_basis(inputs: Tensor) -> Tensor:
        if inputs.shape[0] == 1:
            return evaluate_nets(inputs[0]).movedim(-1, 0)
        return torch.stack([evaluate_net(index, net_inputs) for index, net_inputs in enumerate(inputs.unbind())])

    return evaluate_basis
