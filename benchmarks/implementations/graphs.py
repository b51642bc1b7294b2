"""CUDA graph capture and replay."""

from collections.abc import Callable
from typing import Any

import torch


def capture_graph(run: Callable[[], Any]) -> Callable[[], Any]:
    """Captures `run` in a CUDA graph, and returns a function that replays it.

    The first replay returns the outputs of the first warm-up call, because a training step updates the weights and
    so changes the outputs of later calls.
    """
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        pending_outputs = [tuple(value.detach().clone() for value in run())]
        run()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graph_outputs = run()

    def replay() -> Any:
        graph.replay()
        return pending_outputs.pop() if pending_outputs else graph_outputs

    return replay
