"""torch.func and forward-mode gradients on the kernels, against the reference under the same transform."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import fe_fast
from fe_fast.core.problem import VectorField
from fe_fast.ops.grouped_mlp import evaluate
from fe_fast.ops.sensitivities import sensitivities

from . import backends, reference
from .compare import Shape, assert_near

pytestmark = pytest.mark.skipif(not backends.CPP, reason="needs the C++ kernels")

SHAPE = Shape(k=2, m=1, hidden=(5,))
ARCHITECTURE = SHAPE.net().architecture
TIMES = torch.tensor([0, 0.1, 0.3]).double()


def solve_by_inverse(features, targets, ridge, per_dim=False, weights=None):
    """`torch.linalg.solve`, which the reference calls, has wrong derivatives under nested forward-mode transforms."""
    weighted = features if weights is None else weights[:, None, None] * features
    grams, moments = torch.einsum("ndi,ndj->dij", weighted, features), torch.einsum("ndi,nd->di", weighted, targets)
    if not per_dim:
        grams, moments = grams.sum(0, keepdim=True), moments.sum(0, keepdim=True)
    return (torch.linalg.inv(grams + ridge * torch.eye(2).double()) * moments[:, None]).sum(-1), grams


def make_ops(weight):
    """Pairs of an op and its reference, as functions of `x` `[3, 2]` and of `z` `[2]`, which all samples share."""
    net, nets = VectorField(ARCHITECTURE, weight), SHAPE.reference_nets(weight)

    def get_inputs(x, z):
        return torch.cat([x, x[:, :1] * z[0]], -1)

    def get_regression(x, z):
        return torch.stack([x, (x * z).sin()], -1), x.cos() * z, 0.1

    def solve(least_squares, x, z, **options):
        return torch.cat([part.flatten() for part in least_squares(*get_regression(x, z), **options)])

    weights = torch.tensor([1, 0, 2.0]).double()
    return {
        "evaluate": (
            lambda x, z: evaluate(net, get_inputs(x, z)),
            lambda x, z: torch.stack([member(get_inputs(x, z)) for member in nets], -1),
        ),
        "increments": (
            lambda x, z: fe_fast.increments(net, x, TIMES[1], z[:1], "midpoint"),
            lambda x, z: reference.increments(nets, x, TIMES[1], z[:1], "midpoint"),
        ),
        "rollout": (
            lambda x, z: fe_fast.rollout(net, x, TIMES, z[None], z[:, None], "midpoint"),
            lambda x, z: reference.rollout(nets, x, TIMES, z[None], z[:, None], "midpoint"),
        ),
        "final state": (
            lambda x, z: fe_fast.rollout(net, z, TIMES, x[:, None], x[..., None], "euler", "step", 2, final_only=True),
            lambda x, z: reference.rollout(nets, z.expand(3, 2), TIMES, x[:, None], x[..., None], "euler", "step", 2)[
                :, -1
            ],
        ),
        "least squares": (
            lambda x, z: solve(fe_fast.least_squares, x, z, weights=weights, per_dim=True, return_gram=True),
            lambda x, z: solve(solve_by_inverse, x, z, weights=weights, per_dim=True),
        ),
        "least squares targets": (
            lambda x, z: fe_fast.least_squares(weight[:, :6].reshape(3, 2, 2).detach(), x * z, 0.1),
            lambda x, z: solve_by_inverse(weight[:, :6].reshape(3, 2, 2).detach(), x * z, 0.1)[0],
        ),
    }


def stack_scaled(tensor, dim=0):
    return torch.stack([tensor, -0.5 * tensor], dim)


def compute_dual_tangent(function, x, z):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()), forward_ad.make_dual(z, -z))).tangent


def compute_forward_over_reverse(function, x, z):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone().requires_grad_(), x.cos())
        return forward_ad.unpack_dual(torch.autograd.grad(function(dual, z).square().sum(), dual)[0]).tangent


def differentiate_pull_back(function, x, z):
    output, pull_back = func.vjp(function, x, z)
    return func.jvp(pull_back, (output,), (output.cos(),))[1]


FIRST_ORDER = {
    "vmap": lambda f, x, z: func.vmap(f, (1, None))(stack_scaled(x, 1), z),
    "nested vmap": lambda f, x, z: func.vmap(func.vmap(f, (None, 0)), (0, None))(stack_scaled(x), stack_scaled(z)),
    "grad": lambda f, x, z: func.grad(lambda x, z: f(x, z).square().sum(), (0, 1))(x, z),
    "vmap(grad)": lambda f, x, z: func.vmap(func.grad(lambda z: f(x, z).square().sum()))(stack_scaled(z)),
    "grad(vmap)": lambda f, x, z: func.grad(lambda z: func.vmap(f, (None, 0))(x, z).square().sum())(stack_scaled(z)),
    "jacrev": lambda f, x, z: func.jacrev(f, (0, 1))(x, z),
    "jacfwd": lambda f, x, z: func.jacfwd(f, (0, 1))(x, z),
    "jacfwd(vmap)": lambda f, x, z: func.jacfwd(func.vmap(f, (0, None)), 1)(stack_scaled(x), z),
    "vmap(jacrev)": lambda f, x, z: func.vmap(func.jacrev(f, (0, 1)), (0, None))(stack_scaled(x), z),
    "vmap(jacfwd)": lambda f, x, z: func.vmap(func.jacfwd(f), (None, 0))(x, stack_scaled(z)),
    "dual tensors": compute_dual_tangent,
}
OTHERS = {
    "jacfwd(jacfwd)": lambda f, x, z: func.jacfwd(func.jacfwd(f, 1), 1)(x, z),
    "jacrev(jacrev)": lambda f, x, z: func.jacrev(func.jacrev(f, 1), 1)(x, z),
    "forward over reverse": compute_forward_over_reverse,
    "jvp of a pull-back": differentiate_pull_back,
    "vectorised forward mode": lambda f, x, z: torch.autograd.functional.jacobian(
        f, (x, z), vectorize=True, strategy="forward-mode"
    ),
    "functionalize": lambda f, x, z: func.functionalize(f)(x, z),
}
OP_NAMES = list(make_ops(SHAPE.net().weight))


def flatten(result):
    return result.flatten() if isinstance(result, torch.Tensor) else torch.cat(list(map(flatten, result)))


@pytest.fixture
def inputs():
    return SHAPE.net().weight.detach().double(), torch.randn(3, 2).double(), torch.randn(2).double()


@pytest.mark.parametrize("transform", FIRST_ORDER)
@pytest.mark.parametrize("op", OP_NAMES)
def test_first_order_transforms_stay_on_kernels(inputs, op, transform):
    weight, x, z = inputs
    function, reference_function = make_ops(weight)[op]
    with fe_fast.use_backend("cpp"), fe_fast.trace_dispatch() as calls:
        actual = FIRST_ORDER[transform](function, x, z)
    assert {call.backend for call in calls} == {"cpp"}
    assert_near(flatten(actual), flatten(FIRST_ORDER[transform](reference_function, x, z)), 1e-10)


@pytest.mark.parametrize("transform", OTHERS)
@pytest.mark.parametrize("op", ["evaluate", "rollout", "least squares"])
def test_other_transforms(inputs, op, transform):
    weight, x, z = inputs
    actual, expected = (flatten(OTHERS[transform](function, x, z)) for function in make_ops(weight)[op])
    assert_near(actual, expected, 1e-10)


@pytest.mark.parametrize("transform", ["vmap", "grad", "vmap(grad)", "jacrev", "vmap(jacfwd)", "dual tensors"])
@pytest.mark.parametrize("op", ["evaluate", "final state", "least squares"])
def test_autograd_through_a_transform(inputs, op, transform):
    weight, x, z = (tensor.requires_grad_() for tensor in inputs)
    gradients = []
    for function in make_ops(weight)[op]:
        loss = flatten(FIRST_ORDER[transform](function, x, z)).square().sum()
        gradients.append(flatten(torch.autograd.grad(loss, inputs, materialize_grads=True)))
    assert_near(*gradients, 1e-10)


def test_per_sample_weight_gradients(inputs):
    weight, x, z = inputs

    def compute_gradients(index):
        compute_gradient = func.grad(lambda weight, x: make_ops(weight)["rollout"][index](x, z).square().sum())
        return func.vmap(compute_gradient, (None, 0))(weight, stack_scaled(x))

    with fe_fast.use_backend("cpp"):
        assert_near(compute_gradients(0), compute_gradients(1), 1e-10)


@pytest.mark.parametrize("transform", [func.jacfwd, func.jacrev])
def test_time_derivatives_inside_vmap(inputs, transform):
    weight, x, z = inputs

    def differentiate(library, net):
        roll_out = func.vmap(lambda times: library.rollout(net, x, times, z[None], z[:, None], "euler"))
        return transform(roll_out)(stack_scaled(TIMES))

    actual = differentiate(fe_fast, VectorField(ARCHITECTURE, weight))
    assert_near(actual, differentiate(reference, SHAPE.reference_nets(weight)), 1e-10)


def test_vmap_over_sensitivities(inputs):
    weight, x, z = inputs
    net, seeds = VectorField(ARCHITECTURE, weight), torch.randn(3, 2, 4).double()

    def differentiate(x, seed):
        shared_seed = seeds[:1, :1]
        return sensitivities(net, x, TIMES, z[None], z[:, None], x0_tangents=seed, control_tangents=shared_seed)[1]

    with fe_fast.use_backend("cpp"):
        assert_near(func.vmap(differentiate)(x, seeds), differentiate(x, seeds), 1e-12)
        assert_near(func.vmap(differentiate, (None, 0))(z, seeds), differentiate(z, seeds), 1e-12)


@pytest.mark.parametrize("transform", ["vmap", "jacrev", "jacfwd"])
def test_inference_mode(inputs, transform):
    weight, x, z = inputs
    function, reference_function = make_ops(weight.requires_grad_())["rollout"]
    with torch.inference_mode():
        actual = FIRST_ORDER[transform](function, x.clone(), z.clone())
    with torch.no_grad():
        assert_near(flatten(actual), flatten(FIRST_ORDER[transform](reference_function, x, z)), 1e-10)


def test_weight_gradient_of_a_rollout_without_steps(inputs):
    weight, x, z = inputs

    def compute_loss(weight):
        return fe_fast.rollout(VectorField(ARCHITECTURE, weight), x, TIMES[:1], z[None], z[:1, None]).sum()

    assert not func.grad(compute_loss)(weight).any()


@pytest.mark.slow_in_interpreter
@pytest.mark.parametrize("transform", ["vmap(grad)", "vmap(jacrev)", "vmap(jacfwd)"])
def test_transforms_on_triton(triton_backend, inputs, transform):
    def fit_and_predict(library, least_squares, net, x, z):
        times, controls = TIMES.to(x), z[:, None]
        features = library.increments(net, x, times[1], z[:1], "euler")
        return library.rollout(net, x, times, least_squares(features, x)[None], controls, "euler")

    weight, x, z = (tensor.to(triton_backend.device, torch.float32) for tensor in inputs)
    solve = partial(fe_fast.least_squares, ridge=0.1)
    with fe_fast.trace_dispatch() as calls:
        actual = FIRST_ORDER[transform](
            partial(fit_and_predict, fe_fast, solve, VectorField(ARCHITECTURE, weight)), x, z
        )
    assert {call.backend for call in calls} == {"triton"}

    nets = SHAPE.reference_nets(inputs[0])
    function = partial(fit_and_predict, reference, lambda *regression: solve_by_inverse(*regression, 0.1)[0], nets)
    assert_near(flatten(actual), flatten(FIRST_ORDER[transform](function, *inputs[1:])), 1e-4)
