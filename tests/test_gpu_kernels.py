"""Each GPU layout, tile size and form of the sum over nets against float64: on the card, or in the interpreter."""

from functools import partial

import pytest
import torch

import fe_fast
from fe_fast.core.operands import Operands, Seeds
from fe_fast.core.problem import Problem, VectorField
from fe_fast.core.tableaus import METHODS
from fe_fast.kernels.candidates import IntegrationCandidate, RegressionCandidate
from fe_fast.ops.sensitivities import sensitivities
from fe_fast.ops.tangents import integrate_tangents

from . import reference
from .backends import pin_candidate
from .compare import (
    Shape,
    assert_matches,
    assert_near,
    check_evaluate,
    check_increments,
    check_rollout,
    check_sensitivities,
    make_rollout_inputs,
)

TILE_SIZES = [(32, 2), (64, 4), (128, 8)]
TILES = [IntegrationCandidate(layout, *size) for layout in ("resident", "streamed") for size in TILE_SIZES]
RESIDENT, STREAMED = IntegrationCandidate("resident", 64, 4), IntegrationCandidate("streamed", 32, 2)
REGISTER, PER_ROUND = IntegrationCandidate("register", 4, 4), RESIDENT._replace(per_round=True)
LAYOUTS = [REGISTER, RESIDENT, STREAMED]

RICH = Shape(d=3, m=2, k=3, hidden=(17,), time_input="absolute", input_map=(1, "sincos", 3, "cos", 2, "sin"))
SMALL = Shape(m=1, k=3, hidden=(9,))
MIXES = pytest.mark.parametrize("mix", ["field", "step"])


def parametrize_candidates(candidates, quick=None):
    """In the interpreter, those not in `quick` are slow tests. By default one tile size of each layout is quick."""
    slow_candidates = {*TILES, STREAMED._replace(per_round=True)} - {RESIDENT, STREAMED}
    if quick is not None:
        slow_candidates = set(candidates) - set(quick)
    parameters = []
    for candidate in candidates:
        marks = [pytest.mark.slow_in_interpreter] if candidate in slow_candidates else []
        parameters.append(pytest.param(candidate, id=candidate.name, marks=marks))
    return pytest.mark.parametrize("candidate", parameters)


def get_batch(candidate):
    """More than one tile, with the last one partly filled."""
    return (3,) if candidate.layout == "register" else (candidate.block_m + 3,)


def select_grad_inputs(candidate, names):
    """The largest tile is never a candidate for the weight gradient."""
    return names if candidate.block_m == 128 else ["weight", *names]


@parametrize_candidates(TILES)
def test_increments_on_each_tile_size(triton_backend, candidate):
    with pin_candidate(triton_backend, candidate):
        check_increments(
            RICH,
            get_batch(candidate),
            triton_backend,
            torch.float32,
            "midpoint",
            select_grad_inputs(candidate, ["x", "controls"]),
            noncontiguous=True,
        )


@MIXES
@parametrize_candidates([REGISTER, *TILES, PER_ROUND, STREAMED._replace(per_round=True)])
def test_rollout_on_each_route(triton_backend, candidate, mix):
    with pin_candidate(triton_backend, candidate):
        check_rollout(
            RICH,
            get_batch(candidate),
            triton_backend,
            torch.float32,
            mix=mix,
            per_dim=True,
            method="midpoint",
            grad_input_names=select_grad_inputs(candidate, ["x0", "coefficients", "controls"]),
        )


