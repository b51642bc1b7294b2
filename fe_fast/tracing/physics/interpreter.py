"""Runs a function on real tensors, and records each element that depends on its inputs as a `Scalar`.

The record is kept for each storage, so views and writes through views need no rules.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core._compat import TorchDispatchMode, tree_leaves, tree_map
from ...core.expression_builder import ExpressionBuilder
from ..tracer import UnsupportedModel
from .arrays import ARRAY_OPS
from .elementwise import ELEMENTWISE_OPS, select, to_boolean, truncate

# These read only the shape of their tensor argument.
_EMPTY_OPS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FACTORY_OPS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", *_EMPTY_OPS}
# Each element of their result is 0, or a copy of an element of their first or of a floating-point argument.
_COPY_OPS = {"clone", "cat", "stack", "repeat", "flip", "roll", "tril", "triu", "diag_embed", "block_diag"}
_COPY_OPS |= {"index", "index_select", "gather", "take", "index_put", "_index_put_impl", "index_copy", "scatter"}
_COPY_OPS |= {"select_scatter", "slice_scatter", "select_backward", "slice_backward", "constant_pad_nd"}

_BRANCH_REMEDY = "Use torch.where to branch, and torch's functions in place of those of math and NumPy."
_CONVERSIONS = {"__bool__", "__float__", "__int__", "__index__", "__array__", "__dlpack__", "item", "numpy", "tolist"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}


def raise_untraceable(reason: str) -> NoReturn:
    raise UnsupportedModel(f"cannot trace physics: {reason}")


class PromotionMode(TorchDispatchMode):
    """Lets a function run on float64 CPU inputs, whatever the dtype and device of its constants."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name == "_linalg_check_errors":  # a matrix may be singular at a random state
            return None
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            if name.endswith("_"):
                return func(args[0], *tree_map(lambda leaf: _promote(leaf, args[0].dtype), args[1:]), **kwargs)
            return func(*tree_map(_promote, args), **kwargs)
        if name in _EMPTY_OPS and result.is_floating_point():
            result.fill_(torch.nan)
        return result


def _promote(value: Any, dtype: torch.dtype = torch.float64) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to("cpu", dtype if value.is_floating_point() else value.dtype)


