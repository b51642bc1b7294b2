"""Fuses a list of nets, from the caller's live Parameters, if they are plain and equal MLPs."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ..core._compat import is_traced, is_transformed
from ..core.problem import VectorField
from ..tracing.match import match_mlps
from ..tracing.trace_cache import TraceCache
from .grouped_mlp import NetView

# By a list's first module: the ids of all its modules, and their trace.
_trace_caches: WeakKeyDictionary[nn.Module, tuple[list[int], TraceCache]] = WeakKeyDictionary()


def stack_plain_mlps(nets: Iterable[Any]) -> VectorField | None:
    members = list(nets)
    if members and isinstance(members[0], NetView):
        return _get_viewed_field(members)
    if is_traced() or is_transformed() or not members or not all(isinstance(net, nn.Module) for net in members):
        return None
    ids = list(map(id, members))
    cached_ids, cache = _trace_caches.get(members[0], (None, None))
    if cache is None or cached_ids != ids:
        cache = TraceCache()
        _trace_caches[members[0]] = ids, cache
    match = cache.get_match(members, lambda: match_mlps(nn.ModuleList(members)))
    return None if match is None else match.stack_weights()


def _get_viewed_field(members: list[Any]) -> VectorField | None:
    """The `GroupedMLP`'s field, if `members` are views of all its nets in order."""
    group = members[0].group
    actual = [(getattr(member, "group", None), getattr(member, "index", None)) for member in members]
    expected = [(group, index) for index in range(len(group))]
    return VectorField(group.architecture, group.weight) if actual == expected else None
