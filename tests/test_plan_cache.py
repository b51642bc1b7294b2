"""A call that finds a cached plan gives what a validated call gives."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_fast
from fe_fast.backends.selection import CPP, TRITON
from fe_fast.kernels.candidates import RegressionCandidate
from fe_fast.ops import plan_cache

from .compare import Shape

NET = Shape(m=1, k=2, hidden=(4,)).net()


def record_outcome(function, arguments):
    """The result and the gradients as lists, or the error message."""
    try:
        result = function(*arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        return str(error)
    sources = [value for value in [NET.weight, *arguments] if getattr(value, "requires_grad", False)]
    gradients = torch.autograd.grad(result.sum(), sources, materialize_grads=True) if result.requires_grad else ()
    return [(tensor.dtype, tensor.tolist()) for tensor in (result, *gradients)]


def make_tensors(*shapes):
    def make_tensor(shape, dtype, requires_grad):
        return torch.rand(shape, dtype=dtype, requires_grad=requires_grad)

    dtypes = st.sampled_from([torch.float32] * 6 + [torch.float64, torch.bfloat16])
    return st.builds(make_tensor, st.sampled_from(shapes), dtypes, st.booleans())


CALLS = (
    st.tuples(
        st.just(lambda *arguments: fe_fast.increments(NET, *arguments)),
        st.tuples(
            make_tensors((3, 2, 2), (3, 1, 2), (2,), (3, 3)),
            make_tensors((3, 2), (1, 2), ()) | st.sampled_from([0.1, 2]),
            make_tensors((3, 2, 1), (1,)),
            st.sampled_from(["euler", "rk4"]),
        ),
    )
    | st.tuples(
        st.just(lambda *arguments: fe_fast.rollout(NET, *arguments[:-1], **arguments[-1])),
        st.tuples(
            make_tensors((3, 2, 2), (3, 1, 2), (2,)),
            make_tensors((3,), (3, 2, 3), (1, 2, 3)),
            make_tensors((1, 1, 1, 2), (3, 2, 2, 2), (2,)),
            make_tensors((2, 1), (3, 2, 2, 1), (3, 1)),
            st.sampled_from([{}, {"substeps": 2}, {"substeps": 1.0}, {"mix": "step"}, {"final_only": True}]),
        ),
    )
    | st.tuples(st.just(NET), st.tuples(make_tensors((4, 3), (3,), (4, 2))))
    | st.tuples(
        st.just(fe_fast.least_squares),
        st.tuples(
            make_tensors((2, 4, 2, 3), (4, 2, 3)),
            make_tensors((2, 4, 2), (4, 2), (5, 2)),
            st.sampled_from([0.1, 1.0]),
            st.booleans(),
            st.none() | make_tensors((2, 4), (4,)),
        ),
    )
)


@settings(max_examples=150)
@given(CALLS)
def test_cached_call_matches_validated_call_in_every_mode(call):
    modes = [torch.autocast("cpu"), torch.no_grad(), torch.enable_grad(), fe_fast.use_backend("torch")]
    for mode in modes:
        with mode:
            with fe_fast.trace_dispatch():  # turns the cache off
                expected = record_outcome(*call)
            assert [record_outcome(*call) for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda: fe_fast.increments(NET, torch.ones(3, 2), 0.1, torch.ones(3, 1)),
        lambda: fe_fast.least_squares(torch.ones(4, 2, 3), torch.ones(4, 2), weights=torch.ones(4)),
        lambda: NET(torch.ones(3)),
        lambda: fe_fast.rollout(NET, torch.ones(2), torch.arange(3), torch.ones(1, 2), torch.ones(2, 1)),
    ],
    ids=["increments", "least_squares", "evaluate", "rollout"],
)
def test_warm_call_skips_selection(function):
    function()
    with mock.patch.object(CPP, "select_kernel") as select_kernel:
        function()
    select_kernel.assert_not_called()


def test_rollout_with_max_step_follows_the_values_of_the_times():
    arguments = {"coefficients": torch.ones(1, 2), "controls": torch.ones(1, 1)}
    for end_time, substeps in (0.1, 1), (2.9, 3):
        times = torch.tensor([0, end_time])
        actual = fe_fast.rollout(NET, torch.ones(2), times, **arguments, max_step=1.0)
        assert torch.equal(actual, fe_fast.rollout(NET, torch.ones(2), times, **arguments, substeps=substeps))


def test_cache_size_is_bounded(monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_PLANS", 5)
    for point_count in range(1, 20):
        fe_fast.least_squares(torch.ones(point_count, 1, 1), torch.ones(point_count, 1))
    assert 0 < len(plan_cache._plans) <= 5


def test_autocast_widens_half_precision_after_a_call_without_it():
    features, targets = torch.randn(4, 2, 3).bfloat16(), torch.randn(4, 2).bfloat16()
    assert fe_fast.least_squares(features, targets).dtype is torch.bfloat16
    with torch.autocast("cpu"):
        assert fe_fast.least_squares(features, targets).dtype is torch.float32


def test_each_selector_is_consulted_for_its_first_call(triton_backend):
    """The check on the card runs the same call on one candidate after another."""
    features, targets = (
        torch.randn(5, 1, 2, device=triton_backend.device),
        torch.ones(5, 1, device=triton_backend.device),
    )
    for num_warps in 1, 4:
        selector = mock.Mock(return_value=RegressionCandidate(32, num_warps, is_sliced=False))
        with TRITON.override_selector(selector):
            fe_fast.least_squares(features, targets)
        selector.assert_called_once()
