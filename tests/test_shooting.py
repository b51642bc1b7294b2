"""`multiple_shoot` against a reference loop over groups, and its edge cases."""

import pytest
import torch

import fe_fast

from . import reference
from .compare import Shape, assert_matches, assert_near

SHAPE = Shape(m=1, k=2, hidden=(7,))


def sum_squared_errors(targets, predictions):
    return (targets - predictions).square().sum()


def sum_absolute_errors(targets, predictions):
    return (targets - predictions).abs().sum()


def compute_reference_loss(
    nets,
    states,
    times,
    group_size,
    continuity_term,
    loss=sum_squared_errors,
    continuity_loss=sum_absolute_errors,
    controls=None,
    **options,
):
    last_index = states.shape[-2] - 1
    total = 0
    for start in range(0, last_index, group_size - 1):
        stop = start + group_size
        targets = states[..., start:stop, :]
        group_controls = None if controls is None else controls[..., start:, :]
        predictions = reference.rollout(
            nets, targets[..., 0, :], times[..., start:stop], controls=group_controls, **options
        )
        total = total + loss(targets, predictions)
        next_start = stop - 1  # consecutive groups share one point
        if next_start < last_index:
            total = total + continuity_term * continuity_loss(predictions[..., -1, :], states[..., next_start, :])
    return total


def make_inputs(batch, point_count):
    run_axes = [1] * len(batch[1:])  # the runs of a system share its coefficients
    return {
        "weight": SHAPE.net().weight,
        "states": torch.randn(*batch, point_count, 2),
        "times": (0.2 * torch.rand(*batch, point_count)).cumsum(-1),
        "coefficients": torch.randn(*batch[:1], *run_axes, 1, 2),
        "controls": torch.randn(*batch, point_count - 1, 1),
    }


def check_shooting(backend, batch, point_count, group_size, solver_options=None, **losses):
    solver_options = solver_options or {"method": "rk4"}
    is_adaptive = "method" not in solver_options
    reference_options = {"mix": solver_options.get("mix", "field"), "substeps": 16 if is_adaptive else 1}
    loss_options = {"group_size": group_size, "continuity_term": 7, **losses}

    def op(weight, **arguments):
        return fe_fast.multiple_shoot(SHAPE.net(weight), **arguments, **loss_options, **solver_options)[0]

    def reference_op(weight, **arguments):
        return compute_reference_loss(SHAPE.reference_nets(weight), **arguments, **loss_options, **reference_options)

    grad_input_names = ["weight", "states", "coefficients", "controls"]
    assert_matches(op, reference_op, make_inputs(batch, point_count), grad_input_names, backend, torch.float32)


def test_short_last_group_included():
    assert fe_fast.group_ranges(10, 5) == [range(5), range(4, 9), range(8, 10)]
    states = torch.randn(3, 10, 2)
    _, predictions = fe_fast.multiple_shoot(torch.sin, states, torch.linspace(0, 1, 10), group_size=5)
    assert [prediction.shape for prediction in predictions] == [(3, 5, 2), (3, 5, 2), (3, 2, 2)]
    assert torch.equal(torch.stack([prediction[:, 0] for prediction in predictions], 1), states[:, [0, 4, 8]])


@pytest.mark.parametrize("group_size", [1, 11, 0, -3])
def test_group_sizes_out_of_range(group_size):
    with pytest.raises(ValueError, match=f"between 2 and the number of points, 10, got {group_size}"):
        fe_fast.multiple_shoot(torch.sin, torch.ones(10, 2), torch.arange(10), group_size=group_size)


@pytest.mark.parametrize("group_size", [2, 3, 4, 6])
def test_matches_reference(backend, group_size):
    check_shooting(backend, (), 6, group_size)


@pytest.mark.parametrize("options", [{"rtol": 1e-6}, {"method": "rk4", "mix": "step"}], ids=str)
def test_batched_systems_and_runs(cpu_backend, options):
    check_shooting(cpu_backend, (3, 4), 10, 5, options)


