"""Bad arguments are refused with the expected and the actual value, before any kernel runs."""

import re
from unittest import mock

import pytest
import torch
from torch import ones

import fe_fast
from fe_fast import GroupedMLP, increments, least_squares, multiple_shoot, rollout
from fe_fast.backends.selection import CPP

NET, TIMES, X, C = GroupedMLP([2, 4, 2], 3), torch.arange(4.0), ones(5, 2), ones(5, 1, 3)
CONTROLLED = GroupedMLP([3, 4, 2])


def build_net_with_wrong_weight():
    net = GroupedMLP([2, 4, 2])
    net.weight.data = ones(1, 5)
    return net


CALLS = {
    "x must have shape [..., 2], got [5, 3]": lambda: NET(ones(5, 3)),
    "x must have dtype torch.float32, like the net, got torch.float64": lambda: NET(X.double()),
    "x must be on cpu, like the net, got meta": lambda: NET(X.to("meta")),
    "x must be a torch.Tensor, got ndarray": lambda: NET(X.numpy()),
    "x must be a dense tensor": lambda: NET(X.to_sparse()),
    "weight must have shape [n_nets, 22], got [1, 5]": lambda: build_net_with_wrong_weight()(X),
    "activation must be one of": lambda: GroupedMLP([2, 2], activation="elu"),
    "layer_sizes must be two or more positive integers, got [2, 0]": lambda: GroupedMLP([2, 0]),
    "makes 3 features, but layer_sizes[0] is 2": lambda: GroupedMLP([2, 2], input_map=["sincos", 1]),
    "x0 must have shape [..., 2], the net's output size, got [3]": lambda: rollout(NET, ones(3), TIMES, C),
    "coefficients must have shape [..., 1 or 2, 3], got [5, 1, 4]": lambda: rollout(NET, X, TIMES, ones(5, 1, 4)),
    "pass c[None]": lambda: rollout(NET, ones(2, 2), TIMES, ones(2, 3)),
    "a basis of 3 nets needs coefficients": lambda: rollout(NET, X, TIMES),
    "got leading axes x0 [4], coefficients [5]": lambda: rollout(NET, ones(4, 2), TIMES, C),
    "got leading axes x0 [5, 5], coefficients [5]": lambda: rollout(NET, ones(5, 5, 2), TIMES, C),
    "coefficients must have dtype torch.float32": lambda: rollout(NET, X, TIMES, C.double()),
    "times must be on cpu": lambda: rollout(NET, X, TIMES.to("meta"), C),
    "times must have shape [..., T] with T at least 1, got [0]": lambda: rollout(NET, X, ones(0), C),
    "[..., 3 or 4, m] for 4 time points, got [2, 1]": lambda: rollout(CONTROLLED, X, TIMES, controls=ones(2, 1)),
    "the net takes 3 inputs, got 2": lambda: rollout(CONTROLLED, X, TIMES),
    "method must be one of": lambda: rollout(NET, X, TIMES, C, method="dopri5"),
    "mix must be one of": lambda: rollout(NET, X, TIMES, C, mix="both"),
    "substeps must be a positive integer, got 0": lambda: rollout(NET, X, TIMES, C, substeps=0),
    'an adaptive method needs mix="field"': lambda: rollout(NET, X, TIMES, C, method="tsit5", mix="step"),
    "not both 0, got 0 and 0": lambda: rollout(NET, X, TIMES, C, method="tsit5", rtol=0, atol=0),
    "the field's output must have shape [5, 2]": lambda: rollout(lambda x: x[:, :1], X, TIMES),
    "got leading axes x [5], dt [4]": lambda: increments(NET, X, TIMES),
    "is adaptive; use rollout": lambda: increments(NET, X, 0.1, method="tsit5"),
    "targets must have shape [..., 5, 2], got [4, 2]": lambda: least_squares(ones(5, 2, 3), ones(4, 2)),
    "weights must have shape [..., 5], got [4]": lambda: least_squares(ones(5, 2, 3), X, weights=TIMES),
    "features must have a floating-point dtype": lambda: least_squares(ones(5, 2, 3).long(), X),
    "ridge must be finite and at least 0, got -1.0": lambda: least_squares(ones(5, 2, 3), X, -1),
    "times must have shape [..., 5], got [4]": lambda: multiple_shoot(NET, X, TIMES),
    "backend must be one of": lambda: fe_fast.use_backend("cuda").__enter__(),
}


@pytest.mark.parametrize("message", CALLS)
def test_invalid_argument_error_message(message):
    with mock.patch.object(CPP, "kernel", None), pytest.raises((ValueError, TypeError), match=re.escape(message)):
        CALLS[message]()


@pytest.mark.parametrize(
    ("name", "reason", "call"),
    [
        ("cpp", "float32 and float64", lambda: GroupedMLP([2, 2]).bfloat16()(X.bfloat16())),
        ("cpp", "only a GroupedMLP", lambda: rollout(torch.sin, X, TIMES)),
        ("cpp", "gradients of times", lambda: rollout(NET, X, TIMES.clone().requires_grad_(), C)),
        ("triton", "width may be up to 256|CUDA devices", lambda: GroupedMLP([2, 257, 2])(X)),
        ("triton", "layers may be up to 16|CUDA devices", lambda: GroupedMLP([2] * 18)(X)),
    ],
)
def test_forced_backend_raises_where_auto_falls_back(name, reason, call):
    assert call().isfinite().all()
    with fe_fast.use_backend(name), pytest.raises(RuntimeError, match=reason):
        call()
