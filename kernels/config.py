"""The compile-time constants of the integration kernels.

Every block has the columns [time, state, control], padded to `block_n`. A net's output lands in the state's columns,
so that a Runge-Kutta stage is plain addition. The rows are the samples of one net, or in the register layout the
nets of one sample.
"""

import hashlib
from typing import Any, NamedTuple

import triton.language as tl

from fe_fast.core.architecture import Architecture
from fe_fast.core.expression import Expression
from fe_fast.core.signatures import IntegrationSignature
from fe_fast.core.tableaus import Tableau

from . import exchange, register, resident, streamed
from .candidates import IntegrationCandidate, get_block_sizes
from .physics_graphs import build_physics_graphs
from .source import get_source_hash

LAYOUTS = {"resident": resident, "streamed": streamed, "register": register}

Table = tuple[tuple[float, ...], ...]


class Layer(NamedTuple):
    inputs: int
    outputs: int
    weight: int  # offsets into one net's parameters
    bias: int  # -1 if there is none
    block_inputs: int
    block_outputs: int
    first_column: int  # of the outputs within their block
    folds_bias: bool  # whether the bias is the weight of a padding input that is set to 1


class KernelConfig:
    """Kernels take this as their one constexpr argument, `C`."""

    def __init__(self, signature: IntegrationSignature, candidate: IntegrationCandidate) -> None:
        architecture = Architecture.from_key(signature.architecture_key)
        tableau = Tableau.from_key(signature.tableau_key)
        self.layout = LAYOUTS[candidate.layout]
        self.nets_in_rows = candidate.layout == "register"
        self.block_m = candidate.block_m
        self.block_n, block_sizes = get_block_sizes(architecture, candidate.layout)

        self.mix = signature.mix
        self.n_nets = signature.n_nets
        self.n_inputs = architecture.n_inputs
        self.n_outputs = architecture.n_outputs
        self.time_dim = signature.time_dim
        self.control_dim = signature.control_dim
        self.state_dim = self.n_inputs - self.time_dim - self.control_dim
        self.coefficient_row_stride = self.n_nets if signature.coefficient_rows > 1 else 0
        self.needs_grad_weight = signature.needs_input_grad.weight
        self.needs_grad_coefficients = signature.needs_input_grad.coefficients
        self.has_tangents = any(signature.has_seed)

        self.n_parameters = architecture.n_parameters
        self.activation = architecture.activation
        self.depth = len(architecture.layers)
        self.layers = _build_layers(architecture, block_sizes, self.time_dim, candidate.layout)
        self.workspace_width = -(-max(self.block_n, *architecture.layer_sizes) // 64) * 64

        sources, powers = zip(*architecture.features or [(0, 0)], strict=True)
        self.max_power = max(1, *powers) if architecture.features else 0
        self.has_trigonometry = min(powers) < 0
        self.moves_columns = sources != tuple(range(self.n_inputs))
        self.feature_sources = sources
        self.feature_powers = powers
        self.first_features = tuple(sources.index(index) if index in sources else 0 for index in range(self.n_inputs))
        self.feature_counts = tuple(sources.count(index) for index in range(self.n_inputs))

        self.has_physics = signature.physics_key is not None
        if signature.physics_key is not None:
            self.physics = build_physics_graphs(Expression.from_key(signature.physics_key), self.time_dim)

        self.is_adaptive = bool(tableau.error)
        self.forward_stages = len(tableau.b)
        self.backward_stages = len(tableau.fixed.b)
        self.b, self.c, self.error = tableau.b, tableau.c, tableau.error
        self.order = tableau.order
        self.error_exponent = -1 / max(tableau.order, 1)
        self.forward_diagonals = _get_diagonals(tableau)
        self.backward_diagonals = tuple(
            (0.0,) * distance + diagonal for distance, diagonal in enumerate(_get_diagonals(tableau.fixed), start=1)
        )

        self.uses_exchange = self.mix != "none" and self.n_nets > 1 and not self.nets_in_rows
        self.exchange = exchange.plan_exchange(self.n_nets, self.block_m, self.n_outputs, candidate.num_warps)

    def to_constexpr(self) -> "_Constants":
        return _Constants(vars(self))


class _Constants:
    """A `KernelConfig` with each entry wrapped as Triton 3.6 requires."""

    def __init__(self, values: dict[str, Any]) -> None:
        vars(self).update({name: _wrap_constexpr(value) for name, value in values.items()})
        self.layout = values["layout"]
        # Triton's own cache key misses the functions that a kernel reaches through `layout`.
        description = repr(values | {"layout": self.layout.__name__}) + get_source_hash()
        self.cache_key = hashlib.sha256(description.encode()).hexdigest()

    def __repr__(self) -> str:
        return self.cache_key


def _wrap_constexpr(value: Any) -> Any:
    if not isinstance(value, tuple):
        return tl.constexpr(value)
    entries = [_wrap_constexpr(entry) for entry in value]
    return tl.tuple(entries, tl.tuple_type([e.type for e in entries], getattr(value, "_fields", None)))


def _build_layers(architecture: Architecture, block_sizes: list[int], time_dim: int, layout: str) -> tuple[Layer, ...]:
    layers = []
    for index, layer in enumerate(architecture.layers):
        is_last = index == len(architecture.layers) - 1
        folds_bias = layout == "resident" and layer.bias >= 0 and layer.inputs < block_sizes[index]
        layers.append(Layer(*layer, block_sizes[index], block_sizes[index + 1], time_dim if is_last else 0, folds_bias))
    return tuple(layers)


def _get_diagonals(tableau: Tableau) -> Table:
    """Entry [i][s] is a[s + i + 1][s]. Trailing diagonals of zeros are dropped, so RK4 keeps only one."""
    stages = len(tableau.b)
    diagonals = [
        tuple(tableau.a[stage + distance][stage] for stage in range(stages - distance)) for distance in range(1, stages)
    ]
    while diagonals and not any(diagonals[-1]):
        diagonals.pop()
    return tuple(diagonals) or ((0.0,),)
