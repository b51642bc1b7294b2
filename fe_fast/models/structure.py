"""What a model's nets see and change, and the physics that is known beforehand."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..core.arguments import validate_integer
from ..core.expression import Expression
from ..tracing.physics import trace_physics

# A torch function of states and controls, its traced graph, or that graph as a file holds it.
Physics = Callable[..., Tensor] | Expression | dict[str, Any] | None

MAX_CONTROL_HISTORY = 64


class Structure(NamedTuple):
    state_dim: int
    control_dim: int
    angles: list[int]
    control_history: int
    physics: Expression | None
    learned: list[int]
    ignored: list[int]

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments among these. Those at their defaults are left out, except `angles`."""
        optional = {
            "control_history": self.control_history,
            "physics": self.physics and self.physics.to_json(),
            "learned": len(self.learned) < self.state_dim and self.learned,
            "ignored": self.ignored,
        }
        return {"angles": self.angles} | {name: value for name, value in optional.items() if value}

    def get_input_map(self, entries: Sequence[int | str] | None, context_dim: int) -> list[int | str]:
        """For all of the nets' inputs. `entries` are those of the state and the control, by default from `angles`."""
        d, m = self.state_dim, self.control_dim
        entries = entries or ["sincos" if index in self.angles else "identity" for index in range(d + m)]
        states = ["ignore" if index in self.ignored else entry for index, entry in enumerate(entries[:d])]
        return [*states, *list(entries[d:]) * (self.control_history + 1), *["identity"] * context_dim]

    def find_free_dims(self) -> list[int]:
        """The states that nothing depends on, such as a robot's position."""
        dependencies = frozenset().union(*self.physics.find_dependencies()) if self.physics else frozenset()
        return [dim for dim in self.ignored if dim not in dependencies]


def validate_structure(
    state_dim: int,
    control_dim: int,
    angles: Sequence[int] = (),
    control_history: int = 0,
    physics: Physics = None,
    learned: Sequence[int] | None = None,
    ignored: Sequence[int] = (),
) -> Structure:
    d, m = validate_integer("state_dim", state_dim), validate_integer("control_dim", control_dim, 0)
    control_history = validate_integer("control_history", control_history, 0)
    if control_history > (MAX_CONTROL_HISTORY if m else 0):
        raise ValueError(
            f"control_history must be at most {MAX_CONTROL_HISTORY}, and 0 without controls, "
            f"got {control_history} with control_dim={m}"
        )
    learned = list(range(d)) if learned is None else _validate_dims("learned", learned, d)
    if not learned:
        raise ValueError("learned must name at least one state dimension, got none; pass None to learn them all")
    if isinstance(physics, dict):
        physics = Expression.from_json(physics)
    elif physics is not None and not isinstance(physics, Expression):
        physics = trace_physics(physics, d, m)
    if physics is not None and (physics.n_inputs, physics.n_outputs) != (d + m, d):
        raise ValueError(f"physics must map {d + m} inputs to {d} outputs, got {physics}")
    angles, ignored = _validate_dims("angles", angles, d), _validate_dims("ignored", ignored, d)
    return Structure(d, m, angles, control_history, physics, learned, ignored)


def validate_integers(name: str, values: Any, minimum: int) -> list[int]:
    if isinstance(values, str) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}; for one entry, pass ({values!r},)")
    return [validate_integer(f"each entry of {name}", value, minimum) for value in values]


def _validate_dims(name: str, values: Any, d: int) -> list[int]:
    dims = validate_integers(name, values, 0)
    if any(isinstance(dim, bool) or dim >= d for dim in dims):
        raise ValueError(f"{name} must be indices of state dimensions, from 0 to {d - 1}, got {dims}")
    return sorted(set(dims))
