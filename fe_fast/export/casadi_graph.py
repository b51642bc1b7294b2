"""Builds the CasADi graph of a model's step. Only `build_step_function` uses the data's units."""

from collections.abc import Callable
from functools import partial
from math import nan, pi, sqrt, tau
from typing import Any

import casadi
import numpy as np
from casadi import MX

from ..core.architecture import COSINE, SINE
from ..core.tableaus import METHODS
from ..ops.step_limit import STEP_TOLERANCE
from .casadi_physics import build_expression_function
from .snapshot import MAX_STEP_COUNT, Snapshot


def _compute_sigmoid(x: MX) -> MX:
    """The form with exp has a NaN derivative where exp overflows."""
    return (1 + casadi.tanh(x / 2)) / 2


def _compute_relu(x: MX) -> MX:
    """fmax would turn NaN into 0."""
    return x * (x > 0)


_ACTIVATIONS: dict[str, Callable[[MX], MX]] = {
    "tanh": casadi.tanh,
    "relu": _compute_relu,
    "sigmoid": _compute_sigmoid,
    "silu": lambda x: x * _compute_sigmoid(x),
    "gelu": lambda x: x * (1 + casadi.erf(x / sqrt(2))) / 2,
    "softplus": lambda x: _compute_relu(x) + casadi.log1p(casadi.exp(x * (1 - 2 * (x > 0)))),
}


def build_step_function(snapshot: Snapshot, max_dt: float) -> casadi.Function:
    d = snapshot.state_dim
    x, u, coefficients, dt = arguments = _make_symbols(snapshot)
    scaled = (casadi.vertcat(x, u) - snapshot.centers) / snapshot.scales
    start = scaled[:d]
    for dim in snapshot.angles:
        start[dim] -= tau * casadi.floor((start[dim] + pi) / tau)
    max_step_count = _find_max_step_count(snapshot, max_dt)
    end = _integrate(snapshot, start, scaled[d:, 0], coefficients, dt / snapshot.time_unit, max_step_count)
    x_next = x + (end - start) * snapshot.scales[:d]
    return casadi.Function("step", arguments, [x_next], ["x", "u", "coefficients", "dt"], ["x_next"])


def _make_symbols(snapshot: Snapshot) -> list[MX]:
    shape = snapshot.default_coefficients.shape if snapshot.has_coefficients else (0, 1)
    x, u = MX.sym("x", snapshot.state_dim), MX.sym("u", snapshot.u_size)
    return [x, u, MX.sym("coefficients", *shape), MX.sym("dt")]


def _count_parts(dt: Any, max_length: float) -> Any:
    return casadi.fmax(casadi.ceil(casadi.fabs(dt) / max_length - STEP_TOLERANCE), 1)


def _find_max_step_count(snapshot: Snapshot, max_dt: float) -> int:
    """Of any dt up to `max_dt`."""
    dt, part_count = max_dt / snapshot.time_unit, 1
    if snapshot.control_history:
        part_count = _count_parts(dt, snapshot.sample_interval)
        dt = min(dt, snapshot.sample_interval * (1 + STEP_TOLERANCE))
    step_count = part_count * _count_parts(dt, snapshot.max_step)
    if step_count > MAX_STEP_COUNT:
        raise ValueError(
            f"max_dt={max_dt:g} needs {step_count:,.0f} RK4 steps, and the limit is {MAX_STEP_COUNT:,}; "
            "pass a smaller max_dt, in the time unit of the training data"
        )
    return int(step_count)


def _integrate(snapshot: Snapshot, x: MX, u: MX, coefficients: MX, dt: MX, max_step_count: int) -> MX:
    """The graph has `max_step_count` steps. Those that `dt` does not need are not evaluated."""
    part_count = _count_parts(dt, snapshot.sample_interval) if snapshot.control_history else 1
    part_length = dt / part_count
    steps_per_part = _count_parts(part_length, snapshot.max_step)
    step_count = part_count * steps_per_part

    symbols = _make_symbols(snapshot)
    rk4_step = casadi.Function("rk4_step", symbols, [symbols[0] + _compute_increment(snapshot, *symbols)])
    optional_step = casadi.Function.if_else("optional_step", rk4_step, casadi.Function("skip", symbols, symbols[:1]))
    for index in range(max_step_count):
        elapsed = casadi.floor(index / steps_per_part) * part_length
        arguments = x, _delay_controls(snapshot, u, elapsed, part_length), coefficients, dt / step_count
        x = rk4_step(*arguments) if index == 0 else optional_step(index < step_count, *arguments)

    is_valid = step_count <= max_step_count
    if snapshot.control_history:
        is_valid = casadi.logic_and(is_valid, dt >= 0)
    return x * casadi.if_else(is_valid, 1, nan)


