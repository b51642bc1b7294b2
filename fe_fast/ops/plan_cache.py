"""Remembers what validation and `select_backend` concluded, for the ops whose kernels take only microseconds.

Both depend only on the options, on the tensors' metadata and on the selection state. Together those are the key, so a
call that finds its key is valid and takes the same route. No value of a tensor is cached.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.selection import get_selection_state
from ..core._compat import is_traced
from ..core.expression import Expression
from ..core.tableaus import Tableau

MAX_PLANS = 1024
# Options of other types may be unhashable or mutable.
_OPTION_TYPES = frozenset({str, int, float, bool, type(None), Tableau, Expression})

_plans: dict[Hashable, Any] = {}


def get_plan_key(options: Hashable, *arguments: Any) -> Hashable | None:
    """`arguments` are tensors, Python numbers or None. The result is None if the call must be validated in full."""
    state = get_selection_state()
    if state is None:
        return None
    key: list[Any] = [options, state, torch.is_grad_enabled()]
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor or kind is nn.Parameter:
            if argument.layout is not torch.strided or argument.is_nested:
                return None
            key.append((argument.shape, argument.dtype, argument.device, argument.requires_grad))
        elif argument is None or kind is float or kind is int:
            key.append(kind)
        else:
            return None
    return tuple(key)


def get_rollout_key(description: Hashable, options: dict[str, Any], *arguments: Any) -> Hashable | None:
    """Like `get_plan_key`, for a call with the keyword `options` of `rollout`."""
    # With max_step, the number of steps depends on the values of the times.
    if is_traced() or options.get("max_step") is not None:
        return None
    # The types are part of the key because 1 == 1.0, and an integer option refuses the second.
    option_types = tuple(map(type, options.values()))
    if not _OPTION_TYPES.issuperset(option_types):
        return None
    return get_plan_key((description, option_types, *options.items()), *arguments)


def find_plan(key: Hashable | None) -> Any:
    return None if key is None else _plans.get(key)


def store_plan(key: Hashable | None, plan: Any) -> None:
    if key is not None:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        _plans[key] = plan
