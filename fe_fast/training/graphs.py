"""Replays functions from CUDA graphs, which spares the host the launch of each of their kernels."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..core._compat import copy_tensors, tree_leaves, tree_map

Result = TypeVar("Result")

MAX_REPLAY_ERROR = 1e-3  # of each output's first replay against the eager call, relative to its largest entry


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class GraphRecorder:
    """After one failed capture, every function that it has wrapped runs eagerly."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_enabled = device, supports_graphs(device)

    def wrap_function(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """`function` takes and returns nested tuples of tensors or None, and must never wait for the device.

        It must not write to them. Any other tensor that it reads must keep its address, and all else its value.
        """
        if not self.is_enabled:
            return function
        graphs: dict[Hashable, _Graph] = {}

        def call(*arguments: Any) -> Any:
            key = tuple(leaf if leaf is None else (leaf.shape, leaf.dtype) for leaf in tree_leaves(arguments))
            if self.is_enabled and key not in graphs:
                return self._record(function, arguments, graphs, key)
            return graphs[key].replay(arguments) if self.is_enabled else function(*arguments)

        return call

    def _record(self, function: Callable[..., Any], arguments: Any, graphs: dict[Any, "_Graph"], key: Hashable) -> Any:
        """Returns the result of the eager call, which also compiles and checks the kernels."""
        expected = function(*arguments)
        try:
            graph = _Graph(function, arguments, self.device)
            _check_outputs(graph.replay(arguments), expected)
            graphs[key] = graph
        except RuntimeError as error:
            self.is_enabled = False
            message = f"the training step cannot be replayed from a CUDA graph, and runs eagerly instead: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return expected


class _Graph:
    """One function for one set of shapes. It owns the tensors that the graph reads and writes."""

    def __init__(self, function: Callable[..., Any], arguments: Any, device: torch.device) -> None:
        self.inputs = _clone_tensors(arguments)
        self.launch, self.outputs = capture_graph(lambda: function(*self.inputs), device)

    def replay(self, arguments: Any) -> Any:
        """The results are copies, so a later replay does not change them."""
        copy_tensors(_list_tensors(self.inputs), _list_tensors(arguments))
        self.launch()
        return _clone_tensors(self.outputs)


def capture_graph(function: Callable[[], Result], device: torch.device) -> tuple[Callable[[], None], Result]:
    """Returns a function that launches the graph on the current stream, and the tensors that it writes."""
    graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        # `torch.cuda.graph` would leave its stream current after a failure.
        with torch.cuda.device(device), torch.cuda.stream(stream):
            function()  # libraries allocate their workspace for each stream on first use
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = function()
            finally:
                graph.capture_end()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
    return graph.replay, outputs


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def _clone_tensors(tree: Any) -> Any:
    copies = tree_map(lambda leaf: leaf if leaf is None else torch.empty_like(leaf), tree)
    copy_tensors(_list_tensors(copies), _list_tensors(tree))
    return copies


def _check_outputs(actual: Any, expected: Any) -> None:
    for index, pair in enumerate(zip(_list_tensors(actual), _list_tensors(expected), strict=True)):
        tolerance = MAX_REPLAY_ERROR * float(pair[1].nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(*pair, rtol=0, atol=tolerance, equal_nan=True):
            raise RuntimeError(f"output {index} of the replay differs from the eager call by more than {tolerance:.3g}")
