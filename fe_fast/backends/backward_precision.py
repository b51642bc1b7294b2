"""Keeps the torch backend's backward pass in full precision when `backward` is called inside autocast.

A node's pre-hook turns autocast off. The autograd engine restores the caller's thread-local state after each node.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core._compat import get_node_number, get_sequence_number


def _disable_autocast_in(node: Any, device_type: str) -> None:
    node.register_prehook(lambda _: torch.set_autocast_enabled(device_type, False))


def keep_backward_precision(product: Tensor) -> Tensor:
    """For the result of one `bmm` or `baddbmm`, which it returns."""
    if not torch.compiler.is_compiling() and product.grad_fn is not None and not product.is_meta:
        _disable_autocast_in(product.grad_fn, product.device.type)
    return product


def call_with_backward_precision(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """`function(inputs)`, for all the nodes that it adds to the graph."""
    first_number = get_sequence_number()
    output = function(inputs)
    pending, visited = [output.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited and node.next_functions and get_node_number(node) >= first_number:
            visited.add(node)
            _disable_autocast_in(node, inputs.device.type)
            pending += [next_node for next_node, _ in node.next_functions]
    return output
