"""Values and gradients of the integration ops against the float64 reference, on every backend."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_fast
from fe_fast.backends import cpp, selection

from . import reference
from .backends import CPP
from .compare import ROLLOUT_GRAD_INPUTS, Shape, check_evaluate, check_increments, check_rollout

METHODS = ["euler", "midpoint", "rk4"]
ALL_FEATURES_SHAPE = Shape(d=3, m=2, time_input="absolute", input_map=(1, "sincos", 3, "cos", 2, "sin"))


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("batch", [(1,), (2, 35)])
def test_activations(backend, activation, batch):
    for dtype in backend.dtypes:
        check_evaluate(Shape(activation=activation), batch, backend, dtype)


@pytest.mark.parametrize("hidden", [(), (1,), (51, 77), (16, 5, 33, 64), (128,)], ids=str)
@pytest.mark.parametrize("batch", [(), (3,), (67,)], ids=str)
@pytest.mark.slow_in_interpreter
def test_depths_and_widths(backend, hidden, batch):
    for dtype in backend.dtypes:
        check_increments(Shape(hidden=hidden, k=2, bias=len(hidden) != 2), batch, backend, dtype, "midpoint")


@pytest.mark.parametrize("method", METHODS)
def test_increments_with_time_controls_and_input_map(backend, method):
    for dtype in backend.dtypes:
        check_increments(ALL_FEATURES_SHAPE, (2, 19), backend, dtype, method, noncontiguous=True)


@pytest.mark.parametrize("mix", ["field", "step"])
@pytest.mark.parametrize("batch", [(), (3,), (2, 19)], ids=str)
@pytest.mark.slow_in_interpreter
def test_rollout_with_time_controls_and_input_map(backend, mix, batch):
    for dtype in backend.dtypes:
        check_rollout(ALL_FEATURES_SHAPE, batch, backend, dtype, mix=mix, per_dim=bool(batch), noncontiguous=True)


@pytest.mark.parametrize("mix", ["field", "step"])
@pytest.mark.parametrize("grad_input_name", ROLLOUT_GRAD_INPUTS)
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.slow_in_interpreter
def test_single_input_gradient(backend, mix, grad_input_name, activation):
    shape = Shape(m=1, k=2, hidden=(37,), activation=activation)
    options = {"mix": mix, "method": "midpoint", "grad_input_names": [grad_input_name]}
    for batch in [(2,), (33,)]:
        check_rollout(shape, batch, backend, backend.dtypes[-1], **options)


@pytest.mark.parametrize("mix", ["field", "step"])
@pytest.mark.parametrize("time_input", ["step", "absolute"])
@pytest.mark.slow_in_interpreter
def test_substeps(backend, mix, time_input):
    shape = Shape(m=1, k=2, hidden=(9,), time_input=time_input)
    check_rollout(shape, (3,), backend, backend.dtypes[-1], mix=mix, method="midpoint", substeps=3)


@pytest.mark.parametrize("mix", ["field", "step"])
@pytest.mark.parametrize("batch", [(1,), (5,), (150,)], ids=str)
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_recomputation_over_activation_budget(cpu_backend, monkeypatch, mix, batch, activation):
    monkeypatch.setattr(cpp, "ACTIVATION_BUDGET", 0)
    shape = Shape(
        d=3, m=2, k=5, hidden=(64, 64), activation=activation, time_input="step", input_map=ALL_FEATURES_SHAPE.input_map
    )
    for grad_input_names in [ROLLOUT_GRAD_INPUTS, ROLLOUT_GRAD_INPUTS[1:]]:
        check_rollout(shape, batch, cpu_backend, torch.float64, mix=mix, grad_input_names=grad_input_names)
    check_increments(shape, batch, cpu_backend, torch.float64)


@pytest.mark.parametrize("mix", ["field", "step"])
@pytest.mark.parametrize("batch", [(1,), (150,)], ids=str)
@pytest.mark.parametrize("cpp_backend", CPP, ids=str)
def test_partial_tape_gives_same_gradients_as_complete_tape(cpp_backend, monkeypatch, mix, batch):
    torch.manual_seed(0)
    net = fe_fast.GroupedMLP([2, 20, 20, 2], 3, "silu")
    x0 = torch.randn(*batch, 2, requires_grad=True)
    coefficients = torch.randn(*batch, 1, 3, requires_grad=True)

    def compute_gradients():
        with cpp_backend.active():
            states = fe_fast.rollout(net, x0, torch.linspace(0, 1, 11), coefficients, mix=mix)
        tape_size = states.grad_fn.saved_tensors[-1].numel()
        return tape_size, torch.autograd.grad(states.square().sum(), (net.weight, x0, coefficients))

    complete_size, expected = compute_gradients()
    for fraction in 0.35, 0.99:
        monkeypatch.setattr(cpp, "ACTIVATION_BUDGET", int(fraction * complete_size))
        tape_size, actual = compute_gradients()
        assert 0 < tape_size <= fraction * complete_size
        assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("budget", [0, 100_000, 2**24], ids=["no tape", "room for signs", "complete tape"])
@pytest.mark.parametrize("cpp_backend", CPP, ids=str)
def test_backward_computes_weight_gradient_only_if_used(cpp_backend, monkeypatch, budget, activation):
    monkeypatch.setattr(cpp, "ACTIVATION_BUDGET", budget)
    net = fe_fast.GroupedMLP([2, 64, 64, 2], 3, activation, dtype=torch.float64)
    x = torch.randn(100, 2, dtype=torch.float64, requires_grad=True)
    with fe_fast.use_backend("torch"):
        expected = torch.autograd.grad(fe_fast.increments(net, x, 0.1).square().sum(), (x, net.weight))
    with cpp_backend.active():
        loss = fe_fast.increments(net, x, 0.1).square().sum()
    with mock.patch.object(selection.CPP, "integrate_backward", wraps=selection.CPP.integrate_backward) as backward:
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], expected[0])
        torch.testing.assert_close(torch.autograd.grad(loss, (x, net.weight)), expected)
    assert [call.args[1].needs_input_grad.weight for call in backward.call_args_list] == [False, True]


@pytest.mark.parametrize("thread_count", [1, 2, 3, 7])
@pytest.mark.parametrize("batch", [(1,), (16,), (300,)], ids=str)
def test_thread_counts(cpu_backend, set_thread_count, thread_count, batch):
    set_thread_count(thread_count)
    shape = Shape(m=1, k=11, hidden=(77, 77))
    for mix in ["field", "step"]:
        check_rollout(shape, batch, cpu_backend, torch.float32, mix=mix, method="midpoint")
    check_increments(shape, batch, cpu_backend, torch.float32)


@st.composite
def draw_shape(draw, max_width):
    d = draw(st.integers(1, 18))
    m = draw(st.integers(0, 3))
    time_input = draw(st.sampled_from([None, "step", "absolute"]))
    input_count = d + m + (time_input is not None)
    input_maps = st.lists(st.sampled_from([1, 2, "sin", "cos", "sincos"]), min_size=input_count, max_size=input_count)
    return Shape(
        d=d,
        m=m,
        hidden=tuple(draw(st.lists(st.integers(1, max_width), max_size=3))),
        k=draw(st.integers(1, 5)),
        activation=draw(st.sampled_from(list(reference.ACTIVATIONS))),
        bias=draw(st.booleans()),
        time_input=time_input,
        input_map=draw(st.none() | input_maps.map(tuple)),
    )


@pytest.mark.slow_in_interpreter
def test_random_problems(backend):
    @settings(max_examples=12 if backend.name == "triton" else 80)
    @given(st.data())
    def check_problem(data):
        def draw_element(options):
            return data.draw(st.sampled_from(options))

        def draw_subset(options):
            return sorted(data.draw(st.sets(st.sampled_from(options))))

        torch.manual_seed(data.draw(st.integers(0, 1000)))
        shape = data.draw(draw_shape(max_width=90))
        dtype = draw_element(backend.dtypes)
        batch = tuple(data.draw(st.lists(st.integers(1, 12), max_size=2)))
        options = {"method": draw_element(METHODS), "noncontiguous": draw_element([False, True])}
        grad_input_names = draw_subset(["weight", "x", "controls"])
        check_increments(shape, batch, backend, dtype, grad_input_names=grad_input_names, **options)
        check_rollout(
            shape,
            batch,
            backend,
            dtype,
            steps=draw_element([1, 2, 3]),
            per_dim=draw_element([False, True]),
            mix=draw_element(["field", "step"]),
            shared=draw_subset(["x0", "times", "coefficients", "controls"]),
            grad_input_names=draw_subset(ROLLOUT_GRAD_INPUTS),
            **options,
        )

    check_problem()


@pytest.mark.parametrize("mix", ["field", "step"])
@pytest.mark.parametrize("batch", [2, 17])
def test_gradcheck(cpu_backend, mix, batch):
    shape = Shape(m=1, k=2, hidden=(5, 4), time_input="step")
    times = torch.tensor([0.0, 0.2, 0.5])
    inputs = [shape.net().weight.detach(), torch.randn(batch, 2), torch.randn(batch, 2, 2), torch.randn(batch, 2, 1)]

    def compute_outputs(weight, x0, coefficients, controls):
        net = shape.net(weight)
        states = fe_fast.rollout(net, x0, times, coefficients, controls, mix=mix, time_input="step")
        return states, fe_fast.increments(net, x0, 0.3, controls[:, 0], time_input="step")

    inputs = [tensor.double().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(compute_outputs, inputs, fast_mode=batch > 2)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("scale", [1e-3, 1, 30])
def test_error_within_4x_of_torch_float32(backend, activation, scale):
    shape = Shape(hidden=(64, 64), k=2, activation=activation, bias=scale >= 1)
    net, x = shape.net(), torch.randn(256, 2) * scale
    expected = torch.stack(
        [reference_net(x.double()) for reference_net in shape.reference_nets(net.weight.double())], -1
    )
    torch_output = torch.stack([module(x) for module in net.to_modules()], -1)
    actual = net.to(backend.device)(x.to(backend.device)).cpu()
    actual_rmse = (actual - expected).square().mean().sqrt()
    torch_rmse = (torch_output - expected).square().mean().sqrt()
    assert actual_rmse <= 4 * torch_rmse


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activation_accuracy_over_full_range(backend, activation):
    magnitudes = torch.cat([torch.logspace(-30, 30, 121), torch.linspace(0, 25, 200)])
    for dtype in backend.dtypes:
        x = torch.cat([magnitudes, -magnitudes]).to(dtype)[:, None]
        shape = Shape(d=1, hidden=(1,), k=1, activation=activation, bias=False)
        net = shape.net(torch.ones(1, 2, dtype=dtype, device=backend.device))
        actual = net(x.to(backend.device))[..., 0].cpu()
        eps = torch.finfo(dtype).eps
        expected = reference.ACTIVATIONS[activation](x.double())
        # torch's GELU has a small error relative to |x|, but not relative to its near-zero output for x << 0.
        scale = x.abs() if activation == "gelu" else expected.abs() + torch.finfo(dtype).tiny / eps
        assert ((actual - expected).abs() <= 16 * eps * scale).all()


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("midpoint", 2), ("rk4", 4)])
def test_convergence_order(cpu_backend, method, order):
    shape = Shape(time_input="absolute")
    net, x0 = shape.net(dtype=torch.float64), torch.randn(4, 2).double()
    times = torch.tensor([0.0, 2.0]).double()
    coefficients = 3 * torch.randn(1, 1, 3).double()
    expected = reference.rollout(
        shape.reference_nets(net.weight.detach()), x0, times, coefficients, substeps=256, time_input="absolute"
    )

    def compute_error(substeps):
        actual = fe_fast.rollout(net, x0, times, coefficients, method=method, substeps=substeps, time_input="absolute")
        return (actual - expected).norm()

    observed_order = torch.log2(compute_error(16) / compute_error(32)).item()
    assert observed_order == pytest.approx(order, abs=0.25)
