"""Tests `accelerate` on the published libraries. Those that are not installed are skipped."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import fe_fast
from fe_fast.backends.selection import CPP

from .compare import assert_near
from .foreign import mlp, stack_outputs
from .libraries import EXAMPLES, is_installed, load, transitions

BASIS_KINDS = {
    "FunctionEncoder": ["NeuralODE", "ParallelMLP", "MLP"],
    "function_encoder": ["NeuralODE", "MLP", "StackedMLP", "MultiHeadedMLP"],
    "neuromancer": ["RK4", "MLP", "RK2", "Euler"],
}
CASES = [
    (library, kind, has_average)
    for library, kinds in BASIS_KINDS.items()
    for kind in kinds
    for has_average in (False, True)
]


@pytest.fixture(params=CASES, ids=str)
def example_pair(request):
    """Returns an unmodified example, and an identical one that is accelerated after its optimizer was created."""
    library, kind, has_average = request.param
    if not is_installed(library):
        pytest.skip(f"{library} is not installed")

    def build_example():
        torch.manual_seed(0)
        return EXAMPLES[library](kind, has_average, k=3, points=100)

    original = build_example()
    accelerated = build_example()
    model = accelerated.model
    expected_type = type(model)
    expected_parameter_ids = list(map(id, model.parameters()))
    assert fe_fast.accelerate(model) is model
    assert type(model) is expected_type
    assert list(map(id, model.parameters())) == expected_parameter_ids
    return original, accelerated


def compute_outputs_and_gradients(example):
    x, state_changes = transitions(6, 200)
    coefficients = example.fit(x, state_changes)
    prediction = example.predict(x.requires_grad_(), coefficients)
    leaves = [x, *example.model.parameters()]
    gradients = torch.autograd.grad(prediction.square().sum(), leaves, allow_unused=True)
    return (coefficients, prediction, *gradients)


def test_coefficients_outputs_and_gradients_match(example_pair):
    original, accelerated = example_pair
    original.model.double()
    accelerated.model.double()
    torch.set_default_dtype(torch.float64)
    try:
        with mock.patch.object(CPP, "integrate", wraps=CPP.integrate) as kernel:
            expected_tensors = compute_outputs_and_gradients(original)
            actual_tensors = compute_outputs_and_gradients(accelerated)
    finally:
        torch.set_default_dtype(torch.float32)
    assert kernel.called
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual is None) == (expected is None)
        if actual is not None:
            assert_near(actual, expected, 1e-8)


def test_training_losses_and_rollout_match(example_pair):
    original, accelerated = example_pair
    expected_losses = torch.tensor([original.train() for _ in range(5)])
    actual_losses = torch.tensor([accelerated.train() for _ in range(5)])
    assert expected_losses[-1] != expected_losses[0]
    assert_near(actual_losses, expected_losses, 2e-3)

    accelerated.model.load_state_dict(original.model.state_dict())
    expected_states = original.roll_out(3)()
    actual_states = accelerated.roll_out(3)()
    assert_near(actual_states, expected_states, 2e-2)


def test_state_dict_deepcopy_and_pickle_round_trip(example_pair):
    original, accelerated = example_pair
    accelerated.train()
    # FunctionEncoder's newest commit stores an iterator and a lambda, which cannot be pickled.
    if hasattr(accelerated.model, "data_iter"):
        accelerated.model.data_iter = None
        accelerated.model._inner_product = None
    original.model.load_state_dict(accelerated.model.state_dict())
    x = torch.randn(6, 200, 2)
    has_integrator = any(hasattr(module, "integrator") for module in accelerated.model.modules())
    inputs = (x, torch.full((6, 200), 0.1)) if has_integrator else x

    def evaluate_basis(model):
        forward = getattr(model, "forward_basis_functions", model.basis_functions)
        return forward(inputs)

    model_copies = [copy.deepcopy(accelerated.model), pickle.loads(pickle.dumps(accelerated.model))]
    # The copies must not read the Parameters of the model that they were copied from.
    for parameter in accelerated.model.parameters():
        parameter.data.zero_()
    expected = evaluate_basis(original.model)
    assert not torch.equal(evaluate_basis(accelerated.model), expected)
    for model_copy in model_copies:
        assert_near(evaluate_basis(model_copy), expected, 1e-5)


requires_neuromancer = pytest.mark.skipif(not is_installed("neuromancer"), reason="neuromancer is not installed")


def build_neuromancer_encoder(method, h=0.1, **block_options):
    integrator = getattr(load("neuromancer.dynamics.integrators"), method)
    nets = [integrator(load("neuromancer.modules.blocks").MLP(2, 2, **block_options), h=h) for _ in range(3)]
    return load("neuromancer.modules.function_encoder").FunctionEncoder(nets)


@requires_neuromancer
@pytest.mark.parametrize("method", ["Euler", "Euler_Trap", "RK2", "RK4", "RK4_Trap", "Luther"])
def test_neuromancer_integrator_with_numpy_step_size(method):
    model = fe_fast.accelerate(build_neuromancer_encoder(method, np.float32(0.1), nonlin=nn.Tanh))
    x = torch.randn(4, 200, 2)
    for h in np.float32(0.1), np.int64(1):
        for net in model.basis_functions:
            net.h = h
        with mock.patch.object(CPP, "integrate", wraps=CPP.integrate) as kernel:
            assert_near(model.forward_basis_functions(x), type(model).forward_basis_functions(model, x), 1e-5)
        assert kernel.called


@requires_neuromancer
def test_neuromancer_fehlberg_records_only_real_calls():
    model = build_neuromancer_encoder("Runge_Kutta_Fehlberg", nonlin=nn.Tanh)
    with pytest.warns(UserWarning, match="runs unfused"):
        fe_fast.accelerate(model)
    x = torch.randn(4, 200, 2)
    for call_count in range(4):
        assert [error.shape for error in model.basis_functions[0].local_error] == [x.shape] * call_count
        model.forward_basis_functions(x)


@requires_neuromancer
def test_neuromancer_sequential_basis_is_a_list_of_nets():
    basis = nn.Sequential(*[mlp([2, 16, 2]) for _ in range(8)])
    model = fe_fast.accelerate(load("neuromancer.modules.function_encoder").FunctionEncoder(basis))
    x = torch.randn(4, 200, 2)
    with mock.patch.object(CPP, "integrate", wraps=CPP.integrate) as kernel:
        assert_near(model.forward_basis_functions(x), stack_outputs(basis, x), 1e-5)
    assert kernel.called


@pytest.mark.skipif(not is_installed("FunctionEncoder"), reason="FunctionEncoder is not installed")
def test_coefficients_of_one_function_keep_their_shape():
    model = EXAMPLES["FunctionEncoder"](k=3).model
    x, state_changes = transitions(1, 200)
    expected = model.compute_representation(x, state_changes)[0]
    assert fe_fast.accelerate(model).compute_representation(x, state_changes)[0].shape == expected.shape


@requires_neuromancer
def test_neuromancer_default_activation_is_refused():
    with pytest.raises(fe_fast.UnsupportedModel, match="SoftExponential"):
        fe_fast.accelerate(build_neuromancer_encoder("RK4"))
