"""`least_squares` against the float64 reference, and on singular, non-finite and empty inputs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_fast

from . import reference
from .backends import Backend
from .compare import assert_matches, assert_near


def check_least_squares(
    backend,
    dtype,
    batch,
    point_count,
    dim_count,
    k,
    per_dim,
    weighted,
    grad_input_names=("features", "targets"),
    noncontiguous=False,
):
    inputs = {
        "features": torch.randn(*batch, point_count, dim_count, k),
        "targets": torch.randn(*batch, point_count, dim_count),
        "weights": torch.rand(*batch, point_count) if weighted else None,
    }

    def concatenate_outputs(coefficients, gram):
        return torch.cat([coefficients[..., None], gram / point_count], dim=-1)

    def op(**arguments):
        return concatenate_outputs(*fe_fast.least_squares(**arguments, ridge=0.5, per_dim=per_dim, return_gram=True))

    def reference_op(**arguments):
        return concatenate_outputs(*reference.least_squares(**arguments, ridge=0.5, per_dim=per_dim))

    assert_matches(op, reference_op, inputs, grad_input_names, backend, dtype, noncontiguous)


@pytest.mark.parametrize("per_dim", [False, True])
@pytest.mark.parametrize(("batch", "point_count", "k"), [((), 700, 8), ((2, 2), 9, 1), ((1,), 40, 100)], ids=str)
def test_values_and_gradients(backend, per_dim, batch, point_count, k):
    for dtype in backend.dtypes:
        check_least_squares(
            backend, dtype, batch, point_count, 2, k, per_dim, weighted=bool(batch), noncontiguous=per_dim
        )


@pytest.mark.slow_in_interpreter
def test_random_problems(backend):
    @settings(max_examples=8 if backend.is_interpreted else 60)
    @given(
        st.tuples(st.lists(st.integers(1, 3), max_size=2), st.integers(1, 200), st.integers(1, 4), st.integers(1, 35)),
        st.tuples(st.booleans(), st.booleans(), st.sets(st.sampled_from(["features", "targets"])), st.booleans()),
    )
    def check_problem(sizes, options):
        torch.manual_seed(0)
        batch, point_count, dim_count, k = sizes
        per_dim, weighted, grad_input_names, noncontiguous = options
        check_least_squares(
            backend,
            backend.dtypes[-1],
            batch,
            point_count,
            dim_count,
            k,
            per_dim,
            weighted,
            grad_input_names,
            noncontiguous,
        )

    check_problem()


def test_weights_gradient():
    check_least_squares(
        Backend("auto"),
        torch.float64,
        (2,),
        9,
        2,
        3,
        per_dim=False,
        weighted=True,
        grad_input_names=("features", "weights"),
    )


def test_gradcheck(cpu_backend):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 7, 2, 3), (2, 7, 2)]]

    def compute_outputs(features, targets):
        return fe_fast.least_squares(features, targets, 0.1, per_dim=True, return_gram=True)

    assert torch.autograd.gradcheck(compute_outputs, inputs)
    assert torch.autograd.gradgradcheck(compute_outputs, inputs)


def test_ridge_applied_but_excluded_from_gram(backend):
    features = torch.randn(10, 2, 3, device=backend.device)
    targets = torch.randn(10, 2, device=backend.device)
    for ridge in (0, 1):
        expected_outputs = reference.least_squares(features.cpu().double(), targets.cpu().double(), ridge)
        actual_outputs = fe_fast.least_squares(features, targets, ridge, return_gram=True)
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            assert_near(actual, expected, 1e-6)


@pytest.mark.parametrize("scale", [1e3, 1e8])
@pytest.mark.slow_in_interpreter
def test_underdetermined_fit_with_large_features(backend, scale):
    net = fe_fast.GroupedMLP([2, 16, 2], 100, "relu").to(backend.device)
    x = scale + torch.randn(5, 2, device=backend.device) * scale / 10
    features = net(x).detach()
    targets = torch.randn(5, 2)
    coefficients = fe_fast.least_squares(features, targets.to(backend.device), 1e-6)
    assert_near((features.double() * coefficients).sum(-1), targets, 2e-3)


def test_singular_system_nan_isolation(backend):
    features, targets = torch.randn(8, 20, 2, 3), torch.randn(8, 20, 2)
    features[5, ..., 2] = features[5, ..., 0]
    device_features = features.to(backend.device, copy=True).requires_grad_()
    coefficients = fe_fast.least_squares(device_features, targets.to(backend.device), ridge=0)
    coefficients.sum().backward()
    regular_systems = torch.arange(8) != 5
    assert coefficients[5].isnan().all()
    expected, _ = reference.least_squares(features[regular_systems].double(), targets[regular_systems].double(), 0)
    assert_near(coefficients[regular_systems], expected, 1e-6)
    assert device_features.grad[regular_systems].isfinite().all()
    assert device_features.grad[5].isnan().all()


def test_zero_weight_masks_non_finite_rows(backend):
    features = torch.randn(7, 2, 3, device=backend.device)
    targets = torch.randn(7, 2, device=backend.device)
    features[4:], targets[4:] = torch.nan, torch.inf
    features.requires_grad_()
    padded = fe_fast.least_squares(features, targets, weights=torch.arange(7, device=backend.device) < 4)
    unpadded = fe_fast.least_squares(features[:4], targets[:4])
    assert_near(padded, unpadded, 1e-6)
    (actual_grad,) = torch.autograd.grad(padded.sum(), features)
    (expected_grad,) = torch.autograd.grad(unpadded.sum(), features)
    assert_near(actual_grad, expected_grad, 1e-5)


@pytest.mark.parametrize("invalid_input", ["features", "targets", "weights"])
def test_invalid_input_nan_isolation(backend, invalid_input):
    inputs = {"features": torch.randn(2, 9, 2, 3), "targets": torch.randn(2, 9, 2), "weights": torch.ones(2, 9)}
    inputs[invalid_input][1, 3] = -1 if invalid_input == "weights" else torch.nan
    coefficients = fe_fast.least_squares(**{name: value.to(backend.device) for name, value in inputs.items()})
    assert coefficients[0].isfinite().all()
    assert coefficients[1].isnan().all()


def test_empty_inputs(backend):
    def solve_ones(*shape):
        features = torch.ones(*shape, 2, 3, device=backend.device)
        targets = torch.ones(*shape, 2, device=backend.device)
        return fe_fast.least_squares(features, targets)

    assert solve_ones(0, 5).shape == (0, 1, 3)
    assert solve_ones(4, 0).tolist() == [[[0, 0, 0]]] * 4


@pytest.mark.parametrize("scale", [10, 1000])
@pytest.mark.parametrize("point_count", [6, 3000])
def test_collinear_columns_of_unequal_size(cpu_backend, scale, point_count):
    a, b = (torch.randint(-size, size + 1, (200, point_count, 1)).float() for size in (9 * scale, 9))
    features, targets = torch.stack([a, a + b, b], -1), torch.randn(200, point_count, 1)
    weights = torch.rand(200, point_count)
    assert fe_fast.least_squares(features, targets, 0).isnan().all()
    assert fe_fast.least_squares(features, targets, 0, weights=weights).isnan().all()
    assert fe_fast.least_squares(features, targets, 1e-30).isfinite().all()


def test_ill_conditioned_system_is_solved_without_ridge(cpu_backend):
    a, b = torch.randn(2, 50, 1, dtype=torch.float64)
    features = torch.stack([a, 1e9 * (a + 1e-5 * b)], -1)
    expected = torch.tensor([[1, 1e-9]], dtype=torch.float64)
    torch.testing.assert_close(fe_fast.least_squares(features, features @ expected[0], 0), expected, rtol=1e-4, atol=0)