@MIXES
@parametrize_candidates([REGISTER, *TILES, PER_ROUND, STREAMED._replace(per_round=True)], quick=[STREAMED, PER_ROUND])
def test_tangents_on_each_route(triton_backend, candidate, mix):
    """With 3 directions, a sample's rows cross the border between two tiles."""
    batch = (2,) if candidate.layout == "register" else (candidate.block_m // 3 + 2,)
    with pin_candidate(triton_backend, candidate):
        check_sensitivities(RICH, batch, triton_backend, torch.float32, mix=mix, per_dim=True, method="midpoint")


@pytest.mark.sanitized
@pytest.mark.parametrize("seeded", ["x0", "coefficients", "controls"])
@parametrize_candidates([*LAYOUTS, PER_ROUND], quick=[])
def test_one_shared_seed(triton_backend, candidate, seeded):
    options = {"seeded": [seeded], "shared_seeds": True, "noncontiguous": True, "method": "euler", "substeps": 2}
    with pin_candidate(triton_backend, candidate):
        check_sensitivities(SMALL, (2, 1), triton_backend, torch.float32, n=2, **options)


@pytest.mark.parametrize(
    "shape",
    [Shape(hidden=(256, 200), k=1), Shape(d=70, m=3, hidden=(77,), k=2), Shape(hidden=(), time_input="step")],
    ids=["wide", "d70", "linear"],
)
@pytest.mark.slow_in_interpreter
def test_tangents_at_extreme_sizes(triton_backend, shape):
    with pin_candidate(triton_backend, STREAMED):
        check_sensitivities(shape, (3,), triton_backend, torch.float32, n=15, steps=1, method="midpoint")


@parametrize_candidates(LAYOUTS, quick=[])
def test_tangents_of_increments(triton_backend, candidate):
    """Mix "none", as in the forward-mode rules of `increments` and of `net(x)`."""
    net, device = SMALL.net(), triton_backend.device
    inputs = {"x": torch.randn(2, 2), "controls": torch.randn(2, 1)}
    seeds = {name: torch.randn(*value.shape, 3) for name, value in inputs.items()}
    operands = Operands(inputs["x"].to(device), torch.tensor(0.3, device=device), None, inputs["controls"].to(device))
    field, problem = VectorField(net.architecture, net.weight.to(device)), Problem(METHODS["midpoint"], "none", (2,))
    with pin_candidate(triton_backend, candidate):
        actual = integrate_tangents(field, problem, operands, Seeds(*(seed.to(device) for seed in seeds.values())))
    nets, dt = SMALL.reference_nets(net.weight.double()), torch.tensor(0.3).double()
    expected = reference.differentiate(
        partial(reference.increments, nets, dt=dt, method="midpoint"),
        *({name: value.double() for name, value in part.items()} for part in (inputs, seeds)),
    )
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_near(actual_part, expected_part, 1e-5)


@parametrize_candidates([*LAYOUTS, PER_ROUND], quick=[])
def test_adaptive_tangents(triton_backend, candidate):
    options = {"method": "tsit5", "rtol": 1e-6, "atol": 1e-6, "reference_options": {"substeps": 16}}
    with pin_candidate(triton_backend, candidate):
        check_sensitivities(RICH, (1,), triton_backend, torch.float32, n=2, **options)


@pytest.mark.parametrize("mode", ["backward", "tangents"])
@parametrize_candidates([REGISTER._replace(block_m=2), RESIDENT], quick=[])
def test_adaptive_derivative_at_an_equilibrium(triton_backend, candidate, mode):
    """The state's error estimate is 0, so only the probe keeps the solver from one step of length 2."""
    matrix = torch.tensor([[0, 1], [-9.81, -0.5]], device=triton_backend.device)
    net = fe_fast.GroupedMLP([2, 2], 2, bias=False).to(matrix.device).requires_grad_(False)
    net.weight.copy_(matrix.flatten())
    x0, vector = matrix.new_zeros(2, requires_grad=mode == "backward"), matrix.new_tensor([1, 0])
    arguments, expected = (net, x0, [0, 2], matrix.new_full((2,), 0.5)), torch.matrix_exp(2 * matrix.double())
    options = {"method": "tsit5", "rtol": 1e-4, "final_only": True}
    with pin_candidate(triton_backend, candidate):
        if mode == "backward":
            assert_near(torch.autograd.grad(fe_fast.rollout(*arguments, **options), x0, vector)[0], expected[0], 1e-3)
        else:
            assert_near(sensitivities(*arguments, x0_tangents=vector[:, None], **options)[1], expected[:, :1], 1e-3)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(m=1, hidden=(9,), time_input="step", input_map=("ignore", "sincos", 2, 1)),
        Shape(d=17, m=1, hidden=(9,), input_map=(*["ignore"] * 15, 1, "ignore", 2)),
    ],
    ids=["as many features as inputs", "more inputs than a block of features"],
)
@parametrize_candidates([*LAYOUTS, PER_ROUND], quick=[])
def test_ignored_inputs(triton_backend, candidate, shape):
    with pin_candidate(triton_backend, candidate):
        check_rollout(shape, (2,), triton_backend, torch.float32, steps=1, method="midpoint")
        check_sensitivities(shape, (1,), triton_backend, torch.float32, n=2, steps=1, method="midpoint")


@parametrize_candidates(LAYOUTS)
def test_ignored_input_may_be_nan(triton_backend, candidate):
    shape = Shape(m=1, hidden=(9,), input_map=("ignore", 1, 1))
    net = shape.net().to(triton_backend.device).requires_grad_(False)
    x = torch.tensor([[torch.nan, 0.5, -1]], device=triton_backend.device, requires_grad=True)
    with pin_candidate(triton_backend, candidate):
        actual = net(x)
        (gradient,) = torch.autograd.grad(actual.sum(), x)
    expected = torch.stack([member(x.double()) for member in shape.reference_nets(net.weight.double())], -1)
    assert_near(actual, expected, 1e-5)
    assert_near(gradient, torch.autograd.grad(expected.sum(), x)[0], 1e-5)


