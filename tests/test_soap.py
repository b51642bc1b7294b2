from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fe_fast.core.architecture import Architecture
from fe_fast.training import soap

from .compare import assert_near


def compute_reference_step(weight, gradient, state, learning_rate, weight_factor, decay, bias_correction):
    """For one layer of one net, in NumPy."""
    left, right, left_covariance, right_covariance, momentum, variance = state
    left_covariance = decay * left_covariance + (1 - decay) * gradient @ gradient.T
    right_covariance = decay * right_covariance + (1 - decay) * gradient.T @ gradient
    momentum = soap.MOMENTUM * momentum + (1 - soap.MOMENTUM) * gradient
    variance = decay * variance + (1 - decay) * (left.T @ gradient @ right) ** 2
    denominator = np.sqrt(variance) + soap.NOISE_FLOOR * np.sqrt(variance.max()) + soap.MIN_DENOMINATOR
    rotated = np.clip(
        bias_correction * left.T @ momentum @ right / denominator, -soap.MAX_DIRECTION, soap.MAX_DIRECTION
    )
    weight = weight_factor * (weight - learning_rate * left @ rotated @ right.T)
    return weight, left, right, left_covariance, right_covariance, momentum, variance


def get_matrices(architecture, weight):
    return [torch.cat([matrix, bias[..., None]], -1).double() for matrix, bias in architecture.split(weight)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@settings(max_examples=8)
@given(sizes=st.lists(st.integers(1, 35), min_size=2, max_size=4), k=st.integers(1, 3))
@example(sizes=[2, 64, 129, 2], k=3)
def test_step_matches_float64_reference(cpu_backend, dtype, sizes, k):
    architecture, tensors, step_sizes = Architecture(sizes), {}, (0.5, 0.9, 0.75, 2.0)
    for index, (inputs, m) in enumerate(pairwise(sizes)):
        n = inputs + 1
        for side, size in ("left", m), ("right", n):
            tensors[f"{index}.{side}"] = torch.linalg.qr(torch.randn(k, size, size)).Q
            tensors[f"{index}.{side}_covariance"] = torch.randn(k, size, size)
        tensors |= {f"{index}.momentum": torch.randn(k, m, n), f"{index}.variance": 0.1 + torch.rand(k, m, n)}
    weight, gradient = torch.randn(2, architecture.n_parameters, k, dtype=dtype).mT
    state = soap.restore_state(architecture, weight, tensors)
    inputs = [tensor.clone() for tensor in (weight, gradient, *state)]

    updated_weight, updated = soap.take_step(architecture, weight, gradient, state, weight.new_tensor(step_sizes))
    assert all(map(torch.equal, inputs, (weight, gradient, *state)))
    updated_tensors = soap.name_tensors(architecture, updated)
    layers = zip(*(get_matrices(architecture, tensor) for tensor in (weight, gradient, updated_weight)), strict=True)
    for index, (matrices, gradients, updated_matrices) in enumerate(layers):
        names = [f"{index}.{name}" for name in soap.LayerState._fields]
        for net in range(k):
            layer_state = [tensors[name][net].double().numpy() for name in names]
            expected = compute_reference_step(matrices[net].numpy(), gradients[net].numpy(), layer_state, *step_sizes)
            actual = [updated_matrices[net], *(updated_tensors[name][net] for name in names)]
            for value, reference in zip(actual, expected, strict=True):
                assert_near(value, torch.from_numpy(reference), 30 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("loss", [torch.nan, torch.inf])
def test_non_finite_loss_leaves_the_weights(cpu_backend, loss):
    architecture = Architecture([2, 5, 2])
    weight = torch.randn(2, architecture.n_parameters)
    state = soap.update_eigenbases(
        architecture, weight * loss, soap.restore_state(architecture, weight, {}), torch.ones(4)
    )
    updated_weight, _ = soap.take_step(architecture, weight, weight * loss, state, torch.ones(4), torch.tensor(loss))
    assert torch.equal(updated_weight, weight)


def test_state_of_another_shape_is_refused():
    """The kernel would read beyond its end."""
    architecture, wider = Architecture([2, 5, 2]), Architecture([2, 6, 2])
    tensors = soap.name_tensors(architecture, soap.restore_state(architecture, torch.ones(1, 1), {}))
    with pytest.raises(ValueError, match=r"0.left must have shape \[1, 6, 6\], got \[1, 5, 5\]"):
        soap.restore_state(wider, torch.ones(1, wider.n_parameters), tensors)