def _delay_controls(snapshot: Snapshot, u: MX, elapsed: MX, length: MX) -> MX:
    """The mean control from `elapsed` to `elapsed + length` at each delay, where u's first control is held from 0."""
    if not snapshot.control_history:
        return u
    controls = casadi.vertsplit(u, snapshot.control_dim)
    length = casadi.if_else(length > 0, length, snapshot.sample_interval)
    times = [(lag + 1) * snapshot.sample_interval - elapsed for lag in range(snapshot.control_history)]
    # For each lag, the fraction of the interval before the control that is `lag` entries newer ends.
    fractions = [casadi.fmin(casadi.fmax(time / length, 0), 1) for time in times]
    delayed = []
    for delay in range(len(controls)):
        changes = (
            fractions[delay - source] * (controls[source] - controls[source - 1]) for source in range(1, delay + 1)
        )
        delayed.append(sum(changes, controls[0]))
    return casadi.vertcat(*delayed)


def _compute_increment(snapshot: Snapshot, x: MX, u: MX, coefficients: MX, dt: MX) -> MX:
    gains = MX(casadi.DM(snapshot.output_gains))
    if snapshot.is_basis:
        factors, other_inputs = [gains * column for column in casadi.horzsplit(coefficients)], u
    else:
        factors, other_inputs = [gains], casadi.vertcat(u, casadi.vec(coefficients))
    nets = [_build_net_function(snapshot, weights) for weights in snapshot.weights]
    physics = None if snapshot.physics is None else build_expression_function(snapshot.physics)

    def mix_nets(evaluate_term: Callable[[casadi.Function], MX]) -> MX:
        return sum((factor * evaluate_term(net) for factor, net in zip(factors, nets, strict=True)), MX(0))

    def evaluate_field(inputs: MX) -> MX:
        rate = mix_nets(lambda net: net(inputs))
        return rate if physics is None else rate + physics(inputs)

    integrate_field = partial(_compute_rk4_increment, x=x, other_inputs=other_inputs, dt=dt)
    return mix_nets(integrate_field) if snapshot.mixes_increments else integrate_field(evaluate_field)


def _compute_rk4_increment(field: Callable[[MX], MX], x: MX, other_inputs: MX, dt: MX) -> MX:
    tableau = METHODS["rk4"]
    stages: list[MX] = []

    def sum_stages(weights: tuple[float, ...]) -> MX:
        return dt * sum(weight * stage for weight, stage in zip(weights, stages, strict=True) if weight)

    for row in tableau.a:
        stages.append(field(casadi.vertcat(x + sum_stages(row), other_inputs)))
    return sum_stages(tableau.b)


def _build_net_function(snapshot: Snapshot, weights: np.ndarray) -> casadi.Function:
    architecture = snapshot.architecture
    inputs = MX.sym("inputs", architecture.n_inputs)
    values = casadi.vertcat(*(_compute_feature(inputs[source], power) for source, power in snapshot.features))
    for index, (input_count, output_count, matrix_offset, bias_offset) in enumerate(architecture.layers):
        if index > 0:
            values = _ACTIVATIONS[architecture.activation](values)
        matrix = weights[matrix_offset : matrix_offset + input_count * output_count].reshape(output_count, -1)
        values = casadi.mtimes(casadi.DM(matrix), values) + weights[bias_offset : bias_offset + output_count]
    return casadi.Function("net", [inputs], [values])


def _compute_feature(x: MX, power: int) -> MX:
    if power == SINE:
        return casadi.sin(x)
    return casadi.cos(x) if power == COSINE else x**power
