"""`accelerate`, and the location of the nets in each supported library. Libraries are detected by duck typing."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from ..models.dynamics import Dynamics
from ..ops.grouped_mlp import GroupedMLP
from ..tracing.match import guess_io_sizes
from ..tracing.reachability import take_snapshot
from ..tracing.trace_cache import trace_without_side_effects
from ..tracing.tracer import UnsupportedModel
from .fused_forward import FusedForward

Model = TypeVar("Model", bound=nn.Module)
Inputs = Tensor | tuple[Tensor, ...]


@overload
def accelerate(model: Model, example: Inputs | None = None) -> Model: ...
@overload
def accelerate(model: Sequence[nn.Module], example: Inputs | None = None) -> nn.ModuleList: ...
def accelerate(model: Any, example: Inputs | None = None) -> nn.Module:
    """Makes a function encoder's nets run fused, in place. Its class, Parameters and `state_dict` are unchanged.

    Args:
        model: An encoder of FunctionEncoder, function-encoder or NeuroMANCER, or its basis. A list of MLPs is
            returned as a callable `ModuleList` whose output is `[..., outputs, k]`.
        example: An input of the nets. Needed only for a custom integrator whose inputs are not `(x, dt)`,
            `(x, u, dt)` or `(x, dt, u)`. In `(x, dt)`, x may hold the controls too.

    Raises:
        UnsupportedModel: If a part cannot be shown to equal a fused op. The model is then left unmodified.
    """
    if isinstance(model, list | tuple) and all(isinstance(net, nn.Module) for net in model):
        model = nn.ModuleList(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module or a list of them, got {type(model).__name__}")

    replacements = {
        name: replacement
        for name, replacement in _build_replacements(model)
        if not isinstance(replacement.owner, GroupedMLP | Dynamics)  # these are already fused
    }
    # Validate all replacements before installing any, so that an error leaves the model unmodified.
    for name, replacement in replacements.items():
        try:
            _validate_replacement(name, replacement, example)
        except UnsupportedModel as error:
            raise UnsupportedModel(f"cannot accelerate {name}: {error}") from None
    for replacement in replacements.values():
        setattr(replacement.owner, replacement.method_name, replacement)
    return model


def _build_replacements(model: nn.Module) -> Iterator[tuple[str, FusedForward]]:
    """Yields a name for error messages and a `FusedForward`, for each method of `model` that evaluates nets."""
    basis = getattr(model, "basis_functions", None)
    if isinstance(basis, nn.ModuleList) and hasattr(model, "forward_basis_functions"):  # NeuroMANCER
        yield "basis_functions", FusedForward(model, method_name="forward_basis_functions", nets_path="basis_functions")
    elif isinstance(basis, nn.Module) and not isinstance(basis, nn.ModuleList):  # FunctionEncoder, function-encoder
        yield "basis_functions", FusedForward(basis)
    else:
        yield type(model).__name__, FusedForward(model)
        return
    for name in ("average_function", "residual_function"):
        function = getattr(model, name, None)
        # A module without Parameters is an analytic model, not a net.
        if isinstance(function, nn.Module) and list(function.parameters()):
            yield name, FusedForward(function)


def _validate_replacement(name: str, replacement: FusedForward, example: Inputs | None) -> None:
    """Raises `UnsupportedModel` unless a trace succeeds on `example` or, if that is None, on a guessed input."""
    instance_attributes = vars(replacement.owner)
    installed_method = instance_attributes.get(replacement.method_name, replacement)
    if not isinstance(installed_method, FusedForward):
        raise UnsupportedModel(f"its {replacement.method_name} has already been replaced")

    nets = replacement.owner.get_submodule(replacement.nets_path)
    candidates = _guess_inputs(nets) if example is None else [example]
    errors = []
    try:
        snapshot = take_snapshot([replacement.owner], replacement.method_name)
    except UnsupportedModel as error:
        # The search also covers code that never runs, so this is no proof that the model is unsupported.
        warnings.warn(f"{name} runs unfused: {error}", stacklevel=3)
        return
    for inputs in candidates:
        tensors = [inputs] if isinstance(inputs, Tensor) else inputs
        takes_tuple = tensors is inputs and not _requires_several_arguments(replacement)
        try:
            if trace_without_side_effects(snapshot, partial(replacement.trace, tensors, takes_tuple)) is None:
                message = f"{name} runs unfused for as long as its forward pass changes attributes or globals"
                warnings.warn(message, stacklevel=3)
            return
        except UnsupportedModel as error:
            errors.append(error)
    # An error with a __cause__ was raised by the model's own code, most likely because the guessed inputs were wrong.
    for candidate_error in errors:
        if candidate_error.__cause__ is None:
            raise candidate_error
    raise errors[0]


def _requires_several_arguments(replacement: FusedForward) -> bool:
    """Whether the method is like `forward(self, x, u)`, and not like `forward(self, inputs)`."""
    parameters = inspect.signature(getattr(type(replacement.owner), replacement.method_name)).parameters.values()
    required_count = sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in parameters
    )
    return required_count > 2  # including self


def _guess_inputs(nets: nn.Module) -> Iterator[Inputs]:
    """Yields uninitialized inputs in each of the common calling conventions. Only their shapes are used."""
    n_inputs, state_dim = guess_io_sizes(nets)
    has_integrator = any(hasattr(module, "integrator") for module in nets.modules())
    for batch_shape in (1, 1), (1,):
        if has_integrator:
            yield from _guess_integrator_inputs(batch_shape, n_inputs, state_dim)
        else:
            yield torch.empty(*batch_shape, n_inputs)


def _guess_integrator_inputs(batch_shape: tuple[int, ...], n_inputs: int, state_dim: int) -> Iterator[Inputs]:
    x = torch.empty(*batch_shape, state_dim)
    # The inputs besides the state are controls, except that one may be the time.
    max_control_dim = n_inputs - state_dim
    min_control_dim = max(max_control_dim - 1, 1)
    for dt in torch.empty(batch_shape), torch.empty(*batch_shape, 1):
        yield x, dt
        for control_dim in range(min_control_dim, max_control_dim + 1):
            controls = torch.empty(*batch_shape, control_dim)
            yield x, controls, dt
            yield x, dt, controls
            yield torch.empty(*batch_shape, state_dim + control_dim), dt
