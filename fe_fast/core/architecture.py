"""The shape of a group of nets, and where each layer lies in their one weight tensor."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from math import pi, sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .arguments import validate_integer


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    module: type[nn.Module]
    derivative: Callable[[Tensor], Tensor]


def _differentiate_sigmoid(x: Tensor) -> Tensor:
    value = x.sigmoid()
    return value * (1 - value)


def _differentiate_silu(x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return gate * (1 + x * (1 - gate))


def _differentiate_gelu(x: Tensor) -> Tensor:
    return torch.erfc(-x / sqrt(2)) / 2 + x * torch.exp(-x * x / 2) / sqrt(2 * pi)


# In the order of `Activation` in csrc/activations.h.
ACTIVATIONS = {
    "tanh": Activation(torch.tanh, nn.Tanh, lambda x: 1 - x.tanh().square()),
    "relu": Activation(torch.relu, nn.ReLU, lambda x: (~(x <= 0)).to(x.dtype)),
    "sigmoid": Activation(torch.sigmoid, nn.Sigmoid, _differentiate_sigmoid),
    "silu": Activation(functional.silu, nn.SiLU, _differentiate_silu),
    "gelu": Activation(functional.gelu, nn.GELU, _differentiate_gelu),
    "softplus": Activation(functional.softplus, nn.Softplus, lambda x: torch.where(x > 20, 1, x.sigmoid())),
}

# A feature is (input, power). These two values of the power select a sine and a cosine.
SINE, COSINE = -1, -2
_NAMED_MAPS = {"identity": (1,), "sin": (SINE,), "cos": (COSINE,), "sincos": (SINE, COSINE), "ignore": ()}
MAX_POWER = 1024  # any higher power of 2 overflows float64

InputMap = int | str | Sequence[int | str] | None


class Layer(NamedTuple):
    inputs: int
    outputs: int
    weight: int  # offsets into one net's parameters
    bias: int  # -1 if there is none


class Architecture:
    """Immutable. Each net's parameters are one row: every layer's `[outputs, inputs]` matrix, then its bias."""

    def __init__(
        self,
        layer_sizes: Sequence[int],
        activation: str = "tanh",
        bias: bool | Sequence[bool] = True,
        input_map: InputMap = None,
    ) -> None:
        self.layer_sizes = _validate_layer_sizes(layer_sizes)
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
        self.activation = activation
        depth = len(self.layer_sizes) - 1
        bias_flags: Any = bias if _is_sequence(bias) else (bias,) * depth
        self.bias = tuple(map(bool, bias_flags))
        if len(self.bias) != depth:
            raise ValueError(f"bias must have one entry for each of the {depth} layers, got {len(self.bias)}")

        self.input_map = _expand_input_map(input_map, self.layer_sizes[0])
        self.features = tuple(
            (i, power) for i, entry in enumerate(self.input_map or ()) for power in _get_powers(entry)
        )
        if self.input_map is not None and len(self.features) != self.layer_sizes[0]:
            raise ValueError(
                f"input_map {list(self.input_map)} makes {len(self.features)} features, "
                f"but layer_sizes[0] is {self.layer_sizes[0]}"
            )
        self.n_inputs = len(self.input_map) if self.input_map else self.layer_sizes[0]
        self.n_outputs = self.layer_sizes[-1]

        layers, offset = [], 0
        for (inputs, outputs), has_bias in zip(pairwise(self.layer_sizes), self.bias, strict=True):
            bias_offset = offset + inputs * outputs if has_bias else -1
            layers.append(Layer(inputs, outputs, offset, bias_offset))
            offset += (inputs + has_bias) * outputs
        self.layers = tuple(layers)
        self.n_parameters = offset
        # Registered ops can take a string, and caches can hash one quickly.
        self.key = json.dumps([self.layer_sizes, activation, self.bias, self.input_map])

    @staticmethod
    @cache
    def from_key(key: str) -> "Architecture":
        return Architecture(*json.loads(key))

    def split(self, weight: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """Views of `[..., n_parameters]` as each layer's `[..., outputs, inputs]` matrix and `[..., outputs]` bias."""
        layers = []
        for inputs, outputs, matrix_offset, bias in self.layers:
            matrix = weight[..., matrix_offset : matrix_offset + inputs * outputs].unflatten(-1, (outputs, inputs))
            layers.append((matrix, weight[..., bias : bias + outputs] if bias >= 0 else None))
        return layers

    def map_inputs(self, x: Tensor) -> Tensor:
        if not self.features:
            return x
        columns = x.unbind(-1)
        return torch.stack([_compute_feature(columns[source], power) for source, power in self.features], dim=-1)

    def map_tangents(self, x: Tensor, tangents: Tensor) -> Tensor:
        """The tangents of `map_inputs(x)`."""
        if not self.features:
            return tangents
        columns, tangent_columns = x.unbind(-1), tangents.unbind(-1)
        products = [
            _differentiate_feature(columns[source], power) * tangent_columns[source] for source, power in self.features
        ]
        return torch.stack(products, dim=-1)


def _compute_feature(x: Tensor, power: int) -> Tensor:
    if power == SINE:
        return x.sin()
    if power == COSINE:
        return x.cos()
    return x**power


def _differentiate_feature(x: Tensor, power: int) -> Tensor:
    if power == SINE:
        return x.cos()
    if power == COSINE:
        return -x.sin()
    return power * x ** (power - 1)


def _is_sequence(value: Any) -> bool:
    """True also for arrays and tensors with at least one axis, and False for strings."""
    return (isinstance(value, Sequence) and not isinstance(value, str)) or getattr(value, "ndim", 0) > 0


def _validate_layer_sizes(layer_sizes: Any) -> tuple[int, ...]:
    expected = "layer_sizes must be two or more positive integers"
    if not _is_sequence(layer_sizes):
        raise TypeError(f"{expected}, got {layer_sizes!r}; pass a list [inputs, *hidden, outputs], as in [2, 64, 2]")
    sizes = tuple(validate_integer(f"layer_sizes[{index}]", size, None) for index, size in enumerate(layer_sizes))
    if len(sizes) < 2 or min(sizes) < 1:
        raise ValueError(f"{expected}, got {list(sizes)}")
    return sizes


def _validate_entry(entry: Any) -> int | str:
    if isinstance(entry, str):
        if entry in _NAMED_MAPS:
            return str(entry)
    elif hasattr(entry, "__index__") and entry > 0:
        if entry > MAX_POWER:
            raise ValueError(f"an input_map power must be at most {MAX_POWER}, got {entry}")
        return validate_integer("an input_map power", entry)
    raise ValueError(
        f"an input_map entry must be a positive integer power or one of {list(_NAMED_MAPS)}, got {entry!r}"
    )


def _get_powers(entry: int | str) -> tuple[int, ...]:
    return _NAMED_MAPS[entry] if isinstance(entry, str) else (entry,)


def _expand_input_map(input_map: Any, n_features: int) -> tuple[int | str, ...] | None:
    if input_map is None:
        return None
    is_sequence = _is_sequence(input_map)
    entries = tuple(map(_validate_entry, input_map if is_sequence else [input_map]))
    if set(entries) == {"ignore"}:
        raise ValueError(f"input_map must leave the nets at least one input, got {input_map!r}")
    return entries if is_sequence else entries * (n_features // len(_get_powers(entries[0])))
