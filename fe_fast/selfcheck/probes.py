"""Seeded calls with a given signature, and their float64 results from the torch backend."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import pure_torch
from ..backends.selection import use_backend
from ..core.architecture import Architecture
from ..core.expression import PIECEWISE_CONSTANT, Expression
from ..core.operands import Operands, Seeds
from ..core.problem import Problem, StepControl, VectorField
from ..core.signatures import IntegrationSignature, RegressionSignature, Signature
from ..core.tableaus import Tableau
from ..ops.integration import integrate
from ..ops.least_squares import least_squares
from ..ops.tangents import integrate_tangents
from .physics_probes import choose_physics, find_stable_samples, move_samples

# Relative to the norm. Float32 rounding stays below 2e-6, and a single TF32 product is near 3e-4.
TOLERANCE = 3e-5
# For solves whose steps depend on rounding, and so differ between float32 and float64.
ADAPTIVE_TOLERANCE = 1e-3
TIMING_TOLERANCE = 1.0  # a timed call needs only to be finite
# Bounds the activations that the torch backend keeps, and so the memory of a check, to about 1 GB.
MAX_ACTIVATIONS = 2**26
MAX_ADAPTIVE_BUCKET = 128  # for the solve that takes several steps in each interval
MAX_FEATURES = 2**23
CHECKED_STEPS, MAX_TIMED_STEPS = 2, 16
TANGENT_COUNT = 3  # no divisor of a tile's rows, so that some sample lies in two tiles
MIN_POOL_SIZE, MAX_POOL_SIZE = 16, 128  # distinct samples of a probe with physics
# A ReLU input this near 0 may change its sign in float32, which changes that sample's gradient.
KINK_MARGIN = 3e-6

Probe = Callable[[], dict[str, Tensor]]


class AccuracyProbe(NamedTuple):
    run: Probe
    expected: dict[str, Tensor]
    tolerance: float


@lru_cache(maxsize=1)
def build_accuracy_probes(signature: Signature, device: torch.device) -> list[AccuracyProbe]:
    torch.manual_seed(0)
    if isinstance(signature, RegressionSignature):
        return [_add_reference(*_build_regression(signature, device, per_dim), TOLERANCE) for per_dim in (False, True)]
    # A tolerance of 1 accepts each first attempt, so both precisions take the same steps.
    probes = [_add_reference(*_build_integration(signature, device, CHECKED_STEPS, 1.0, TOLERANCE), TOLERANCE)]
    if signature.is_adaptive():
        # Kinks force short steps at a looser tolerance already, and make the derivatives depend on the steps.
        has_kinks = _has_kinks(signature)
        step_tolerance = 1e-6 if has_kinks else 1e-8
        small_signature = signature._replace(batch_bucket=min(signature.batch_bucket, MAX_ADAPTIVE_BUCKET))
        run, inputs = _build_integration(small_signature, device, CHECKED_STEPS, step_tolerance, ADAPTIVE_TOLERANCE)
        probe = _add_reference(run, inputs, ADAPTIVE_TOLERANCE)
        if has_kinks:
            probe = probe._replace(expected={"result": probe.expected["result"]})
        probes.append(probe)
    return probes


@lru_cache(maxsize=1)
def build_timing_probe(signature: Signature, device: torch.device) -> Probe:
    torch.manual_seed(0)
    if isinstance(signature, RegressionSignature):
        run, inputs = _build_regression(signature, device, per_dim=False)
        return partial(run, inputs)
    steps = MAX_ACTIVATIONS // (_count_activations(signature) * _get_batch(signature, CHECKED_STEPS))
    steps = min(max(steps, CHECKED_STEPS), MAX_TIMED_STEPS) if any(signature.needs_input_grad) else MAX_TIMED_STEPS
    run, inputs = _build_integration(signature, device, steps, 1e-3, TIMING_TOLERANCE)
    return partial(run, inputs)


def _has_kinks(signature: IntegrationSignature) -> bool:
    nodes = () if signature.physics_key is None else Expression.from_key(signature.physics_key).nodes
    has_relu = Architecture.from_key(signature.architecture_key).activation == "relu"
    return has_relu or any(node.operation in (*PIECEWISE_CONSTANT, "abs", "atan2") for node in nodes)


def _draw_uniform(device: torch.device, low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape, device=device).uniform_(low, high)


def _add_reference(run: Callable[..., dict[str, Tensor]], inputs: dict[str, Any], tolerance: float) -> AccuracyProbe:
    with use_backend("torch"):
        expected = run({name: _to_float64(tensor) for name, tensor in inputs.items()})
    return AccuracyProbe(partial(run, inputs), expected, tolerance)


def _to_float64(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().double().requires_grad_(tensor.requires_grad)


def _differentiate(result: Tensor, inputs: dict[str, Any]) -> dict[str, Tensor]:
    sources = {name: tensor for name, tensor in inputs.items() if tensor is not None and tensor.requires_grad}
    gradients = torch.autograd.grad(result, list(sources.values()), inputs["grad_output"]) if sources else ()
    return {"result": result.detach()} | {f"grad_{name}": value for name, value in zip(sources, gradients, strict=True)}


def _get_typical_size(bucket: int, max_size: int) -> int:
    """Within the bucket if `max_size` allows, and odd, so that the last tile is partly filled."""
    return max(min(bucket * 5 // 8, max_size), 1) | 1


def _count_activations(signature: IntegrationSignature) -> int:
    """For one step of one sample."""
    sizes = Architecture.from_key(signature.architecture_key).layer_sizes
    return signature.n_nets * len(Tableau.from_key(signature.tableau_key).b) * sum(sizes)


def _get_batch(signature: IntegrationSignature, steps: int) -> int:
    kept_steps = steps if signature.mix != "none" and any(signature.needs_input_grad) else 1
    row_count = _get_typical_size(
        signature.batch_bucket, MAX_ACTIVATIONS // (_count_activations(signature) * kept_steps)
    )
    return row_count // TANGENT_COUNT | 1 if any(signature.has_seed) else row_count


def _draw_operands(signature: IntegrationSignature, problem: Problem, device: torch.device) -> Operands:
    draw, (batch,) = partial(_draw_uniform, device), problem.batch
    k, q, m = signature.n_nets, signature.coefficient_rows, signature.control_dim
    d = Architecture.from_key(signature.architecture_key).n_inputs - signature.time_dim - m
    step_axis = () if problem.mix == "none" else (problem.steps,)
    has_controls = m or signature.needs_input_grad.controls or signature.has_seed.controls
    return Operands(
        x=draw(-0.7, 0.7, batch, d),
        dt=draw(0.2, 0.5, batch, *step_axis) / problem.steps if signature.has_dt else None,
        start=draw(-0.5, 0.5, batch, *step_axis) if signature.time_dim else None,
        controls=draw(-1, 1, batch, *step_axis, m) if has_controls else None,
        coefficients=draw(-1, 1, batch, q, k) / k**0.5 if q else None,
    )


def _draw_with_physics(
    signature: IntegrationSignature, field: VectorField, problem: Problem, tolerance: float
) -> tuple[Problem, Operands]:
    """The problem with physics, and a batch drawn from the stable samples of a small pool."""
    assert signature.physics_key is not None
    physics, centre = choose_physics(Expression.from_key(signature.physics_key))
    pool_size = MAX_ACTIVATIONS // (_count_activations(signature) * problem.steps)
    pool_problem = problem._replace(batch=(min(max(pool_size, MIN_POOL_SIZE), MAX_POOL_SIZE),), physics=physics)
    pool = move_samples(_draw_operands(signature, pool_problem, field.weight.device), centre)
    stable_indices = find_stable_samples(field, pool_problem, pool, tolerance / 3)
    indices = stable_indices[torch.randint(len(stable_indices), problem.batch)]
    tensors: Any = (tensor if tensor is None else tensor[indices] for tensor in pool)
    return problem._replace(physics=physics), Operands(*tensors)


def _build_integration(
    signature: IntegrationSignature, device: torch.device, steps: int, step_tolerance: float, tolerance: float
) -> tuple[Callable[..., dict[str, Tensor]], dict[str, Any]]:
    """A function of the inputs, and inputs at which float32 can match float64 to `tolerance`."""
    architecture, tableau = Architecture.from_key(signature.architecture_key), Tableau.from_key(signature.tableau_key)
    control = StepControl(step_tolerance, step_tolerance, max_steps=1000) if tableau.error else None
    batch = _get_batch(signature, CHECKED_STEPS)
    problem = Problem(tableau, signature.mix, (batch,), 1 if signature.mix == "none" else steps, 1, control)

    draw = partial(_draw_uniform, device, -1, 1)
    weight = draw(signature.n_nets, architecture.n_parameters)
    for matrix, bias in architecture.split(weight):
        matrix *= (3 / matrix.shape[-1]) ** 0.5
        if bias is not None:
            bias *= 0.3
    if signature.physics_key is None:
        operands = _draw_operands(signature, problem, device)
    else:
        problem, operands = _draw_with_physics(signature, VectorField(architecture, weight), problem, tolerance)
    inputs: dict[str, Any] = {"weight": weight, **operands._asdict()}

    # What the derivatives are multiplied by.
    vectors = {"grad_output": draw(*problem.get_result_shape(architecture.n_outputs, signature.n_nets))}
    for name, has_seed in signature.has_seed._asdict().items():
        if has_seed:
            vectors[f"{name}_seed"] = draw(*inputs[name].shape, TANGENT_COUNT)
    if tolerance <= TOLERANCE and architecture.activation == "relu" and architecture.layer_sizes[1:-1]:
        has_kink = _find_kinks(architecture, problem, inputs)
        for vector in vectors.values():
            vector[has_kink] = 0
    for name, is_needed in signature.needs_input_grad._asdict().items():
        if is_needed:
            inputs[name].requires_grad_()
    return partial(_run_integration, architecture, problem), inputs | vectors


def _run_integration(architecture: Architecture, problem: Problem, inputs: dict[str, Any]) -> dict[str, Tensor]:
    field = VectorField(architecture, inputs["weight"])
    operands = Operands(*(inputs[name] for name in Operands._fields))
    seeds = Seeds(*(inputs.get(f"{name}_seed") for name in Seeds._fields))
    if seeds.is_empty():
        return _differentiate(integrate(field, problem, operands), inputs)
    result, tangents = integrate_tangents(field, problem, operands, seeds)
    return {"result": result, "tangents": tangents}


def _find_kinks(architecture: Architecture, problem: Problem, inputs: dict[str, Any]) -> Tensor:
    """The mask of the samples in which some ReLU input is near 0. It covers at most half of them."""
    margins = []

    def record_relu(values: Tensor) -> Tensor:
        margins.append(values.abs().amin((0, 2)))
        return values.relu()

    basis = pure_torch.as_basis(VectorField(architecture, inputs["weight"].double()), record_relu)
    operands: Any = (_to_float64(inputs[name]) for name in Operands._fields)
    pure_torch.integrate(basis, problem._replace(tableau=problem.tableau.fixed, control=None), Operands(*operands))
    margin = torch.stack(margins).amin(0)
    return margin < margin.median().clamp(max=KINK_MARGIN)


def _build_regression(
    signature: RegressionSignature, device: torch.device, per_dim: bool
) -> tuple[Callable[..., dict[str, Tensor]], dict[str, Any]]:
    k, dims = signature.n_nets, 2 if per_dim else 1
    points = _get_typical_size(signature.row_bucket, MAX_FEATURES // (k * dims))
    systems = _get_typical_size(signature.system_bucket, MAX_FEATURES // (k * dims * max(points, 4 * k)))
    inputs = {
        "features": torch.randn(systems, points, dims, k, device=device, requires_grad=True),
        "targets": torch.randn(systems, points, dims, device=device, requires_grad=True),
        "weights": 0.5 + torch.rand(systems, points, device=device) if signature.has_weights else None,
        "grad_output": torch.randn(systems, dims, k, device=device),
    }

    def run(inputs: dict[str, Any]) -> dict[str, Tensor]:
        coefficients, gram = least_squares(
            inputs["features"], inputs["targets"], 0.5, per_dim, inputs["weights"], return_gram=True
        )
        return _differentiate(coefficients, inputs) | {"gram": gram.detach()}

    return run, inputs
