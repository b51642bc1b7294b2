"""What `trace_dispatch` reports."""

from unittest import mock

import pytest
import torch

import fe_fast
from fe_fast.backends import cpp, selection
from fe_fast.backends.selection import CPP

NET, X, TIMES = fe_fast.GroupedMLP([2, 4, 2]), torch.ones(3, 2), torch.arange(3.0)


def test_each_op_is_recorded_in_order():
    with fe_fast.trace_dispatch() as calls:
        fe_fast.least_squares(NET(X), X)
        with fe_fast.use_backend("torch"), fe_fast.trace_dispatch() as inner_calls:
            fe_fast.increments(NET, X, 0.1)
        fe_fast.rollout(NET, X, TIMES, final_only=True)
    NET(X)
    assert inner_calls == [("increments", "torch", "torch", None)]
    compiled = "cpp", CPP.kernel.name, None
    assert calls == [("evaluate", *compiled), ("least_squares", *compiled), *inner_calls, ("rollout", *compiled)]


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("only a GroupedMLP", lambda: fe_fast.rollout(torch.sin, X, TIMES)),
        ("gradients of times", lambda: fe_fast.rollout(NET, X, TIMES.clone().requires_grad_())),
        ("second derivatives", lambda: torch.func.hessian(NET)(X)),
        ("bfloat16", lambda: fe_fast.GroupedMLP([2, 2]).bfloat16()(X.bfloat16())),
        ("empty", lambda: NET(X[:0])),
    ],
)
def test_fallback_reason(reason, function):
    with fe_fast.trace_dispatch() as calls:
        function()
    ((_, backend, _, fallback_reason),) = calls
    assert backend == "torch"
    assert reason in fallback_reason


def test_compiled_graph_is_recorded_when_it_runs():
    compiled = torch.compile(lambda x: NET(x), fullgraph=True, backend="aot_eager")
    compiled(X)
    with fe_fast.trace_dispatch() as calls:
        compiled(X)
    assert [(call.op, call.backend) for call in calls] == [("evaluate", "cpp")]


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("importlib.import_module", ImportError("undefined symbol: _ZTVSt9exception")),
        ("get_parallel_for_address", AttributeError("undefined symbol: torch_parallel_for")),
        ("get_parallel_for_address", OSError("cannot open shared object file")),
    ],
)
def test_extension_that_fails_to_load_falls_back(target, error):
    with mock.patch(f"fe_fast.backends.cpp.{target}", side_effect=error):
        broken_backend = cpp.CppBackend()
    assert str(error) in broken_backend.get_status()
    with mock.patch.object(selection, "CPP", broken_backend), fe_fast.trace_dispatch() as calls:
        actual = NET(X)
    torch.testing.assert_close(actual, NET(X))
    assert calls == [("evaluate", "torch", "torch", broken_backend.get_status())]