class Interpreter(PromotionMode):
    def __init__(self, builder: ExpressionBuilder) -> None:
        super().__init__()
        self.builder = builder
        # By address: a tensor that keeps the storage alive, and a Scalar for each of its elements. None stands for
        # a value without an expression, such as the index of a maximum.
        self._storages: dict[int, tuple[Tensor, np.ndarray]] = {}

    def is_symbolic(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.numel() > 0 and _get_address(value) in self._storages

    def read(self, tensor: Tensor) -> np.ndarray:
        """The tensor's elements as `Scalar`s."""
        if not self.is_symbolic(tensor):
            return self._convert_constants(tensor)
        _, elements = self._storages[_get_address(tensor)]
        return elements[_compute_storage_indices(tensor)].reshape(tensor.shape)

    def write(self, tensor: Tensor, values: Any) -> None:
        if not tensor.numel():
            return
        if not self.is_symbolic(tensor):
            size = _get_storage_size(tensor)
            if size == tensor.numel():
                elements = np.empty(size, dtype=object)
            else:
                elements = self._convert_constants(tensor.as_strided((size,), (1,), 0))
            self._storages[_get_address(tensor)] = tensor, elements
        _, elements = self._storages[_get_address(tensor)]
        elements[_compute_storage_indices(tensor)] = np.broadcast_to(values, tuple(tensor.shape)).ravel()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise_untraceable(f"it calls {name}, which is random")
        for tensor in tensors:
            if tensor.requires_grad and not self.is_symbolic(tensor) and name not in ("detach", *_FACTORY_OPS):
                raise_untraceable(
                    f"it passes a trainable tensor of shape {list(tensor.shape)} to {name}, and the trace would "
                    "freeze its value. To use it as a constant, call requires_grad_(False) on it."
                )
        is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        is_ignored = is_view or name in ("_linalg_check_errors", *_FACTORY_OPS)
        if is_ignored or not any(map(self.is_symbolic, tensors)):
            return super().__torch_dispatch__(func, types, args, kwargs)

        options = {keyword: value for keyword, value in kwargs.items() if keyword != "out"}
        if name.startswith("bitwise") and all(tensor.dtype == torch.bool for tensor in tensors):
            name = name.replace("bitwise", "logical")
        if name in ELEMENTWISE_OPS:
            values = self._apply_elementwise(name, args, options)
        elif name in ARRAY_OPS:
            values = ARRAY_OPS[name](*[self._read_operand(name, argument) for argument in args], **options)
        elif name in _COPY_OPS:
            values = self._apply_copy(name, func, args, options)
        else:
            return self._apply_decomposition(name, func, args, kwargs)

        results = super().__torch_dispatch__(func, types, args, kwargs)
        result, *other_results = tree_leaves(results)
        if result.is_complex():
            raise_untraceable(f"it calls {name} with complex numbers")
        values = np.frompyfunc(self.builder.to_scalar, 1, 1)(values)
        if result.dtype == torch.bool:
            values = np.frompyfunc(to_boolean, 1, 1)(values)
        elif not result.is_floating_point() and name in ("copy", "_to_copy"):
            values = np.frompyfunc(truncate, 1, 1)(values)
        self.write(result, values)
        for other_result in other_results:
            self.write(other_result, None)
        return results

    def _convert_constants(self, tensor: Tensor) -> np.ndarray:
        if tensor.is_complex():
            raise_untraceable("it uses complex numbers")
        elements = np.empty(tensor.numel(), dtype=object)
        elements[:] = [self.builder.to_scalar(value) for value in tensor.flatten().tolist()]
        return elements.reshape(tensor.shape)

    def _read_operand(self, name: str, operand: Any) -> Any:
        if not isinstance(operand, Tensor):
            return operand
        values = self.read(operand)
        if any(value is None for value in values.flat):
            raise_untraceable(f"it passes an index or a pivot that depends on x or u to {name}. Use torch.where.")
        return values

    def _apply_elementwise(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        def convert(operand: Any) -> Any:
            is_number = isinstance(operand, int | float)
            return self.builder.to_scalar(operand) if is_number else self._read_operand(name, operand)

        def apply(*operands: Any) -> Any:
            return ELEMENTWISE_OPS[name](*operands, **kwargs)

        return np.frompyfunc(apply, len(args), 1)(*map(convert, args))

    def _apply_copy(self, name: str, func: Callable[..., Tensor], args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Runs the operator on tensors of indices into a table of `Scalar`s."""
        if "index_put" in name:
            if len(args) > 3 and args[3]:
                raise_untraceable(f"it calls {name} with accumulate=True")
            if any(map(self.is_symbolic, args[1])):
                return self._apply_masked_assignment(name, *args[:3])
        table = [self.builder.to_scalar(0.0)]

        def convert_data(tensor: Tensor) -> Tensor:
            start = len(table)
            table.extend(self._read_operand(name, tensor).flat)
            return torch.arange(start, len(table), dtype=torch.float64, device="cpu").view(tensor.shape)

        def convert_option(value: Any) -> Any:
            if isinstance(value, float):  # the value to pad with or to scatter
                table.append(self.builder.to_scalar(value))
                return len(table) - 1
            if isinstance(value, Tensor) and value.is_floating_point():
                return convert_data(value)
            if self.is_symbolic(value):
                raise_untraceable(f"it calls {name} with an index or a mask that depends on x or u. Use torch.where.")
            return _promote(value)

        if "reduce" in kwargs:
            raise_untraceable(f"it calls {name} with reduce={kwargs['reduce']!r}")
        if name in ("constant_pad_nd", "scatter") and isinstance(args[-1], int):
            args = (*args[:-1], float(args[-1]))
        indices = func(tree_map(convert_data, args[0]), *tree_map(convert_option, args[1:]), **kwargs)
        return np.array(table, dtype=object)[indices.long().numpy()]

    def _apply_masked_assignment(self, name: str, destination: Tensor, indices: list[Any], value: Tensor) -> Any:
        """`destination[..., mask] = value`."""
        *skipped, mask = indices
        if any(index is not None for index in skipped) or mask.dtype != torch.bool or value.ndim:
            raise_untraceable(f"it calls {name} with an index or a mask that depends on x or u. Use torch.where.")
        mask = mask.view(*mask.shape, *[1] * (destination.ndim - len(skipped) - mask.ndim))
        return np.frompyfunc(select, 3, 1)(*(self._read_operand(name, item) for item in (mask, value, destination)))

    def _apply_decomposition(self, name: str, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Interprets the simpler operators into which torch decomposes `func`."""
        decompositions = _get_decompositions()
        result = NotImplemented
        if func in decompositions:
            with self:
                try:
                    result = decompositions[func](*args, **kwargs)
                except UnsupportedModel as error:
                    raise UnsupportedModel(f"{error} (within {name})") from None
        if result is NotImplemented:
            raise_untraceable(f"it calls {name}, which is not supported on values that depend on x or u")
        return result


class ConversionGuard(TorchFunctionMode):
    """Refuses the calls that read a tensor's values without an ATen operator, and would turn them into constants."""

    def __init__(self, interpreter: Interpreter) -> None:
        super().__init__()
        self.interpreter = interpreter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_symbolic = self.interpreter.is_symbolic
        if name in _CONVERSIONS and is_symbolic(args[0]):
            raise_untraceable(f"it calls {name} on a value that depends on x or u. {_BRANCH_REMEDY}")
        if name in _CONSTRUCTORS:
            sequences = [argument for argument in args if isinstance(argument, list | tuple)]
            if any(map(is_symbolic, tree_leaves(sequences))):
                raise_untraceable(f"it calls {name} on a list of values that depend on x or u. Use torch.stack.")
        return func(*args, **(kwargs or {}))


@cache
def _get_decompositions() -> Any:
    return torch.export.default_decompositions()


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _get_storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _compute_storage_indices(tensor: Tensor) -> np.ndarray:
    """The index in its storage of each element, in row-major order."""
    indices = np.array([tensor.storage_offset()])
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        indices = np.add.outer(indices, stride * np.arange(size)).ravel()
    return indices
