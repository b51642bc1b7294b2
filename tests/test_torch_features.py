"""The ops under torch's compiler and transforms, against the reference under the same."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import fe_fast
from fe_fast.core.problem import Problem, StepControl
from fe_fast.core.tableaus import METHODS
from fe_fast.ops import integration, least_squares, solve, subdivision
from fe_fast.ops.schema import describe_problem

from . import reference
from .compare import Shape, assert_near

SHAPE = Shape(k=2, hidden=(5,))
TIMES = torch.tensor([0, 0.1, 0.3, 0.4]).double()


def fit_and_predict(library, net, x, mix="field"):
    features = library.increments(net, x, x.new_tensor(0.1))
    solution = library.least_squares(features, x.sin(), 1e-2)
    coefficients = solution[0] if library is reference else solution
    return library.rollout(net, x, TIMES.to(x.device), coefficients[None], mix=mix)


def run_fe_fast(weight, x, **options):
    return fit_and_predict(fe_fast, SHAPE.net(weight), x, **options)


def run_reference(weight, x, **options):
    return fit_and_predict(reference, SHAPE.reference_nets(weight), x, **options)


@pytest.fixture
def inputs():
    return SHAPE.net().weight.detach().double(), torch.randn(4, 2).double()


def compute_dual_tangent(function, weight, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(weight, forward_ad.make_dual(x, x.cos()))).tangent


def run_double_backward(function, weight, x):
    weight, x = weight.clone().requires_grad_(), x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(weight, x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), weight)[0]


TRANSFORMS = {
    "vmap": lambda f, w, x: func.vmap(f, (None, 0))(w, torch.stack([x, 2 * x])),
    "vmap over weights": lambda f, w, x: func.vmap(f, (0, None))(torch.stack([w, 2 * w]), x),
    "grad": lambda f, w, x: func.grad(lambda w: f(w, x).square().sum())(w),
    "jacrev": lambda f, w, x: func.jacrev(f, 1)(w, x),
    "jvp": lambda f, w, x: func.jvp(f, (w, x), (w.cos(), x.cos()))[1],
    "hessian": lambda f, w, x: func.hessian(lambda x: f(w, x).square().sum())(x),
    "vectorised jacobian": lambda f, w, x: torch.autograd.functional.jacobian(lambda x: f(w, x), x, vectorize=True),
    "dual tensors": compute_dual_tangent,
    "double backward": run_double_backward,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(inputs, name):
    def call_with_weight(weight, x):
        return func.functional_call(pipeline, {"net.weight": weight}, (x,))

    pipeline = Pipeline(SHAPE.net())
    assert_near(TRANSFORMS[name](call_with_weight, *inputs), TRANSFORMS[name](run_reference, *inputs), 1e-9)


class Pipeline(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return fit_and_predict(fe_fast, self.net, x)


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-11), ({"method": "tsit5", "rtol": 1e-9}, 1e-5)], ids=str)
def test_step_jacobians(options, tolerance):
    shape = Shape(m=1)
    net, coefficients = shape.net(dtype=torch.float64), torch.randn(1, 3).double()
    x, u = torch.randn(5, 2).double(), torch.randn(5, 1).double()

    def compute_jacobians(rollout, net, **options):
        return func.vmap(
            func.jacrev(lambda x, u: rollout(net, x, TIMES[:2], coefficients, u[None], **options)[-1], (0, 1))
        )(x, u)

    expected = compute_jacobians(reference.rollout, shape.reference_nets(net.weight))
    for actual, reference_value in zip(compute_jacobians(fe_fast.rollout, net, **options), expected, strict=True):
        assert_near(actual, reference_value, tolerance)


@pytest.mark.parametrize("mix", ["field", "step"])
def test_gradgradcheck(cpu_backend, inputs, mix):
    leaves = [value.requires_grad_() for value in inputs]
    assert torch.autograd.gradgradcheck(lambda weight, x: run_fe_fast(weight, x, mix=mix), leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda weight, x: SHAPE.net(weight)(x), leaves, fast_mode=True)


@pytest.mark.parametrize("options", [{}, {"substeps": 2}, {"method": "tsit5", "rtol": 1e-10, "atol": 1e-10}], ids=str)
def test_gradients_of_times(options):
    net, x = Shape(k=1, time_input="absolute").net(dtype=torch.float64), torch.randn(3, 2).double()
    times = TIMES.clone().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda times: fe_fast.rollout(net, x, times, time_input="absolute", **options), times
    )


def compute_loss(net, x):
    states = fit_and_predict(fe_fast, net, x)
    shooting_loss = fe_fast.multiple_shoot(net, states, TIMES.to(x.device), coefficients=x[:, None], method="rk4")[0]
    return shooting_loss + net(x).square().sum()


def assert_compiles(function, net, device, **options):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, **options)
    for batch in (4, 7):
        x = torch.randn(batch, 2, device=device, requires_grad=True)
        actual, expected = compiled(net, x), function(net, x)
        assert_near(actual, expected, 1e-4)
        gradients = [torch.autograd.grad(loss, [net.weight, x]) for loss in (actual, expected)]
        for actual_gradient, expected_gradient in zip(*gradients, strict=True):
            assert_near(actual_gradient, expected_gradient, 1e-4)


@pytest.mark.slow_in_interpreter
def test_compile_without_graph_breaks(compiled_backend):
    device = compiled_backend.device
    assert_compiles(compute_loss, SHAPE.net().to(device), device, backend="aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_compile_torch_backend_without_graph_breaks(device):
    with fe_fast.use_backend("torch"):
        assert_compiles(compute_loss, SHAPE.net().to(device), device, backend="aot_eager")


@pytest.mark.slow
def test_compile_with_inductor():
    assert_compiles(compute_loss, SHAPE.net(), "cpu")


def test_compile_adaptive_solve(cpu_backend):
    if cpu_backend.name == "torch":
        pytest.skip("unrolls a number of steps that depends on the data, which a graph cannot hold")
    assert_compiles(
        lambda net, x: fe_fast.multiple_shoot(net, x, x.new_ones(len(x)).cumsum(0))[0],
        Shape(k=1).net(),
        "cpu",
        backend="aot_eager",
    )


@pytest.mark.slow_in_interpreter
def test_opcheck(compiled_backend):
    net, device, name = (SHAPE.net().to(compiled_backend.device), compiled_backend.device, compiled_backend.name)

    def make_leaf(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    operands = net.weight, make_leaf(3, 2), torch.full((2,), 0.1, device=device), None, None, make_leaf(3, 1, 2)
    description = describe_problem(name, net.architecture, Problem(METHODS["euler"], "field", (3,), 2))
    adaptive_problem = Problem(METHODS["tsit5"], "field", (3,), 2, control=StepControl(1e-3, 1e-6, 100))
    split_description = describe_problem(
        name, net.architecture, Problem(METHODS["euler"], "field", (3,), 2, 1, None, 0.06)
    )
    detached = [tensor if tensor is None else tensor.detach() for tensor in operands]
    states = integration.integrate_op(*detached, *description)
    regression = make_leaf(2, 5, 2, 3), make_leaf(2, 5, 2), None, False
    solution, _, factors = (tensor.detach() for tensor in least_squares.least_squares_op(*regression, 0.1, name))
    calls = {
        integration.integrate_op: (*operands, *description),
        integration.integrate_backward_op: (states.cos(), states, [True, True, False, True], *detached, *description),
        least_squares.least_squares_op: (*regression, 0.1, name),
        least_squares.least_squares_backward_op: (
            solution,
            factors,
            regression[0].detach(),
            regression[1].detach(),
            None,
            False,
            0.1,
            name,
        ),
        subdivision.choose_steps_op: (*detached, True, *describe_problem(name, net.architecture, adaptive_problem)),
        solve.solve_op: (*operands, None, None, None, *split_description),
    }
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.slow_in_interpreter
def test_autocast_keeps_full_precision(backend):
    net, x = SHAPE.net().to(backend.device), torch.randn(4, 2, device=backend.device).bfloat16()
    expected = fit_and_predict(fe_fast, net, x.float())
    with torch.autocast(backend.device, torch.bfloat16):
        assert torch.equal(net(x), net(x.float()))
        actual = fit_and_predict(fe_fast, net, x.float())
    assert torch.equal(actual, expected)
    assert_near(*(torch.autograd.grad(states.sum(), net.weight)[0] for states in (actual, expected)), 1e-6)


def test_gradients_after_inference_mode(cpu_backend):
    net, x = SHAPE.net(), torch.randn(4, 2)
    with torch.inference_mode():
        expected = compute_loss(net, x.clone())
    loss = compute_loss(net, x)
    assert_near(loss, expected, 1e-6)
    assert torch.autograd.grad(loss, net.weight)[0].any()


@pytest.mark.slow_in_interpreter
def test_repeated_backward_is_bitwise_equal(backend):
    net = SHAPE.net().to(backend.device)
    loss = fit_and_predict(fe_fast, net, torch.randn(4, 2, device=backend.device)).sum()
    assert torch.equal(*(torch.autograd.grad(loss, net.weight, retain_graph=True)[0] for _ in range(2)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["auto", "triton", "torch"])
def test_cuda_graph_replay(name):
    net, x, times = SHAPE.net().cuda(), torch.randn(40, 2, device="cuda"), TIMES.cuda()

    def run_step():
        coefficients = fe_fast.least_squares(fe_fast.increments(net, x, 0.1), x.sin(), 1e-2)
        states = fe_fast.rollout(net, x, times, coefficients[None])
        return states, *torch.autograd.grad(states.square().sum(), net.weight)

    with fe_fast.use_backend(name):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # warms up
            run_step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = run_step()
        x.normal_()
        graph.replay()
        for actual, expected in zip(outputs, run_step(), strict=True):
            assert_near(actual, expected, 1e-6)


@pytest.mark.parametrize("is_forward_inside", [False, True])
def test_backward_inside_autocast(cpu_backend, is_forward_inside):
    net, x = SHAPE.net(), torch.randn(4, 2)
    expected = torch.autograd.grad(compute_loss(net, x), net.weight)[0]
    with torch.autocast("cpu", torch.bfloat16, enabled=is_forward_inside):
        loss = compute_loss(net, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(torch.autograd.grad(loss, net.weight)[0], expected)
        assert torch.is_autocast_enabled("cpu")


def test_backward_inside_autocast_with_a_callable():
    layer, x = torch.nn.Linear(2, 2), torch.randn(4, 2)

    def compute_gradient():
        return torch.autograd.grad(fe_fast.rollout(lambda x: layer(x).sin(), x, TIMES).sum(), layer.weight)[0]

    expected = compute_gradient()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(compute_gradient(), expected)
