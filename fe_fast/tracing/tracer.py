"""Runs a forward pass on proxy tensors, and records its result as polynomials in its arguments and its MLP calls.

Only linear layers, activations, arithmetic, column slices and shape operations are allowed, so a forward pass cannot
branch on its data or contain an undetected clamp. Shape operations are not modelled: the numerical check in
`find_match` covers them.
"""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core._compat import tree_leaves, tree_map
from ..core.architecture import ACTIVATIONS
from .segments import SLICING_OPS, Segment, SplitRequest, find_column_ranges


class UnsupportedModel(ValueError):
    """A part of a model cannot be shown to equal a fused op."""


# A sorted tuple of variable indices, which stands for their product; () is the constant term. Variable i is segment i
# of the arguments if i < n_segments, and otherwise the output of `Tracer.calls[i - n_segments]`.
Monomial = tuple[int, ...]
# Maps each monomial to its coefficient.
Polynomial = dict[Monomial, float]


class Concatenation(NamedTuple):
    """The symbolic result of `torch.cat` or `torch.stack`."""

    operation: str  # "cat" or "stack"
    parts: tuple[Any, ...]  # each is a Polynomial; in a stack it can also be a cat
    widths: tuple[int, ...]  # the size of each part's last axis


class NetCall(NamedTuple):
    """An MLP, or its first layers, applied to `inputs`."""

    inputs: Concatenation
    layers: tuple[tuple[nn.Parameter, nn.Parameter | None], ...]  # (weight, bias)
    activations: tuple[str, ...]

    @property
    def ends_with_activation(self) -> bool:
        return len(self.activations) == len(self.layers)


_SIZE_OPS = {"shape", "size", "numel", "len"}
_METADATA_OPS = {*_SIZE_OPS, "dim", "ndim", "dtype", "device", "is_cuda", "is_floating_point"}
_METADATA_OPS |= {"grad_fn"}  # read when a ParameterList is sliced
_SHAPE_OPS = {"view", "reshape", "unsqueeze", "unflatten", "flatten", "expand", "expand_as", "repeat", "transpose"}
_SHAPE_OPS |= {"permute", "movedim", "T", "mT", "t", "contiguous", "clone"}
_ZEROS_OPS = {"zeros", "zeros_like", "new_zeros"}
_ONES_OPS = {"ones", "ones_like", "new_ones"}
_ARITHMETIC_OPS = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg"}
_DEFAULT_ACTIVATION_OPTIONS: dict[str, dict[str, Any]] = {
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1, "threshold": 20},
}


