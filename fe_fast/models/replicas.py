"""Shallow copies of a model, on which a backward pass repeats a call."""

from copy import copy
from typing import TypeVar

from torch import Tensor, nn

from ..core._compat import get_buffers, get_parameters, get_submodules
from ..ops.grouped_mlp import GroupedMLP
from .dynamics import Dynamics

ModuleType = TypeVar("ModuleType", bound=nn.Module)
ModelType = TypeVar("ModelType", bound=Dynamics)


def replicate_module(module: ModuleType) -> ModuleType:
    """It shares the tensors, and its attributes do not follow later assignments to `module` or to its submodules."""
    replica = object.__new__(type(module))
    attributes = vars(replica)
    for source in vars(module), get_parameters(module), get_buffers(module):
        attributes.update(source)
    for name, submodule in get_submodules(module).items():
        attributes[name] = None if submodule is None else replicate_module(submodule)
    return replica


def replace_weight(model: ModelType, weight: Tensor) -> ModelType:
    """A copy of `model` whose nets read `weight`, which need not be a Parameter."""
    net, replica = GroupedMLP([1, 1], device="meta"), copy(model)
    vars(net).update(architecture=model.net.architecture, weight=weight)
    vars(replica).update(net=net)
    return replica
