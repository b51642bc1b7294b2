"""Parameters and samples at which a physics structure is defined and well conditioned, so that a probe can use it."""

import torch
from torch import Tensor

from ..backends.pure_torch_expression import evaluate_expression
from ..backends.selection import use_backend
from ..core.expression import Expression
from ..core.expression_derivatives import build_jvp
from ..core.operands import Operands
from ..core.physics_structure import lift_parameters, replace_parameters
from ..core.problem import Problem, VectorField
from ..ops.integration import integrate

POPULATION, MAX_GENERATIONS, MUTATED_ENTRIES = 64, 400, 2
NEIGHBOUR_COUNT, NEIGHBOUR_RADIUS = 8, 0.1
DOMAIN_MARGIN = 0.3
SIZE_PENALTY = 1e-3  # large inputs would saturate the nets
# Larger values would hide the nets' share of the result.
MAX_FIELD_MAGNITUDE, MAX_RESULT_MAGNITUDE = 10.0, 100.0
# Over ten times float32's rounding error, so that a sample that rounding could move across a discontinuity shows.
PERTURBATION = 1e-6
MAX_ATTEMPTS = 50  # of adaptive steps; far below the limit of a probe


def choose_physics(structure: Expression) -> tuple[Expression, Tensor]:
    """An expression of this structure, and inputs around which its value and its derivatives are moderate.

    A random search over the inputs and the parameters. Most structures need only its first generation.
    """
    lifted = lift_parameters(structure)
    jvp = build_jvp(lifted, include_values=True)
    all_nodes = Expression(jvp.n_inputs, jvp.nodes, list(range(len(jvp.nodes))))
    size = lifted.n_inputs
    points = torch.empty(POPULATION, size).uniform_(0.3, 1.2) * torch.randn(POPULATION, size).sign()
    points[:, : structure.n_inputs] /= 2
    offsets = torch.empty(NEIGHBOUR_COUNT, 1, size).uniform_(-NEIGHBOUR_RADIUS, NEIGHBOUR_RADIUS)
    for _ in range(MAX_GENERATIONS):
        neighbours = points + offsets
        values = evaluate_expression(all_nodes, torch.cat([neighbours, torch.ones_like(neighbours)], dim=-1))
        costs = _compute_costs(jvp, values).mean(0)
        best_index = (costs + SIZE_PENALTY * points.abs().amax(1)).argmin()
        best = points[best_index]
        if costs[best_index] == 0:
            break
        points = _mutate_point(best)
    return replace_parameters(structure, best[structure.n_inputs :].tolist()), best[: structure.n_inputs]


def _mutate_point(point: Tensor) -> Tensor:
    """Copies with a few entries drawn again, copies with all entries shifted, and last the point itself."""
    shape = POPULATION // 2, len(point)
    new_values = torch.randn(shape) * torch.randn(shape).exp()
    redrawn = torch.where(torch.rand(shape) < MUTATED_ENTRIES / len(point), new_values, point)
    shifted = point + torch.randn(shape) * torch.logspace(-2, 0, shape[0])[:, None]
    return torch.cat([redrawn, shifted, point[None]])


def _compute_costs(expression: Expression, values: Tensor) -> Tensor:
    """From the values of all nodes: 0 where the outputs are moderate. Elsewhere the cost grows with their magnitude,
    and with the distance of the arguments of roots and logarithms from their domain."""
    outputs = values[..., list(expression.outputs)]
    excess = (outputs.nan_to_num(0, 0, 0).abs() / MAX_FIELD_MAGNITUDE).clamp(min=1).log().sum(-1)
    argument_indices = [node.operands[0] for node in expression.nodes if node.operation in ("sqrt", "log", "pow")]
    distances = (DOMAIN_MARGIN - values[..., argument_indices]).clamp(min=0).nan_to_num(MAX_FIELD_MAGNITUDE)
    is_undefined = ~outputs.isfinite().all(-1)
    return excess / (1 + excess) + is_undefined * (1 + distances.square().log1p().sum(-1))


def move_samples(operands: Operands, centre: Tensor) -> Operands:
    """Centres the inputs at `centre`. Each sample's spread and step sizes shrink by a random factor of up to 64."""
    x, dt, start, controls, coefficients = operands
    assert dt is not None
    factors = torch.empty_like(x[:, :1]).uniform_(-6, 3).clamp(max=0).exp2()
    time_dim, d, centre = int(start is not None), x.shape[-1], centre.to(x)
    if start is not None:
        start = centre[0] + factors * start
    if controls is not None:
        controls = centre[time_dim + d :] + factors[..., None] * controls
    return Operands(centre[time_dim : time_dim + d] + factors * x, factors * dt, start, controls, coefficients)


def find_stable_samples(field: VectorField, problem: Problem, operands: Operands, tolerance: float) -> Tensor:
    """The indices of the samples whose states and gradients are moderate, and change by at most `tolerance` between
    float64 and float32 with perturbed inputs. Only the torch backend runs, so no kernel has a say in the choice."""
    if problem.control is not None:
        problem = problem._replace(control=problem.control._replace(max_steps=MAX_ATTEMPTS))
    names = [name for name in ("x", "start", "controls") if getattr(operands, name) is not None]
    directions = {name: torch.randn_like(getattr(operands, name)).sign() for name in names}
    grad_output = operands.x.new_empty(problem.get_result_shape(operands.x.shape[-1], 1)).uniform_(-1, 1)

    def solve(dtype: torch.dtype, shift: float) -> Tensor:
        inputs = {name: tensor.to(dtype) for name, tensor in operands._asdict().items() if tensor is not None}
        sources = {name: (inputs[name] + shift * directions[name]).requires_grad_() for name in names}
        with use_backend("torch"):
            states = integrate(field._replace(weight=field.weight.to(dtype)), problem, Operands(**inputs | sources))
        gradients = torch.autograd.grad(states, list(sources.values()), grad_output.to(dtype), materialize_grads=True)
        return torch.cat([tensor.detach().flatten(1) for tensor in (states, *gradients)], dim=1)

    expected = solve(torch.float64, 0.0)
    magnitudes = expected.abs().amax(1)
    is_stable = magnitudes <= MAX_RESULT_MAGNITUDE
    for shift in (PERTURBATION, -PERTURBATION):
        is_stable &= (solve(torch.float32, shift) - expected).abs().amax(1) <= tolerance * magnitudes
    if not is_stable.any():
        raise RuntimeError("the check found no inputs at which the physics is finite and well conditioned")
    return is_stable.nonzero()[:, 0]
