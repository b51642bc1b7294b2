"""k nets of one shape, stored and run as one."""

from collections.abc import Iterable, Iterator, Sequence
from operator import index as as_index
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..core.architecture import ACTIVATIONS, Architecture, InputMap
from ..core.arguments import check_element_count, validate_integer
from ..core.operands import Operands
from ..core.problem import Problem, VectorField
from ..core.tableaus import EULER
from ..tracing.match import match_mlps
from .integration import plan_integration
from .plan_cache import find_plan, get_plan_key, store_plan
from .validation import check_weight, make_shape_error, validate_tensor

MAX_NETS = 2**20  # they are initialised one at a time


def evaluate(nets: VectorField, x: Tensor) -> Tensor:
    """All nets at all points: `[..., inputs]` to `[..., outputs, k]`."""
    key = get_plan_key(("evaluate", nets.architecture.key), nets.weight, x)
    plan = find_plan(key)
    if plan is not None:
        return plan.run(nets, Operands(x))

    check_weight(nets)
    operands = Operands(validate_tensor("x", x, nets.weight, "the net"))
    if x.ndim == 0 or x.shape[-1] != nets.architecture.n_inputs:
        raise make_shape_error("x", f"[..., {nets.architecture.n_inputs}]", x)
    plan = plan_integration(nets, Problem(EULER, "none", tuple(x.shape)[:-1]), operands)
    if operands.x is x:  # a cached plan gets the caller's tensor without a cast
        store_plan(key, plan)
    return plan.run(nets, operands)


class GroupedMLP(nn.Module):
    """`n_nets` independent MLPs: `[..., inputs]` to `[..., outputs, n_nets]`.

    Under one seed it gets the weights of as many `nn.Sequential`s built in order. They all lie in one Parameter,
    `weight`, with a row for each net; `layers()` gives views of it.

    Args:
        layer_sizes: The first counts the features that `input_map` makes.
        activation: "tanh", "relu", "sigmoid", "silu", "gelu" or "softplus", after every layer but the last.
        input_map: For each input, or one for all: a positive integer power, "identity", "sin", "cos", "sincos",
            which makes two features, or "ignore", which makes none.
        bias: For all layers, or for each.
    """

    def __init__(
        self,
        layer_sizes: Sequence[int],
        n_nets: int = 1,
        activation: str = "tanh",
        input_map: InputMap = None,
        bias: bool | Sequence[bool] = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.architecture = Architecture(layer_sizes, activation, bias, input_map)
        shape = (validate_integer("n_nets", n_nets), self.architecture.n_parameters)
        like = torch.empty(0, device=device, dtype=dtype)
        check_element_count("the nets' weights", shape, "pass smaller layer_sizes or n_nets", like)
        if shape[0] > MAX_NETS:
            raise ValueError(f"n_nets must be at most {MAX_NETS:,}, got {shape[0]:,}")
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.weight.is_meta:
            return
        for row in self.weight:
            for matrix, bias in self.architecture.split(row):
                nn.init.kaiming_uniform_(matrix, a=5**0.5)
                if bias is not None:
                    bound = matrix.shape[-1] ** -0.5
                    nn.init.uniform_(bias, -bound, bound)

    @classmethod
    def from_modules(cls, modules: Iterable[nn.Module]) -> Self:
        """Copies the weights of plain MLPs. Raises `UnsupportedModel` for one whose forward does anything else."""
        modules = list(modules)
        input_maps = {_get_leading_input_map(module) for module in modules}
        input_map = input_maps.pop() if len(input_maps) == 1 else None
        if input_map:
            modules = [module[1:] for module in modules]  # type: ignore[index]
        architecture, weight = match_mlps(nn.ModuleList(modules)).stack_weights()
        sizes, activation = architecture.layer_sizes, architecture.activation
        net = cls(sizes, len(weight), activation, input_map, architecture.bias, device="meta")
        net.weight = nn.Parameter(weight.detach().clone())
        return net

    def to_modules(self) -> list[nn.Sequential]:
        """Copies of the nets, as torch's own modules."""
        architecture, modules = self.architecture, []
        for row in self.weight.detach():
            parts: list[nn.Module] = [MapInputs(architecture)] if architecture.input_map else []
            for matrix, bias in architecture.split(row):
                linear = nn.Linear(matrix.shape[1], matrix.shape[0], bias is not None, device="meta")
                linear.weight = nn.Parameter(matrix.clone())
                if bias is not None:
                    linear.bias = nn.Parameter(bias.clone())
                parts += [linear, ACTIVATIONS[architecture.activation].module()]
            modules.append(nn.Sequential(*parts[:-1]))
        return modules

    def layers(self) -> list[tuple[Tensor, Tensor | None]]:
        """Views of each layer's `[n_nets, outputs, inputs]` matrices and `[n_nets, outputs]` biases."""
        return self.architecture.split(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return evaluate(VectorField(self.architecture, self.weight), x)

    def __len__(self) -> int:
        return self.weight.shape[0]

    def __getitem__(self, index: int) -> "NetView":
        if not hasattr(index, "__index__"):
            raise TypeError(f"the index of a net must be an integer, got {index!r}; use list(net) to take a slice")
        if not -len(self) <= as_index(index) < len(self):
            raise IndexError(f"the index of a net must be in [{-len(self)}, {len(self)}), got {index}")
        return NetView(self, as_index(index) % len(self))

    def __iter__(self) -> Iterator["NetView"]:
        return (NetView(self, index) for index in range(len(self)))

    def extra_repr(self) -> str:
        architecture = self.architecture
        input_map = f", input_map={list(architecture.input_map)}" if architecture.input_map else ""
        return (
            f"{list(architecture.layer_sizes)}, n_nets={len(self)}, activation={architecture.activation!r}{input_map}"
        )


class MapInputs(nn.Module):
    """An input map as a module of its own, for `to_modules`."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    def forward(self, x: Tensor) -> Tensor:
        return self.architecture.map_inputs(x)


def _get_leading_input_map(module: nn.Module) -> tuple[int | str, ...] | None:
    first = next(module.children(), None) if type(module) is nn.Sequential else None
    return first.architecture.input_map if isinstance(first, MapInputs) else None


class NetView:
    """A view of one net of a `GroupedMLP`: `[..., inputs]` to `[..., outputs]`."""

    def __init__(self, group: GroupedMLP, index: int) -> None:
        self.group, self.index = group, index

    def __call__(self, x: Tensor) -> Tensor:
        row = self.group.weight[self.index : self.index + 1]
        return evaluate(VectorField(self.group.architecture, row), x).squeeze(-1)

    def parameters(self) -> Iterator[nn.Parameter]:
        """This net's row of the group's weight, so that an optimiser built net by net steps each weight once."""
        group_weight = self.group.weight
        row: Any = _Row(group_weight.detach()[self.index], group_weight.requires_grad)
        row.group_weight, row.row_index = group_weight, self.index
        yield row


class _Row(nn.Parameter):
    """Shares its values and its gradient with one row of another Parameter."""

    group_weight: Tensor
    row_index: int

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        return None if self.group_weight.grad is None else self.group_weight.grad[self.row_index]

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self.group_weight.grad is None:
            self.group_weight.grad = torch.zeros_like(self.group_weight)
        self.group_weight.grad[self.row_index] = 0 if value is None else value
