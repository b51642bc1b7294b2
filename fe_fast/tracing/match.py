"""Matches a forward pass to a fused op, verifies the match numerically, and runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import pure_torch
from ..core._compat import flatten_tensors, get_hooks
from ..core.architecture import Architecture
from ..core.operands import Operands
from ..core.problem import Problem, VectorField
from ..core.tableaus import EULER, Tableau
from .formula import STATE, TIME, Formula, InputLayout, extract_formula, find_state_segment
from .segments import Segment, SplitRequest
from .tracer import Concatenation, Tracer, UnsupportedModel

Integrator = Callable[[VectorField, Problem, Operands], Tensor]


class Match:
    """Computes the same function as the traced forward pass, from the current values of the same Parameters."""

    def __init__(
        self, formula: Formula, segments: Sequence[Segment], parameters: list[nn.Parameter], n_operations: int
    ) -> None:
        self.formula = formula
        self.segments = segments
        self.parameters = parameters
        self.n_operations = n_operations  # torch calls in the unfused forward pass
        self.architecture = Architecture.from_key(formula.architecture)
        self.tableau = Tableau.from_key(formula.tableau) if formula.tableau else EULER
        self.is_batched = parameters[0].ndim == 3  # each Parameter holds one layer of all the nets
        self.n_nets = sum(map(torch.numel, parameters)) // self.architecture.n_parameters
        self.output_shape: tuple[int, ...] = ()  # excludes the batch axes
        self._numpy_views: tuple[list[int], list[np.ndarray]] = [], []  # (data pointers, views), replaced together
        self._input_sources = [source for source, _ in formula.inputs]
        self._control_sources = [source for source in self._input_sources if source > STATE]
        self._column_order = _compute_column_order(formula.inputs) if formula.tableau else None

    def stack_weights(self, parameters: Sequence[Tensor] | None = None) -> VectorField:
        """Packs `parameters`, by default the matched ones, into one `[n_nets, n_parameters]` weight."""
        architecture = self.architecture
        tensors = parameters or self.parameters
        if self.is_batched:
            weight = torch.cat([tensor.flatten(1) for tensor in tensors], dim=1)
        else:
            # NumPy concatenates many small arrays four times as fast as torch, but records no gradient.
            can_use_numpy = parameters is None and not torch.is_grad_enabled()
            views = self._get_numpy_views() if can_use_numpy else None
            if views:
                weight = torch.from_numpy(np.concatenate(views).reshape(-1, architecture.n_parameters))
            else:
                weight = flatten_tensors(tensors).view(-1, architecture.n_parameters)
        if self._column_order:
            first_weight = architecture.split(weight)[0][0]
            reordered = first_weight[..., self._column_order].flatten(1)
            weight = torch.cat([reordered, weight[:, reordered.shape[1] :]], dim=1)
        return VectorField(architecture, weight)

    def _get_numpy_views(self) -> list[np.ndarray]:
        """Returns a flat view of each Parameter, or [] if NumPy cannot view them all.

        A view shares its Parameter's memory, so it is valid until that Parameter's data pointer changes.
        """
        parameters = self.parameters
        if not (parameters[0].is_cpu and all(map(Tensor.is_contiguous, parameters))):
            return []
        data_pointers = list(map(Tensor.data_ptr, parameters))
        cached_pointers, views = self._numpy_views
        if data_pointers != cached_pointers:
            views = []
            if all(map(_supports_numpy_view, parameters)):
                views = [np.from_dlpack(parameter.detach().view(-1)) for parameter in parameters]
            self._numpy_views = data_pointers, views
        return views

    def run(self, integrate: Integrator, nets: VectorField, arguments: Sequence[Tensor]) -> Tensor:
        """Runs the fused op. `arguments` must have the traced shapes, except for the sizes of the batch axes."""
        formula = self.formula
        arguments = [segment.select(arguments) for segment in self.segments]
        x = arguments[STATE]
        batch_shape = tuple(x.shape)[:-1]
        if formula.tableau is None:
            operands = Operands(_concatenate_arguments(arguments, self._input_sources, batch_shape))
        else:
            dt = x.new_ones(()) if formula.dt_index is None else arguments[formula.dt_index]
            if dt.ndim == x.ndim:
                dt = dt.squeeze(-1)
            start_time = x.new_zeros(()) if TIME in self._input_sources else None
            controls = None
            if self._control_sources:
                controls = _concatenate_arguments(arguments, self._control_sources, batch_shape)
            operands = Operands(x, dt, start_time, controls)

        result = integrate(nets, Problem(self.tableau, "none", batch_shape), operands)
        if formula.adds_state:
            result = result + x[..., None]
        if len(formula.outputs) > 1:
            copies = [_concatenate_arguments(arguments, [index], batch_shape) for index in formula.outputs]
            parts = [copy[..., None].expand(*copy.shape, self.n_nets) for copy in copies]
            parts[formula.outputs.index(STATE)] = result
            result = torch.cat(parts, dim=-2)
        if result.shape[len(batch_shape) :] != self.output_shape:
            result = result.reshape(*batch_shape, *self.output_shape)
        return result


def _compute_column_order(inputs: InputLayout) -> list[int] | None:
    """Returns the first layer's columns in the kernels' order [time, state, controls], or None if already in order."""
    time_columns: list[int] = []
    state_columns: list[int] = []
    control_columns: list[int] = []
    offset = 0
    for source, width in inputs:
        columns = range(offset, offset + width)
        offset += width
        if source == TIME:
            time_columns += columns
        elif source == STATE:
            state_columns += columns
        else:
            control_columns += columns
    order = time_columns + state_columns + control_columns
    return None if order == sorted(order) else order


def _supports_numpy_view(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.is_cpu and parameter.dtype in (torch.float32, torch.float64)


def _concatenate_arguments(arguments: Sequence[Tensor], indices: list[int], batch_shape: tuple[int, ...]) -> Tensor:
    """Concatenates the arguments at `indices` along the feature axis. One without that axis becomes one column."""
    parts = []
    for index in indices:
        part = arguments[index]
        if part.ndim <= len(batch_shape):
            part = part.expand(batch_shape)[..., None]
        parts.append(part)
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def find_match(root: nn.Module, forward: Callable[..., Any], shapes: Sequence[tuple[int, ...]]) -> Match:
    """Traces `forward`, whose Parameters belong to `root`, on random arguments of `shapes`.

    All axes of the first argument but its last are batch axes.
    """
    for name, module in root.named_modules():
        if name and any(get_hooks(module)):
            raise UnsupportedModel(f"{name} ({type(module).__name__}) has hooks, which a fused op would skip")
    batch_ndim = len(shapes[0]) - 1
    widths = [shape[-1] if len(shape) > batch_ndim else 1 for shape in shapes]
    segments = [Segment(index, 0, width, is_whole=True) for index, width in enumerate(widths)]
    while True:
        try:
            return _match_segments(root, forward, shapes, segments)
        except SplitRequest as request:
            segments = request.apply(segments)


def _match_segments(
    root: nn.Module, forward: Callable[..., Any], shapes: Sequence[tuple[int, ...]], segments: list[Segment]
) -> Match:
    tracer, arguments, expected = _trace_forward(root, forward, shapes, segments)
    state_index = find_state_segment(tracer, _get_net_outputs(tracer, expected)[0])
    if state_index != STATE:
        segments = [segments[state_index], *segments[:state_index], *segments[state_index + 1 :]]
        tracer, arguments, expected = _trace_forward(root, forward, shapes, segments)

    match = _build_match(root, tracer, _get_net_outputs(tracer, expected))
    if len(match.tableau.b) == 1 and match.formula.tableau and segments[STATE].width > match.architecture.n_outputs:
        raise SplitRequest(STATE, [match.architecture.n_outputs])  # an Euler increment need not slice its input
    batch_ndim = len(shapes[0]) - 1
    match.output_shape = tuple(expected.shape[batch_ndim:])
    _verify_match(match, tracer, arguments, expected)
    if tracer.reads_sizes:  # a constant in the formula may have been computed from a batch size
        other_shapes = [tuple(size + (axis < batch_ndim) for axis, size in enumerate(shape)) for shape in shapes]
        _verify_match(match, *_trace_forward(root, forward, other_shapes, segments))
    return match


def _trace_forward(
    root: nn.Module, forward: Callable[..., Any], shapes: Sequence[tuple[int, ...]], segments: list[Segment]
) -> tuple[Tracer, list[Tensor], Tensor]:
    """Returns the tracer, the random arguments and the result."""
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad():
        arguments = [torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu") for shape in shapes]
        with Tracer(root, generator, arguments, segments) as tracer:
            try:
                result = forward(*arguments)
            except UnsupportedModel:
                raise
            except Exception as error:  # the model's own code can raise any type
                raise UnsupportedModel(f"the model fails on inputs of shapes {list(shapes)}: {error!r}") from error
    if not isinstance(result, Tensor):
        raise UnsupportedModel(f"the model returns a {type(result).__name__}, not a tensor")
    return tracer, arguments, result


def _get_net_outputs(tracer: Tracer, result: Tensor) -> tuple[Any, ...]:
    """Returns the symbolic output of each net."""
    value = tracer.get_value(result)
    if isinstance(value, Concatenation) and value.operation == "stack":
        return value.parts
    if isinstance(value, dict | Concatenation):
        return (value,)
    raise UnsupportedModel("the model's result is neither a net's output nor a stack of net outputs")


def _build_match(root: nn.Module, tracer: Tracer, net_outputs: Sequence[Any]) -> Match:
    """Extracts each net's formula from its symbolic output, and checks that all are equal."""
    formulas = []
    parameters = []
    for index, net_output in enumerate(net_outputs):
        try:
            formula, net_parameters = extract_formula(tracer, net_output)
        except UnsupportedModel as error:
            raise UnsupportedModel(f"net {index} {error}") from None
        formulas.append(formula)
        parameters += net_parameters
        for field, expected, actual in zip(Formula._fields, formulas[0], formula, strict=True):
            if actual != expected:
                raise UnsupportedModel(
                    f"net {index} differs from net 0 in its {field}: expected {expected}, got {actual}"
                )

    dtype, device = parameters[0].dtype, parameters[0].device
    for name, parameter in root.named_parameters():
        if parameter.dtype != dtype or parameter.device != device:
            raise UnsupportedModel(
                f"{name} is {parameter.dtype} on {parameter.device}, but the first layer is {dtype} on {device}"
            )
    return Match(formulas[0], tracer.segments, parameters, tracer.n_operations)


