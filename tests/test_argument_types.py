"""Integer, number and sequence arguments of the ops, and sizes that no machine holds."""

import numpy as np
import pytest
import torch

from fe_fast import GroupedMLP, Tableau, group_ranges, increments, least_squares, multiple_shoot, rollout
from fe_fast.ops.sensitivities import sensitivities

NET, X, TIMES = GroupedMLP([2, 4, 2]), torch.ones(3, 2), torch.arange(3.0)
HUGE_X = torch.ones(2).expand(10**13, 2)


@pytest.mark.parametrize("convert", [np.int64, np.int32, np.array, torch.tensor])
def test_integer_scalars_are_accepted(convert):
    def run_ops(convert):
        torch.manual_seed(0)
        net = GroupedMLP([convert(2), convert(4), convert(2)], convert(1), input_map=[convert(2), convert(1)])
        return (
            rollout(net, X, TIMES, substeps=convert(4), max_step=convert(1)),
            rollout(net[convert(0)], X, TIMES, method="tsit5", max_steps=convert(50)),
            multiple_shoot(net, X, TIMES, convert(2), convert(10))[0],
            least_squares(net(X), X, convert(1)),
        )

    torch.testing.assert_close(run_ops(convert), run_ops(int), rtol=0, atol=0)


@pytest.mark.parametrize("convert", [tuple, np.array, torch.tensor])
def test_arrays_are_accepted_as_sequences(convert):
    net = GroupedMLP(convert([2, 4, 2]), input_map=convert([2, 1]), bias=convert([True, False]))
    assert net.architecture.key == GroupedMLP([2, 4, 2], input_map=[2, 1], bias=[True, False]).architecture.key


INVALID_CALLS = {
    r"layer_sizes must be .* got 64; pass a list": lambda: GroupedMLP(64),
    r"layer_sizes\[1\] must be an integer, got the float 64.0; pass 64": lambda: GroupedMLP([2, 64.0, 2]),
    r"n_nets must be a positive integer, got the float 2.0; pass 2": lambda: GroupedMLP([2, 2], n_nets=2.0),
    r"activation must be one of .* got \['tanh'\]": lambda: GroupedMLP([2, 2], activation=["tanh"]),
    "at least one input, got 'ignore'": lambda: GroupedMLP([2, 2], input_map="ignore"),
    r"at least one input, got \['ignore', 'ignore'\]": lambda: GroupedMLP([1, 2], input_map=["ignore", "ignore"]),
    "power must be at most 1024, got 10000000000": lambda: GroupedMLP([2, 2], input_map=10**10),
    "index of a net must be an integer, got 0.0": lambda: NET[0.0],
    "substeps must be a positive integer, got the float 2.5": lambda: rollout(NET, X, TIMES, substeps=2.5),
    "max_steps must be .* 1000.0; pass 1000": lambda: rollout(NET, X, TIMES, method="tsit5", max_steps=1e3),
    "rtol must be a number, got the str '1e-3'": lambda: rollout(NET, X, TIMES, method="tsit5", rtol="1e-3"),
    r"method must be one of .* got \['rk4'\]": lambda: rollout(NET, X, TIMES, method=["rk4"]),
    "times must be a tensor, an array or numbers, got None": lambda: rollout(NET, X, None),
    "dt must be a tensor, an array or numbers, got '0.1'": lambda: increments(NET, X, "0.1"),
    "group_size must be an integer, got the float 3.0; pass 3": lambda: multiple_shoot(NET, X, TIMES, 3.0),
    "n_points must be .* got the float 10.0; pass 10": lambda: group_ranges(10.0, 3),
    "ridge must be a number, got the NoneType None": lambda: least_squares(NET(X), X, None),
    "order must be .* got the float 1.5": lambda: Tableau([()], [1], order=1.5),
    r"weights would have shape \[1, 1000006000002\] and take 3,725.3 GiB, and the limit": lambda: GroupedMLP(
        [2, 10**6, 10**6, 2]
    ),
    "n_nets must be at most 1,048,576, got 10,000,000": lambda: GroupedMLP([1, 1], 10**7),
    r"result would have shape \[10000000000000, 2, 1\] .* limit": lambda: NET(HUGE_X),
    r"result would have shape \[10000000000000, 3, 2\] .* limit": lambda: rollout(torch.sin, HUGE_X, TIMES),
    "tangents would have shape .* limit": lambda: sensitivities(NET, HUGE_X, TIMES, x0_tangents=torch.eye(2)),
    "2,000,000,000,000 steps, and the limit is 100,000,000": lambda: rollout(NET, X, TIMES, substeps=10**12),
    "Gram matrix .* limit": lambda: least_squares(torch.ones(1, 1, 10**6), torch.ones(1, 1)),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_error_names_parameter_and_value(message):
    with pytest.raises((TypeError, ValueError), match=message):
        INVALID_CALLS[message]()