class Tracer(TorchFunctionMode):
    """Assigns each tensor a symbolic value: a `Polynomial`, a `Concatenation` or a Parameter.

    Parameters are replaced by random float64 proxies, so that special values such as zero cannot mask a difference.
    """

    def __init__(
        self, root: nn.Module, generator: torch.Generator, arguments: Sequence[Tensor], segments: Sequence[Segment]
    ) -> None:
        super().__init__()
        self.module_names = {id(module): name for name, module in root.named_modules()}
        self.segments = segments
        self.n_segments = len(segments)
        self._batch_shape = arguments[0].shape[:-1]
        self.n_operations = 0
        self.reads_sizes = False
        self.calls: list[NetCall] = []
        self.proxy_parameters: dict[int, Tensor] = {}  # by the id of the Parameter
        # Maps id(tensor) to (tensor, symbolic value). The tensor is kept alive so that its id is not reused.
        self._values: dict[int, tuple[Tensor, Any]] = {}
        for parameter in root.parameters():
            noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float64, device="cpu")
            fan_in = parameter.shape[-1] if parameter.ndim else 1
            proxy = noise / fan_in**0.5
            self.proxy_parameters[id(parameter)] = proxy
            self._values[id(proxy)] = proxy, parameter
        for index, argument in enumerate(arguments):
            own_segments = sorted(segment for segment in segments if segment.argument == index)
            columns: list[tuple[Polynomial, int]] = [
                ({(segments.index(segment),): 1.0}, segment.width) for segment in own_segments
            ]
            self._values[id(argument)] = argument, _concatenate_columns(columns)

    def get_value(self, operand: Any) -> Any:
        """Returns the symbolic value of a tensor or a number."""
        if isinstance(operand, Real):
            return {(): float(operand)}
        if id(operand) not in self._values:
            self.raise_unsupported("uses a tensor that is neither an input nor a layer's Parameter")
        _, value = self._values[id(operand)]
        if isinstance(value, SplitRequest):
            raise value
        return value

    def get_net_call(self, value: Any) -> NetCall | None:
        """Returns the call whose unscaled output is `value`, if there is one."""
        variable = get_single_variable(value) if isinstance(value, dict) else None
        if variable is None or variable < self.n_segments:
            return None
        return self.calls[variable - self.n_segments]

    def raise_unsupported(self, reason: str) -> NoReturn:
        """Raises `UnsupportedModel`, naming the innermost module on the call stack."""
        frame = inspect.currentframe()
        while frame is not None:
            module = frame.f_locals.get("self")
            if id(module) in self.module_names:
                location = f"{self.module_names[id(module)]} ({type(module).__name__})".strip()
                raise UnsupportedModel(f"{location} {reason}")
            frame = frame.f_back
        raise UnsupportedModel(f"the model {reason}")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _get_op_name(func)
        if name in _METADATA_OPS:
            self.reads_sizes |= name in _SIZE_OPS
            return func(*args, **kwargs)
        if not torch.is_grad_enabled() or name == "set_grad_enabled":
            self.raise_unsupported("disables gradients, or calls a custom autograd Function")
        args, kwargs = tree_map(lambda leaf: self.proxy_parameters.get(id(leaf), leaf), (args, kwargs))
        self.n_operations += 1
        if name == "dropout" and kwargs["p"] == 0:
            return args[0]
        is_in_place = func.__name__ == f"{name}_"
        if is_in_place and self.get_net_call(self.get_value(args[0])) is None:
            self.raise_unsupported(f"calls the in-place op {name}_ on a tensor that is not a layer's output")
        if name in SLICING_OPS and not _is_shape_op(name, args, kwargs):
            values = self._interpret_slicing(name, func, args, kwargs)
        else:
            values = [self._interpret_op(name, args, kwargs)]
        result = func(*args, **kwargs)
        for tensor, value in zip(result if isinstance(result, tuple | list) else [result], values, strict=True):
            self._values[id(tensor)] = tensor, value
        return result

    def _interpret_op(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Returns the symbolic value of the op's result."""
        if name in _ZEROS_OPS:
            return {}
        if name in _ONES_OPS:
            return {(): 1.0}
        if _is_shape_op(name, args, kwargs):
            return self.get_value(args[0])
        if name in ("cat", "concat", "concatenate"):
            return self._interpret_cat(args[0], args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0)))
        if name == "stack":
            parts = tuple(_concatenate_columns(self._get_columns(tensor)) for tensor in args[0])
            return Concatenation("stack", parts, tuple(tensor.shape[-1] for tensor in args[0]))
        if name == "pad" and len(args[1]) == 2 and kwargs.get("mode") == "constant" and not kwargs.get("value"):
            left_width, right_width = args[1]
            return _concatenate_columns([({}, left_width), *self._get_columns(args[0]), ({}, right_width)])
        if name == "linear":
            return self._interpret_linear(*args, **kwargs)
        if name == "einsum":
            operands = tree_leaves(args[1:])
            if len(operands) == 2:
                layer_input, weight = sorted(operands, key=self._is_parameter)
                return self._interpret_linear(layer_input, weight)
        if name in ACTIVATIONS:
            return self._interpret_activation(name, args, kwargs)
        if name in _ARITHMETIC_OPS and not kwargs:
            return self._interpret_arithmetic(name, args)
        self.raise_unsupported(f"calls {name}, which is not part of a plain MLP or a Runge-Kutta step")

    def _interpret_cat(self, tensors: Sequence[Tensor], dim: int) -> Polynomial | Concatenation:
        columns = []
        for tensor in tensors:
            tensor_columns = self._get_columns(tensor)
            # In a batched module the features are followed by an axis of nets, as in [..., features, k].
            if len(tensor_columns) == 1 and tensor.ndim == len(self._batch_shape) + 2:
                tensor_columns = [(tensor_columns[0][0], tensor.shape[dim])]
            columns += tensor_columns
        return _concatenate_columns(columns)

    def _record_call(self, call: NetCall) -> Polynomial:
        """Allocates a variable for the output of `call`, and returns it as a polynomial."""
        variable = self.n_segments + len(self.calls)
        self.calls.append(call)
        return {(variable,): 1.0}

    def _is_parameter(self, operand: Any) -> bool:
        return isinstance(self.get_value(operand), nn.Parameter)

    def _get_polynomial(self, operand: Any) -> Polynomial:
        value = self.get_value(operand)
        if not isinstance(value, dict):
            self.raise_unsupported("does arithmetic on a Parameter or on the result of stack")
        return value

    def _get_columns(self, operand: Any, boundaries: Sequence[int] = ()) -> list[tuple[Polynomial, int]]:
        """Returns (polynomial, width) for each range of the last axis. No range extends across `boundaries`."""
        value = self.get_value(operand)
        if isinstance(value, Concatenation) and value.operation == "cat":
            parts, widths = value.parts, value.widths
        else:
            parts, widths = (self._get_polynomial(operand),), (_get_width(operand),)
        columns = []
        for part, (start, stop) in zip(parts, pairwise([0, *accumulate(widths)]), strict=True):
            offsets = sorted({boundary - start for boundary in boundaries if start < boundary < stop})
            if offsets:
                self._require_equal_columns(part, stop - start, offsets)
            columns += [(part, end - begin) for begin, end in pairwise([0, *offsets, stop - start])]
        return columns

    def _require_equal_columns(self, polynomial: Polynomial, width: int, offsets: list[int]) -> None:
        """If the columns of `polynomial` differ by those of an argument, requests that it is split at `offsets`."""
        for variable in sorted({variable for monomial in polynomial for variable in monomial}):
            if variable >= self.n_segments:
                self.raise_unsupported("slices the output of a layer, or adds it to parts of the state separately")
            if self.segments[variable].width == width:
                raise SplitRequest(variable, offsets)

    def _interpret_slicing(self, name: str, func: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns the symbolic value of each of the op's results."""
        tensor = args[0]
        has_feature_axis = tensor.ndim > 0 and tensor.shape[:-1] == self._batch_shape
        results = find_column_ranges(name, func, args, kwargs) if has_feature_axis else None
        if results is None:
            self.raise_unsupported(f"calls {name}, which may select only fixed columns of the last axis")
        return [self._select_columns(tensor, ranges) for ranges in results]

    def _select_columns(
        self, tensor: Tensor, ranges: list[tuple[int, int]]
    ) -> Polynomial | Concatenation | SplitRequest:
        try:
            columns = self._get_columns(tensor, [boundary for pair in ranges for boundary in pair])
        except SplitRequest as request:
            return request  # raised on first use, so that the unused results of `unbind` do not split the state
        starts = [0, *accumulate(width for _, width in columns)]
        groups = [columns[starts.index(start) : starts.index(stop)] for start, stop in ranges]
        return _concatenate_columns([part for group in groups for part in group])

    def _interpret_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Polynomial:
        """The parameter names are those of `torch.nn.functional.linear`, which accepts them as keywords."""
        input_value = self.get_value(input)
        weight_value = self.get_value(weight)
        bias_value = None if bias is None else self.get_value(bias)
        layer = (weight_value, bias_value)
        if not all(isinstance(value, nn.Parameter) for value in layer if value is not None):
            self.raise_unsupported("has a linear layer whose weight or bias is not a Parameter")

        call = self.get_net_call(input_value)
        if call is not None and call.ends_with_activation:
            return self._record_call(call._replace(layers=(*call.layers, layer)))

        # This is the first layer of a new call.
        if isinstance(input_value, Concatenation) and input_value.operation == "cat":
            inputs = input_value
        else:
            inputs = Concatenation("cat", parts=(self._get_polynomial(input),), widths=(weight_value.shape[-1],))
        return self._record_call(NetCall(inputs, layers=(layer,), activations=()))

    def _interpret_activation(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> Polynomial:
        defaults = _DEFAULT_ACTIVATION_OPTIONS.get(name, {})
        positional_options = dict(zip(defaults, args[1:], strict=False))
        options = {**defaults, **positional_options, **kwargs}
        if any(options[option] != default for option, default in defaults.items()):
            self.raise_unsupported(f"calls {name} with {options}, but only {defaults} is supported")
        call = self.get_net_call(self.get_value(args[0]))
        if call is None or call.ends_with_activation:
            self.raise_unsupported(f"applies {name} to a tensor that is not a linear layer's output")
        return self._record_call(call._replace(activations=(*call.activations, name)))

    def _interpret_bias_add(self, layer_output: Tensor, bias: Tensor) -> Polynomial | None:
        """Folds `bias` into the layer that produced `layer_output`. Returns None unless that layer has no bias yet."""
        call = self.get_net_call(self.get_value(layer_output))
        if call is None or call.ends_with_activation:
            return None
        weight, existing_bias = call.layers[-1]
        if existing_bias is not None:
            return None
        last_layer = (weight, self.get_value(bias))
        return self._record_call(call._replace(layers=(*call.layers[:-1], last_layer)))

    def _interpret_arithmetic(self, name: str, args: Any) -> Polynomial | Concatenation:
        if name == "add" and self._is_parameter(args[1]):
            biased_output = self._interpret_bias_add(args[0], args[1])
            if biased_output is not None:
                return biased_output

        if name == "neg":
            name, args = "mul", (args[0], -1)
        left_columns, right_columns = map(self._get_columns, args)
        if len(left_columns) == len(right_columns) == 1:
            return self._apply_arithmetic(name, left_columns[0][0], right_columns[0][0])

        if _get_width(args[0]) == 1:
            left_columns *= len(right_columns)
        elif _get_width(args[1]) == 1:
            right_columns *= len(left_columns)
        else:
            boundaries = [*accumulate(width for _, width in left_columns)]
            boundaries += accumulate(width for _, width in right_columns)
            left_columns, right_columns = (self._get_columns(operand, boundaries) for operand in args)
        columns = []
        for (left, left_width), (right, right_width) in zip(left_columns, right_columns, strict=True):
            columns.append((self._apply_arithmetic(name, left, right), max(left_width, right_width)))
        return _concatenate_columns(columns)

    def _apply_arithmetic(self, name: str, left: Polynomial, right: Polynomial) -> Polynomial:
        if name in ("add", "radd"):
            return _add_polynomials(left, right)
        if name == "sub":
            return _add_polynomials(left, _negate_polynomial(right))
        if name == "rsub":
            return _add_polynomials(_negate_polynomial(left), right)
        if name in ("div", "truediv"):
            if list(right) != [()]:
                self.raise_unsupported("divides by a value that is not a constant")
            reciprocal: Polynomial = {(): 1 / right[()]}
            return _multiply_polynomials(left, reciprocal)
        return _multiply_polynomials(left, right)


def get_single_variable(polynomial: Polynomial) -> int | None:
    """Returns i if `polynomial` is exactly variable i with coefficient 1, and otherwise None."""
    if list(polynomial.values()) != [1.0]:
        return None
    (monomial,) = polynomial
    return monomial[0] if len(monomial) == 1 else None


def _get_width(operand: Any) -> int:
    return operand.shape[-1] if isinstance(operand, Tensor) and operand.ndim else 1


def _concatenate_columns(columns: Sequence[tuple[Polynomial, int]]) -> Polynomial | Concatenation:
    """The inverse of `Tracer._get_columns`."""
    if len(columns) > 1:
        columns = [(part, width) for part, width in columns if width]
    if len(columns) == 1:
        return columns[0][0]
    return Concatenation("cat", tuple(part for part, _ in columns), tuple(width for _, width in columns))


def _add_polynomials(left: Polynomial, right: Polynomial) -> Polynomial:
    terms: Polynomial = defaultdict(float, left)
    for monomial, coefficient in right.items():
        terms[monomial] += coefficient
    return _drop_zero_terms(terms)


def _multiply_polynomials(left: Polynomial, right: Polynomial) -> Polynomial:
    terms: Polynomial = defaultdict(float)
    for left_monomial, left_coefficient in left.items():
        for right_monomial, right_coefficient in right.items():
            monomial = tuple(sorted(left_monomial + right_monomial))
            terms[monomial] += left_coefficient * right_coefficient
    return _drop_zero_terms(terms)


def _negate_polynomial(polynomial: Polynomial) -> Polynomial:
    return _multiply_polynomials(polynomial, {(): -1.0})


def _drop_zero_terms(polynomial: Polynomial) -> Polynomial:
    return {monomial: coefficient for monomial, coefficient in polynomial.items() if coefficient}


def _get_op_name(func: Any) -> str:
    """Returns the name without surrounding underscores, so that `add`, `add_` and `__add__` are the same op."""
    is_property_getter = func.__name__ == "__get__"
    op = func.__self__ if is_property_getter else func
    return op.__name__.strip("_")


def _is_shape_op(name: str, args: Any, kwargs: Mapping[str, Any]) -> bool:
    if name == "squeeze":
        # Without a `dim` argument, the axes that it removes depend on the batch sizes.
        return len(args) + len(kwargs) > 1
    if name == "getitem":
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return all(map(_keeps_all_elements, indices))
    return name in _SHAPE_OPS


def _keeps_all_elements(index: Any) -> bool:
    if isinstance(index, slice):
        return index == slice(None)
    return index is None or index is ...
