"""A `Problem` as the plain values that a registered op can take."""

from collections.abc import Sequence
from typing import Any

from ..core.architecture import Architecture
from ..core.expression import Expression
from ..core.problem import Problem, StepControl
from ..core.tableaus import Tableau

# `backend` is a name as in `use_backend`.
PROBLEM_SCHEMA = (
    "str backend, str architecture, str tableau, str mix, SymInt[] batch, SymInt steps, SymInt save_every, "
    "float rtol, float atol, int max_steps, float? max_step, str? physics"
)


def describe_problem(backend_name: str, architecture: Architecture, problem: Problem) -> tuple[Any, ...]:
    keys, control = (backend_name, architecture.key, problem.tableau.key), problem.control or (0.0, 0.0, 0)
    sizes = list(problem.batch), problem.steps, problem.save_every
    physics_key = None if problem.physics is None else problem.physics.key
    return *keys, problem.mix, *sizes, *control[:3], problem.max_step, physics_key


def parse_problem(description: Sequence[Any]) -> tuple[str, Architecture, Problem]:
    """The inverse of `describe_problem`."""
    backend_name, architecture, tableau, mix, batch, steps, save_every, *options = description
    rtol, atol, max_steps, max_step, physics_key = options
    physics = None if physics_key is None else Expression.from_key(physics_key)
    control = StepControl(rtol, atol, max_steps) if max_steps else None
    problem = Problem(Tableau.from_key(tableau), mix, tuple(batch), steps, save_every, control, max_step, physics)
    return backend_name, Architecture.from_key(architecture), problem