@pytest.mark.sanitized
@parametrize_candidates([*LAYOUTS, PER_ROUND])
def test_shared_operands(triton_backend, candidate):
    with pin_candidate(triton_backend, candidate):
        check_rollout(SMALL, (2,), triton_backend, torch.float32, steps=1, shared=["coefficients", "times", "controls"])


@pytest.mark.parametrize("hidden", [(16, 5, 33, 64), (64, 64), (15, 32)], ids=str)
@parametrize_candidates([RESIDENT, STREAMED])
@pytest.mark.slow_in_interpreter
def test_widths_with_and_without_padding(triton_backend, candidate, hidden):
    with pin_candidate(triton_backend, candidate):
        check_increments(Shape(hidden=hidden, k=2), (67,), triton_backend, torch.float32, "midpoint")


@pytest.mark.parametrize(
    "shape", [Shape(hidden=(256, 200), k=1), Shape(d=70, m=3, hidden=(77,), k=2)], ids=["wide", "d70"]
)
def test_streamed_layout_at_large_widths(triton_backend, shape):
    with pin_candidate(triton_backend, STREAMED):
        check_evaluate(shape, (35,), triton_backend, torch.float32)


@MIXES
@pytest.mark.parametrize("d", [1, pytest.param(3, marks=pytest.mark.sanitized)])
def test_exchange_in_chunks(triton_backend, monkeypatch, mix, d):
    monkeypatch.setattr("fe_fast.kernels.exchange.MAX_GATHERED_WORDS", 0)
    shape = Shape(d=d, k=3, hidden=(9,), time_input="step")
    with pin_candidate(triton_backend, RESIDENT):
        check_rollout(shape, (67,), triton_backend, torch.float32, mix=mix, method="midpoint")


def test_groups_take_several_tiles(triton_backend):
    batch = 6 * 64 + 1 if triton_backend.is_interpreted else 100_001
    with pin_candidate(triton_backend, RESIDENT):
        check_rollout(SMALL, (batch,), triton_backend, torch.float32, steps=1, method="euler")


def test_missing_program_gives_nan_after_bounded_wait(triton_backend, monkeypatch):
    if not triton_backend.is_interpreted:
        pytest.skip("a cooperative launch starts every program")
    import triton.language as tl

    monkeypatch.setattr("fe_fast.kernels.exchange.MAX_POLLS", tl.constexpr(20))
    inputs = make_rollout_inputs(SMALL, (2,), steps=3)
    with torch.no_grad(), pin_candidate(triton_backend, RESIDENT, skipped_nets=[1]):
        states = fe_fast.rollout(SMALL.net(inputs.pop("weight")), **inputs)
    assert torch.equal(states[:, 0], inputs["x0"])
    assert states[:, 1:].isnan().all()


@MIXES
@pytest.mark.slow_in_interpreter
def test_tape_recomputed_in_chunks_beyond_budget(triton_backend, monkeypatch, mix):
    monkeypatch.setattr("fe_fast.kernels.integrate.Integrator.tape_budget", 300)
    with pin_candidate(triton_backend, REGISTER):
        check_rollout(SMALL, (7, 1), triton_backend, torch.float32, mix=mix, method="midpoint", shared=["times"])
    with pin_candidate(triton_backend, RESIDENT):
        check_increments(SMALL, (2, 5), triton_backend, torch.float32, "midpoint")


@parametrize_candidates(LAYOUTS)
def test_tableau_with_full_lower_triangle(triton_backend, candidate):
    """Kutta's third-order method, whose last stage uses both earlier ones."""
    tableau = fe_fast.Tableau([(), (0.5,), (-1, 2)], [1 / 6, 2 / 3, 1 / 6])

    def take_reference_step(weight, x0, coefficients):
        def field(x):
            return sum(coefficients[..., j] * net(x) for j, net in enumerate(shape.reference_nets(weight)))

        k1 = field(x0)
        k2 = field(x0 + 0.25 * k1)
        return x0 + 0.5 * (k1 + 4 * k2 + field(x0 - 0.5 * k1 + k2)) / 6

    def take_step(weight, x0, coefficients):
        return fe_fast.rollout(shape.net(weight), x0, [0, 0.5], coefficients, method=tableau, final_only=True)

    shape = Shape(k=3, hidden=(9,))
    inputs = {"weight": shape.net().weight, "x0": torch.randn(2, 2), "coefficients": 3 * torch.randn(2, 1, 3)}
    with pin_candidate(triton_backend, candidate):
        assert_matches(take_step, take_reference_step, inputs, list(inputs), triton_backend, torch.float32)


