"""`max_step`, against a reference that solves each sample and interval on its own."""

from unittest import mock

import pytest
import torch

import fe_fast
from fe_fast.core.problem import VectorField
from fe_fast.ops import solve, step_limit
from fe_fast.ops.sensitivities import sensitivities

from . import reference
from .compare import ROLLOUT_GRAD_INPUTS, SEED_NAMES, Shape, assert_matches, assert_near, make_rollout_inputs

SHAPE = Shape(m=1, k=2, hidden=(5,), time_input="absolute")
OPTIONS = {"max_step": 0.1, "time_input": "absolute", "method": "midpoint"}
RAGGED = torch.tensor([[0, 0.05, 0.1, 0.15], [1, 1.25, 1.25, 1.1], [0, 0.1, 0.95, 1]])
TIMES = {"ragged": RAGGED, "shared": RAGGED[1], "uniform": torch.tensor([0, 0.25, 0.5, 0.75]), "short": RAGGED[0]}


def make_inputs(times=RAGGED):
    inputs = make_rollout_inputs(SHAPE, (3,), 3) | {"times": times}
    return {name: value.detach().double().clone() for name, value in inputs.items()}


def roll_out(weight, **arguments):
    return fe_fast.rollout(SHAPE.net(weight), **OPTIONS | arguments)


def roll_out_reference(weight, times, **arguments):
    nets = SHAPE.reference_nets(weight)
    return reference.rollout_with_max_step(nets, times=times.expand(3, -1), **OPTIONS | arguments)


@pytest.fixture(params=["one grid", "groups"])
def grouping(request):
    with mock.patch.object(step_limit, "_is_padding_excessive", lambda *_: request.param == "groups"):
        yield


# Only samples with different times can run in groups.
for_each_grid = pytest.mark.parametrize(
    ("times", "grouping"), [*((name, "one grid") for name in TIMES), ("ragged", "groups")], indirect=["grouping"]
)


@for_each_grid
@pytest.mark.parametrize("options", [{}, pytest.param({"mix": "step", "substeps": 2}, marks=pytest.mark.slow)], ids=str)
def test_values_and_gradients(cpu_backend, grouping, times, options):
    assert_matches(
        lambda **inputs: roll_out(**inputs, **options),
        lambda **inputs: roll_out_reference(**inputs, **options),
        make_inputs(TIMES[times]),
        ROLLOUT_GRAD_INPUTS,
        cpu_backend,
        torch.float64,
    )


@for_each_grid
@pytest.mark.parametrize("final_only", [False, True])
def test_tangents(grouping, times, final_only):
    inputs = make_inputs(TIMES[times])
    seeds = {name: torch.randn(*inputs[name].shape, 2).double() for name in SEED_NAMES}
    expected = reference.differentiate(roll_out_reference, inputs, seeds)
    inputs |= {SEED_NAMES[name]: seed for name, seed in seeds.items()}
    actual = sensitivities(SHAPE.net(inputs.pop("weight")), **inputs, **OPTIONS, final_only=final_only)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_near(actual_part, expected_part[:, -1] if final_only else expected_part, 1e-11)


def test_time_gradients(grouping):
    inputs = make_inputs()
    times = inputs["times"].requires_grad_()
    actual, expected = (
        torch.autograd.grad(op(**inputs).square().sum(), times) for op in (roll_out, roll_out_reference)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nonfinite_time_isolation(grouping, value):
    inputs = make_inputs()
    expected = roll_out(**inputs)
    inputs["times"][0, 2] = value
    actual = roll_out(**inputs)
    assert_near(actual[1:], expected[1:], 1e-13)
    assert_near(actual[0, :2], expected[0, :2], 1e-13)
    assert not actual[0, 2:].isfinite().any()


def test_padding_does_not_evaluate_the_final_state():
    """The first sample ends where the field is NaN, and the second takes more steps."""
    x0, times = torch.tensor([[0.25], [100.0]]), torch.tensor([[0, 1.0], [0, 3.0]])
    states = fe_fast.rollout(lambda x: -x.sqrt(), x0, times, method="euler", max_step=1)
    assert states[0, -1] == -0.25


def test_rounded_intervals_take_one_step():
    net, x0, times = fe_fast.GroupedMLP([2, 8, 2]), torch.randn(2), torch.arange(1000) * 0.05
    assert torch.equal(fe_fast.rollout(net, x0, times, max_step=0.05), fe_fast.rollout(net, x0, times))


def test_one_long_interval_does_not_lengthen_other_samples():
    times = torch.tensor([0, 0.1]).repeat(500, 1)
    times[7, 1] = 10
    with mock.patch.object(solve, "integrate", wraps=solve.integrate) as integrate:
        fe_fast.rollout(fe_fast.GroupedMLP([2, 2]), torch.randn(500, 2), times, max_step=0.1)
    assert [(call.args[1].batch, call.args[1].steps) for call in integrate.call_args_list] == [((499,), 1), ((1,), 100)]


def test_multiple_shoot():
    net, states, times = fe_fast.GroupedMLP([2, 8, 2]), torch.randn(6, 2), torch.arange(6.0)
    actual = fe_fast.multiple_shoot(net, states, times, method="rk4", max_step=0.3)[0]
    expected = fe_fast.multiple_shoot(net, states, times, method="rk4", substeps=4)[0]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, net.weight), torch.autograd.grad(expected, net.weight))


