"""A callable that replaces one method of a user's module with a fused op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.selection import supports_fusion
from ..core._compat import is_traced, is_transformed
from ..ops.integration import integrate
from ..ops.validation import is_autocast
from ..tracing.match import Match, find_match
from ..tracing.trace_cache import TraceCache

# The cost model of `_should_fuse`, in microseconds. Fusion saves the overhead of each torch call and, on the CPU, the
# memory traffic of each neuron's output.
SAVING_PER_OPERATION = 2.0
SAVING_PER_NEURON = 1e-3
# A batched module has few torch calls, but its batched products are slow for each weight in each stage.
SAVING_PER_BATCHED_WEIGHT = 5e-4
# Fusion adds the cost of stacking the weights.
COST_PER_CALL = 40.0
COST_PER_WEIGHT = 1e-3
# Above this layer width, matrix products dominate the run time, so fusion saves nothing per neuron and has a cost
# for each weight in each evaluation.
MAX_MEMORY_BOUND_WIDTH = 256
COST_PER_WIDE_MULTIPLY = COST_PER_WEIGHT / 100


class FusedForward:
    """Runs the fused op when it is verified to be equivalent and estimated to be faster, else the original method.

    Args:
        owner: The module whose method is replaced.
        method_name: A method that takes tensors, or one tuple of tensors. The first tensor is the state.
        nets_path: The submodule of `owner` that contains the nets; "" is `owner` itself.
    """

    def __init__(self, owner: nn.Module, method_name: str = "forward", nets_path: str = "") -> None:
        self.owner = owner
        self.method_name = method_name
        self.nets_path = nets_path
        self._trace_caches: dict[tuple[Any, ...], TraceCache] = {}

    # Pickled models depend on these keys, and on the module and name of this class. Traces are not pickled.
    def __getstate__(self) -> dict[str, Any]:
        return {"owner": self.owner, "method": self.method_name, "nets": self.nets_path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.owner = state["owner"]
        self.method_name = state["method"]
        self.nets_path = state["nets"]
        self._trace_caches = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or is_traced() or is_transformed():
            return self.call_original(*args, **kwargs)
        takes_tuple = len(args) == 1 and type(args[0]) in (tuple, list)
        inputs = args[0] if takes_tuple else args
        match = self._select_match(inputs, takes_tuple)
        if match is not None:
            x = inputs[0]
            nets = match.stack_weights()
            if _has_same_dtype_and_device(nets.weight, x) and supports_fusion(x, nets, inputs):
                return match.run(integrate, nets, inputs)
        return self.call_original(*args)

    def call_original(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the replaced method. A `ModuleList` without a `forward` stacks the outputs of its nets instead."""
        owner_class = type(self.owner)
        if isinstance(self.owner, nn.ModuleList) and owner_class.forward is nn.ModuleList.forward:
            return torch.stack([net(*args, **kwargs) for net in self.owner], dim=-1)
        method = getattr(owner_class, self.method_name)
        return method(self.owner, *args, **kwargs)

    def trace(self, inputs: Sequence[Tensor], takes_tuple: bool) -> Match:
        """Traces with the distinct batch sizes 3, 5, 7, ..., so that any permutation of the batch axes is detected."""
        batch_ndim = inputs[0].ndim - 1
        batch_shape = tuple(3 + 2 * axis for axis in range(batch_ndim))
        shapes = [batch_shape[: tensor.ndim] + tuple(tensor.shape[len(batch_shape) :]) for tensor in inputs]

        def forward(*tensors: Tensor) -> Any:
            return self.call_original(tensors) if takes_tuple else self.call_original(*tensors)

        return find_match(self.owner.get_submodule(self.nets_path), forward, shapes)

    def _select_match(self, inputs: Sequence[Any], takes_tuple: bool) -> Match | None:
        """Returns the match to run on `inputs`, or None to run the original method."""
        signature = _compute_signature(inputs)
        if signature is None:
            return None
        key = (signature, takes_tuple, self.owner.training)
        cache = self._trace_caches.get(key)
        if cache is None:
            cache = self._trace_caches.setdefault(key, TraceCache(self.method_name))

        x = inputs[0]
        # Skip the cost of validating the cache if its match would not be used.
        last_match = cache.last_match
        if last_match is not None and not _should_fuse(last_match, x):
            return None
        match = cache.get_match([self.owner], lambda: self.trace(inputs, takes_tuple))
        if match is None or is_autocast(x):
            return None
        return match if match is last_match or _should_fuse(match, x) else None


def _has_same_dtype_and_device(tensor: Tensor, other: Tensor) -> bool:
    return tensor.dtype is other.dtype and tensor.device == other.device


def _compute_signature(inputs: Sequence[Any]) -> tuple[int, ...] | None:
    """Returns what a trace depends on: each input's ndim and feature size, which is -1 without a feature axis.

    Returns None unless each input is a scalar, or has the state's batch axes and at most one more axis.
    """
    if not inputs:
        return None
    x = inputs[0]
    if not isinstance(x, Tensor) or x.ndim == 0 or x.layout is not torch.strided or x.is_nested:
        return None
    batch_ndim = x.ndim - 1
    signature = [x.ndim, x.shape[-1]]
    for tensor in inputs[1:]:
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            return None
        if not _has_same_dtype_and_device(tensor, x):
            return None
        ndim = tensor.ndim
        if ndim > batch_ndim + 1:
            return None
        if ndim > 0 and tensor.shape[:batch_ndim] != x.shape[:-1]:
            return None
        feature_size = tensor.shape[-1] if ndim > batch_ndim else -1
        signature += [ndim, feature_size]
    return tuple(signature)


def _should_fuse(match: Match, x: Tensor) -> bool:
    """Estimates whether the fused op is faster than the original method on the state `x`."""
    overhead_saving = SAVING_PER_OPERATION * match.n_operations
    if not x.is_cpu:
        return overhead_saving > COST_PER_CALL

    layer_sizes = match.architecture.layer_sizes
    n_parameters = match.architecture.n_parameters
    n_samples = x.numel() // x.shape[-1]
    n_evaluations = n_samples * len(match.tableau.b) * match.n_nets
    stacking_cost = COST_PER_CALL + COST_PER_WEIGHT * match.n_nets * n_parameters
    if max(layer_sizes[:-1]) > MAX_MEMORY_BOUND_WIDTH:
        multiply_cost = COST_PER_WIDE_MULTIPLY * n_evaluations * n_parameters
        return overhead_saving > stacking_cost + multiply_cost
    memory_saving = SAVING_PER_NEURON * n_evaluations * sum(layer_sizes[1:])
    if match.is_batched:
        memory_saving += SAVING_PER_BATCHED_WEIGHT * len(match.tableau.b) * match.n_nets * n_parameters
    return overhead_saving + memory_saving > stacking_cost