@pytest.mark.parametrize(
    ("candidate", "history_budget"),
    [
        (REGISTER, 0),
        (REGISTER, 2**20),
        *(
            pytest.param(*case, marks=pytest.mark.slow_in_interpreter)
            for case in [(RESIDENT, 0), (STREAMED, 2**20), (PER_ROUND, 0)]
        ),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.slow_in_interpreter
def test_adaptive_steps(triton_backend, monkeypatch, candidate, history_budget):
    """With no budget, the ring buffer holds two attempts, so the backward pass solves an interval several times."""
    monkeypatch.setattr("fe_fast.kernels.integrate.HISTORY_BUDGET", history_budget)
    shape = Shape(m=1, k=3, hidden=(9,), time_input="absolute")
    inputs = make_rollout_inputs(shape, (2,), steps=2)
    inputs |= {"times": torch.tensor([[0, 2.5, 2.5], [1, 0.9, 2]]), "coefficients": 4 * inputs["coefficients"]}
    options = {"time_input": "absolute"}

    def solve(weight, **operands):
        return fe_fast.rollout(shape.net(weight), **operands, **options, method="tsit5", rtol=1e-6, atol=1e-6)

    def solve_reference(weight, **operands):
        return reference.rollout(shape.reference_nets(weight), **operands, **options, substeps=64)

    with pin_candidate(triton_backend, candidate):
        names = ["weight", "x0", "coefficients", "controls"]
        assert_matches(solve, solve_reference, inputs, names, triton_backend, torch.float32)


@pytest.mark.sanitized
@parametrize_candidates([REGISTER._replace(block_m=1, num_warps=1), RESIDENT])
@pytest.mark.slow_in_interpreter
def test_adaptive_failure_is_nan_in_its_own_sample(triton_backend, candidate):
    """dx/dt = x ** 2 diverges at t = 1 / x0."""
    net = fe_fast.GroupedMLP([1, 1], input_map=2, bias=False).to(triton_backend.device).requires_grad_(False)
    net.weight.fill_(1)
    x0 = torch.tensor([[0.1], [1.0], [torch.nan], [-1.0]], device=triton_backend.device, requires_grad=True)
    times, finite = torch.tensor([0, 0.5, 2, 3], device=triton_backend.device), [0, 3]
    with pin_candidate(triton_backend, candidate):
        states = fe_fast.rollout(net, x0, times, method="tsit5", rtol=1e-5, max_steps=10)[..., 0]
        (gradient,) = torch.autograd.grad(states[:, -1].sum(), x0)
    assert_near(states[finite], 1 / (1 / x0[finite] - times), 1e-4)
    assert_near(gradient[finite], (1 - 3 * x0[finite]) ** -2, 1e-3)
    assert states[1].isnan().tolist() == [False, False, True, True]
    assert states[2].isnan().all()
    assert gradient[1:3].isnan().all()


@parametrize_candidates(LAYOUTS)
def test_infinite_control_saturates_like_float64(triton_backend, candidate):
    inputs = make_rollout_inputs(SMALL, (2,), steps=1)
    inputs["controls"][0] = torch.inf
    with pin_candidate(triton_backend, candidate):
        assert_matches(
            lambda weight, **operands: fe_fast.rollout(SMALL.net(weight), **operands, method="euler"),
            lambda weight, **operands: reference.rollout(SMALL.reference_nets(weight), **operands, method="euler"),
            inputs, ["x0"], triton_backend, torch.float32,
        )  # fmt: skip


@pytest.mark.sanitized
@parametrize_candidates(
    [RegressionCandidate(128, 4, False), RegressionCandidate(32, 1, False), RegressionCandidate(32, 4, True)]
)
def test_least_squares_on_each_route(triton_backend, candidate):
    inputs = {"features": torch.randn(2, 150, 2, 7), "targets": torch.randn(2, 150, 2), "weights": torch.rand(2, 150)}
    with pin_candidate(triton_backend, candidate):
        assert_matches(
            lambda **given: fe_fast.least_squares(**given, ridge=0.5),
            lambda **given: reference.least_squares(**given, ridge=0.5)[0],
            inputs, ["features", "targets"], triton_backend, torch.float32,
        )  # fmt: skip


@parametrize_candidates([RegressionCandidate(32, 1, False), RegressionCandidate(32, 4, True)])
def test_collinear_columns_without_ridge(triton_backend, candidate):
    """The columns are a, a + b and b, with a far larger than b. The last system is regular."""
    a, b = (torch.randint(-size, size + 1, (9, 6, 1)).float() for size in (900, 9))
    features, targets = torch.stack([a, a + b, b], -1), torch.randn(9, 6, 1)
    features[-1, 0, 0, 1] += 1
    with pin_candidate(triton_backend, candidate):
        actual = fe_fast.least_squares(features.to(triton_backend.device), targets.to(triton_backend.device), 0)
    assert actual[:-1].isnan().all()
    assert_near(actual[-1], reference.least_squares(features[-1].double(), targets[-1].double(), 0)[0], 1e-5)