def _verify_match(match: Match, tracer: Tracer, arguments: Sequence[Tensor], expected: Tensor) -> None:
    """Raises `UnsupportedModel` unless the fused op reproduces `expected` from the traced arguments and proxies."""
    try:
        proxies = [tracer.proxy_parameters[id(parameter)] for parameter in match.parameters]
        actual = match.run(pure_torch.integrate, match.stack_weights(proxies), arguments)
    except (RuntimeError, IndexError) as error:
        raise UnsupportedModel(f"the fused op does not support the model's tensor layout: {error}") from error
    has_valid_shapes = _has_consistent_widths(match, arguments) and actual.shape == expected.shape
    if not (has_valid_shapes and torch.allclose(actual, expected, rtol=1e-9, atol=1e-11)):
        raise UnsupportedModel("the model's forward differs from the fused op on random inputs")


def _has_consistent_widths(match: Match, arguments: Sequence[Tensor]) -> bool:
    """Whether each input of the net is an entire segment, and an integrated net's output is as wide as the state."""
    widths = dict(match.formula.inputs)
    if match.formula.tableau is not None and widths[STATE] != match.architecture.n_outputs:
        return False
    batch_ndim = arguments[0].ndim - 1
    arguments = [segment.select(arguments) for segment in match.segments]
    if arguments[STATE].ndim <= batch_ndim:
        return False
    for source, width in widths.items():
        if source == TIME:
            continue
        argument = arguments[source]
        is_scalar = width == 1 and argument.ndim in (0, batch_ndim)  # for all samples, or for each
        if argument.shape[-1:] != (width,) and not is_scalar:
            return False
    return True


def guess_io_sizes(root: nn.Module) -> tuple[int, int]:
    """Estimates the nets' input and output sizes from the first and last weight matrices, to shape trace inputs."""
    matrices = [parameter for parameter in root.parameters() if parameter.ndim > 1]
    if not matrices:
        raise UnsupportedModel(f"{type(root).__name__} has no linear layer")
    return matrices[0].shape[-1], matrices[-1].shape[-2]


def match_mlps(modules: nn.ModuleList) -> Match:
    """Matches a list of plain MLPs, each of which maps `[N, inputs]` to `[N, outputs]`."""

    def forward(x: Tensor) -> Tensor:
        return torch.stack([module(x) for module in modules], dim=-1)

    n_inputs, _ = guess_io_sizes(modules)
    match = find_match(modules, forward, shapes=[(5, n_inputs)])
    expected_shape = (match.architecture.n_outputs, len(modules))
    if match.formula.tableau or match.output_shape != expected_shape:
        raise UnsupportedModel("the nets are not plain MLPs: each applies operations other than its layers")
    return match