def test_adaptive_method_resolves_a_short_pulse():
    def pulse(inputs):
        return torch.exp(-(((inputs[..., :1] - 6) / 0.1) ** 2))

    options = {"method": "tsit5", "time_input": "absolute", "max_step": 0.5, "rtol": 1e-6}
    with torch.no_grad():
        states = fe_fast.rollout(pulse, torch.zeros(1), [0, 10], **options)
    assert states[-1].item() == pytest.approx(0.1 * torch.pi**0.5, rel=1e-4)


def test_vmap_over_times():
    inputs = make_inputs()
    weight = inputs.pop("weight")
    net = SHAPE.net(weight)
    actual = torch.vmap(lambda arguments: fe_fast.rollout(net, **arguments, **OPTIONS))(inputs)
    assert_near(actual, roll_out_reference(weight, **inputs), 1e-11)


def test_capture_gives_nan_for_long_intervals():
    inputs = make_inputs()
    with mock.patch.object(step_limit, "_has_readable_values", lambda _: False):
        actual = roll_out(**inputs)
    assert_near(actual[0], roll_out(**inputs)[0], 1e-13)
    assert actual[1, 1:].isnan().all() and actual[2, :2].isfinite().all() and actual[2, 2:].isnan().all()


class Rollout(torch.nn.Module):
    def forward(self, weight, x0, times, coefficients, controls):
        field = VectorField(ARCHITECTURE, weight)
        return fe_fast.rollout(field, x0, times, coefficients, controls, **OPTIONS)


ARCHITECTURE = SHAPE.net().architecture


@pytest.mark.slow
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_graph_follows_the_times(cpu_backend, tracer):
    examples = tuple(make_inputs(RAGGED / 100).values())
    if tracer == "compile":
        torch.compiler.reset()
        traced = torch.compile(Rollout(), fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(Rollout(), examples).module()
    traced(*examples)
    names = ROLLOUT_GRAD_INPUTS
    assert_matches(
        lambda **inputs: traced(*inputs.values()), roll_out_reference, make_inputs(), names, cpu_backend, torch.float64
    )


@pytest.mark.parametrize(
    ("message", "max_step"),
    [("1,000,000,000 steps, and the limit is 1,000,000 .* unit", 0.05), ("positive", 0), ("positive", torch.nan)],
)
def test_invalid_max_step(message, max_step):
    with pytest.raises(ValueError, match=message):
        fe_fast.rollout(fe_fast.GroupedMLP([2, 2]), torch.zeros(2), [0, 5e7], max_step=max_step)


@pytest.mark.parametrize("interval_count", [3, 40])
@pytest.mark.parametrize("first_interval", [0.25, -0.25, 0.05, 0.45, 0])
def test_step_counts_of_nearly_uniform_grids(interval_count, first_interval):
    """Euler's method multiplies the solution of x' = -x by 1 - dt at each step."""
    dt = torch.tensor([0, first_interval] + [0.25] * interval_count, dtype=torch.float64)
    counts = (dt.abs() / 0.1).ceil().clamp(min=1)
    states = fe_fast.rollout(torch.neg, torch.ones(1).double(), dt.cumsum(0), method="euler", max_step=0.1)
    assert_near(states[:, 0], ((1 - dt / counts) ** counts).cumprod(0), 1e-12)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_jacobians_under_vmap(cpu_backend, transform):
    inputs = make_inputs()
    net, x0 = SHAPE.net(inputs["weight"]), inputs["x0"]
    _, expected = reference.differentiate(roll_out_reference, inputs, {"x0": torch.eye(2)})
    differentiate = transform(lambda *arguments: fe_fast.rollout(net, *arguments, **OPTIONS, final_only=True))
    actual = torch.vmap(differentiate)(x0, inputs["times"], inputs["coefficients"], inputs["controls"])
    assert_near(actual, expected[:, -1], 1e-11)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_gives_nan_beyond_its_steps():
    def decay(times):
        return fe_fast.rollout(torch.neg, torch.ones(1), times, method="euler", max_step=0.1)

    traced = torch.jit.trace(decay, torch.tensor([0, 0.2, 0.4]), check_trace=False)
    shorter, longer = torch.tensor([0, 0.1, 0.3]), torch.tensor([0, 0.3, 0.6])
    assert torch.equal(traced(shorter), decay(shorter))
    assert traced(longer)[1:].isnan().all()