@pytest.mark.parametrize("custom_names", [["loss"], ["continuity_loss"], ["loss", "continuity_loss"]], ids=str)
def test_custom_losses(cpu_backend, custom_names):
    losses = {
        "loss": lambda targets, prediction: (targets - 2 * prediction).abs().mean(),
        "continuity_loss": lambda end, start: (end - start).square().sum(),
    }
    check_shooting(cpu_backend, (3, 4), 10, 5, **{name: losses[name] for name in custom_names})


@pytest.mark.parametrize("method", ["rk4", "tsit5"])
@pytest.mark.parametrize("group_size", [2, 3, 4])
def test_nan_padded_batch_matches_unbatched(cpu_backend, method, group_size):
    inputs = {name: value.detach().double() for name, value in make_inputs((2,), 7).items()}
    net = SHAPE.net(inputs.pop("weight").requires_grad_())
    inputs["states"][0, 3:] = torch.nan
    inputs["times"][0, 3:] = torch.nan
    inputs["controls"][0, 2:] = torch.nan
    weights = inputs["times"].isfinite()
    batched_loss = fe_fast.multiple_shoot(net, **inputs, group_size=group_size, method=method, weights=weights)[0]
    unbatched_loss = 0
    for run, point_count in enumerate([3, 7]):
        run_inputs = {name: inputs[name][run, :point_count] for name in ("states", "times", "controls")}
        run_inputs["coefficients"] = inputs["coefficients"][run]
        unbatched_loss = (
            unbatched_loss
            + fe_fast.multiple_shoot(net, **run_inputs, group_size=min(group_size, point_count), method=method)[0]
        )
    assert_near(batched_loss, unbatched_loss, 1e-12)
    (actual_grad,) = torch.autograd.grad(batched_loss, net.weight)
    (expected_grad,) = torch.autograd.grad(unbatched_loss, net.weight)
    assert_near(actual_grad, expected_grad, 1e-12)


@pytest.mark.parametrize("losses", [{}, {"loss": sum_absolute_errors}], ids=len)
def test_solver_failure_returns_infinite_loss(losses):
    loss, _ = fe_fast.multiple_shoot(torch.square, torch.ones(4, 1), 2 * torch.arange(4), **losses)
    assert loss == torch.inf


def test_float64_unix_timestamps():
    states, times = torch.randn(30, 2), torch.linspace(0, 1, 30, dtype=torch.float64)
    expected, predictions = fe_fast.multiple_shoot(torch.sin, states, times)
    actual, _ = fe_fast.multiple_shoot(torch.sin, states, times + 1.7e9)
    assert sum(len(prediction) - 1 for prediction in predictions) == 29
    assert_near(actual, expected, 1e-5)


@pytest.mark.parametrize("point_count", [3, 8, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_repeated_call_matches_validated_call(cpu_backend, point_count, dtype):
    """From its second call on, the C++ backend runs a single run without the general path."""
    net = fe_fast.GroupedMLP([2, 7, 2], dtype=dtype)

    def compute_results(states, times, continuity_term):
        loss, predictions = fe_fast.multiple_shoot(net, states, times, 3, continuity_term)
        last_prediction = predictions[-1]
        results = [loss, last_prediction]
        for objective in 3 * loss, loss + last_prediction.sum(), last_prediction.sum():
            results += torch.autograd.grad(objective, net.weight, retain_graph=True)
        if point_count == 8:
            (gradient,) = torch.autograd.grad(loss, net.weight, create_graph=True)
            results += torch.autograd.grad(gradient.square().sum(), net.weight)
        with torch.no_grad():
            return [*results, fe_fast.multiple_shoot(net, states, times, 3, continuity_term)[0]]

    for continuity_term in 100, 7:
        states = torch.randn(2, point_count, dtype=dtype).mT
        times = (0.2 * torch.rand(point_count, dtype=dtype)).cumsum(0)
        with fe_fast.trace_dispatch():  # turns the cache off
            expected = compute_results(states, times, continuity_term)
        torch.testing.assert_close(compute_results(states, times, continuity_term), expected)
        with torch.no_grad():
            net.weight.mul_(0.9)
