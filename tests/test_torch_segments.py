"""The torch backend recomputes a long rollout in segments."""

from unittest import mock

import pytest
import torch

import fe_fast
from fe_fast.ops import torch_route
from fe_fast.ops.sensitivities import sensitivities

from .backends import Backend
from .compare import Shape, check_rollout
from .test_sensitivities import make_arguments


@pytest.fixture(autouse=True)
def use_torch_backend():
    with fe_fast.use_backend("torch"):
        yield


def limit_segments(step_count):
    return mock.patch.object(torch_route, "_count_segment_steps", lambda *_: step_count)


@pytest.mark.parametrize("options", [{}, {"mix": "step", "substeps": 2}], ids=str)
@pytest.mark.parametrize("shared", [(), ("x0", "times", "controls")], ids=str)
def test_values_and_gradients(options, shared):
    with limit_segments(3):
        check_rollout(
            Shape(m=1, time_input="absolute"), (3,), Backend("torch"), torch.float64, 4, shared=shared, **options
        )


def test_second_derivatives_of_sensitivities():
    net, inputs = make_arguments(Shape(m=1), (2,), 3)
    leaves = [tensor.requires_grad_() for tensor in (net.weight, *inputs.values())]

    def differentiate_twice():
        loss = sum(part.square().sum() for part in sensitivities(net, **inputs, method="midpoint", final_only=True))
        gradients = torch.autograd.grad(loss, leaves, create_graph=True)
        return *gradients, *torch.autograd.grad(gradients[0].square().sum(), leaves)

    expected = differentiate_twice()
    with limit_segments(2):
        torch.testing.assert_close(differentiate_twice(), expected)


def test_saved_tensors_are_no_larger_than_inputs_and_outputs():
    net, x0, saved_sizes = fe_fast.GroupedMLP([2, 64, 2]), torch.randn(4000, 2), []

    def record_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        states = fe_fast.rollout(net, x0, torch.linspace(0, 1, 101), method="euler")
    assert states.requires_grad and sum(saved_sizes) < states.numel()
