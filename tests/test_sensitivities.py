"""The sensitivities op against derivatives of the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_fast
from fe_fast.ops.sensitivities import sensitivities

from . import backends, reference
from .compare import SEED_NAMES, Shape, assert_near, check_sensitivities, make_rollout_inputs


@pytest.fixture(params=backends.CPU, ids=str)
def backend(request):
    with request.param.active():
        yield request.param


def make_arguments(shape, batch, steps, n=2):
    """A float64 net, and the arguments of a call with all three seeds."""
    inputs = {name: value.detach().double() for name, value in make_rollout_inputs(shape, batch, steps).items()}
    inputs |= {seed: torch.randn(*inputs[name].shape, n).double() for name, seed in SEED_NAMES.items()}
    return shape.net(inputs.pop("weight")), inputs


@settings(max_examples=25)
@given(data=st.data())
def test_random_problems(backend, data):
    d, m = data.draw(st.integers(1, 7)), data.draw(st.integers(0, 2))
    time_input = data.draw(st.sampled_from([None, "step", "absolute"]))
    entries = st.sampled_from([1, 2, 3, "sin", "cos", "sincos", "ignore"])
    input_count = d + m + (time_input is not None)
    input_map = data.draw(st.none() | st.tuples(*[entries] * input_count).filter(lambda row: set(row) != {"ignore"}))
    shape = Shape(
        d=d,
        hidden=tuple(data.draw(st.lists(st.sampled_from([3, 17, 32]), max_size=2))),
        k=data.draw(st.integers(1, 3)),
        m=m,
        activation=data.draw(st.sampled_from(list(reference.ACTIVATIONS))),
        bias=data.draw(st.booleans()),
        time_input=time_input,
        input_map=input_map,
    )
    seeded = data.draw(st.sets(st.sampled_from(list(SEED_NAMES)[: 3 if m else 2]), min_size=1))
    torch.manual_seed(0)
    check_sensitivities(
        shape,
        data.draw(st.sampled_from([(), (3,), (2, 9), (61,)])),
        backend,
        data.draw(st.sampled_from(backend.dtypes)),
        n=data.draw(st.sampled_from([1, 2, 5, 14])),
        seeded=sorted(seeded),
        per_dim=data.draw(st.booleans()),
        shared_seeds=data.draw(st.booleans()),
        noncontiguous=data.draw(st.booleans()),
        mix=data.draw(st.sampled_from(["field", "step"])),
        method=data.draw(st.sampled_from(["euler", "midpoint", "rk4"])),
        substeps=data.draw(st.integers(1, 2)),
    )


@pytest.mark.parametrize("batch", [(2,), (30,)], ids=str)
def test_adaptive_tangents(backend, batch):
    shape, options = Shape(m=1, k=2, time_input="absolute"), {"method": "tsit5", "rtol": 1e-9, "atol": 1e-9}
    reference_options = {"substeps": 8}
    check_sensitivities(
        shape, batch, backend, torch.float64, reference_options=reference_options, tolerance=1e-7, **options
    )


@pytest.mark.parametrize("options", [{"mix": "field"}, {"mix": "step"}, {"method": "tsit5"}], ids=str)
def test_callables_match_grouped_mlp(options):
    shape = Shape(m=1, time_input="step")
    net, inputs = make_arguments(shape, (3,), 2)
    expected = sensitivities(net, **inputs, **options, time_input="step")
    with torch.inference_mode():
        actual = sensitivities(shape.reference_nets(net.weight), **inputs, **options, time_input="step")
    torch.testing.assert_close(actual, expected)


def test_final_only_and_batch_from_seeds(backend):
    net, inputs = make_arguments(Shape(m=1), (), 3)
    states, tangents = sensitivities(net, **inputs)
    scales = torch.tensor([1.0, -2.0]).double()
    for name in SEED_NAMES.values():
        inputs[name] = torch.stack([scale * inputs[name] for scale in scales])
    final_states, final_tangents = sensitivities(net, **inputs, final_only=True)
    assert_near(final_states, states[-1].expand(2, -1), 1e-12)
    assert_near(final_tangents, scales[:, None, None] * tangents[-1], 1e-12)


@pytest.mark.parametrize(("batch", "steps", "n"), [((0,), 2, 2), ((3,), 0, 2), ((3,), 2, 0)], ids=str)
def test_empty_calls(backend, batch, steps, n):
    net, inputs = make_arguments(Shape(m=1), batch, steps, n)
    _, tangents = sensitivities(net, **inputs)
    assert tangents.shape == (*batch, steps + 1, 2, n)
    assert torch.equal(tangents[:, 0], inputs["x0_tangents"])


def test_nan_isolation(backend):
    net, inputs = make_arguments(Shape(m=1), (9,), 2)
    expected = sensitivities(net, **inputs)
    inputs["x0"][0] = inputs["coefficient_tangents"][1] = torch.nan
    states, tangents = sensitivities(net, **inputs)
    assert torch.equal(states[1:], expected[0][1:]) and torch.equal(tangents[2:], expected[1][2:])
    assert tangents[:2, -1].isnan().all()


def test_results_are_differentiable(backend):
    shape = Shape(m=1, k=2, hidden=(3,))
    net, inputs = make_arguments(shape, (), 1)

    def op(weight, *values):
        return sensitivities(shape.net(weight), **dict(zip(inputs, values, strict=True)), method="midpoint")

    tensors = [tensor.requires_grad_() for tensor in (net.weight, *inputs.values())]
    assert torch.autograd.gradcheck(op, tensors, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("max_step", [None, 0.05])
def test_compile_fullgraph(max_step):
    net, inputs = make_arguments(Shape(m=1), (3,), 2)
    x0 = inputs.pop("x0").requires_grad_()

    def compute_loss(x0):
        states, tangents = sensitivities(net, x0, **inputs, max_step=max_step)
        return states.sum() + tangents.square().sum()

    actual, expected = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")(x0), compute_loss(x0)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, x0), torch.autograd.grad(expected, x0))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("got none of them", dict.fromkeys(SEED_NAMES.values())),
        (r"x0_tangents must have shape \[..., 2, n\]", {"x0_tangents": torch.zeros(3, 3, 2).double()}),
        (
            r"control_tangents must have shape \[..., 4 or 1, 1, n\]",
            {"control_tangents": torch.zeros(2, 1, 2).double()},
        ),
        (r"coefficient_tangents must have shape \[..., 1, 3, n\]", {"coefficient_tangents": torch.eye(3).double()}),
        ("one size n", {"x0_tangents": torch.zeros(2, 5).double()}),
        (r"x0_tangents \[4\]", {"x0_tangents": torch.zeros(4, 2, 2).double()}),
        ("x0_tangents must have dtype", {"x0_tangents": torch.eye(2)}),
    ],
)
def test_invalid_seeds(message, changes):
    net, inputs = make_arguments(Shape(m=1), (3,), 4)
    with pytest.raises((ValueError, TypeError), match=message):
        sensitivities(net, **inputs | changes)


def test_trace_dispatch_names_the_op(backend):
    net, inputs = make_arguments(Shape(m=1), (3,), 2)
    with fe_fast.trace_dispatch() as calls:
        sensitivities(net, **inputs)
    assert [(call.op, call.backend) for call in calls] == [("sensitivities", backend.name)]


@pytest.mark.parametrize("mix", ["field", "step"])
@pytest.mark.parametrize("batch", [(1,), (131,)], ids=str)
def test_threads_split_nets_or_samples(backend, set_thread_count, batch, mix):
    set_thread_count(3 if backend.name == "cpp" else 1)
    check_sensitivities(Shape(d=3, m=1, k=4, hidden=(64, 51)), batch, backend, torch.float32, n=5, steps=1, mix=mix)


@pytest.mark.parametrize("batch", [3, 40])
@pytest.mark.parametrize("zero_rows", [[0, 2], [0, 1, 2, 3]], ids=["some", "all"])
def test_outputs_with_zero_coefficients(backend, batch, zero_rows):
    """Kernels skip such outputs in the nets' Jacobians, unless any sample's coefficient is not 0."""
    shape = Shape(d=4, hidden=(17, 8), k=3, m=1)
    inputs = {name: value.detach().double() for name, value in make_rollout_inputs(shape, (batch,), 2, True).items()}
    inputs["coefficients"][:, zero_rows] = 0
    if len(zero_rows) < shape.d:
        inputs["coefficients"][-1, 2, -1] = 0.7
    seeds = {name: torch.randn(*inputs[name].shape, 6).double() for name in SEED_NAMES}

    def roll_out(weight, **arguments):
        return reference.rollout(shape.reference_nets(weight), **arguments)

    expected = reference.differentiate(roll_out, inputs, seeds)
    arguments = inputs | {SEED_NAMES[name]: seed for name, seed in seeds.items()}
    actual = sensitivities(shape.net(arguments.pop("weight")), **arguments)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_near(actual_part, expected_part, 1e-12)
