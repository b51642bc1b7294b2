"""Detects and reverts changes to recorded Python state. `reachability.py` chooses the state to record."""

from collections import deque
from collections.abc import Callable, Sized
from operator import call, is_
from typing import Any

import numpy as np

from .tracer import UnsupportedModel

# Immutable values, which may be replaced by equal ones. Everything else is compared by identity.
SCALAR_TYPES = (int, float, complex, str, bytes, type(None), np.number, np.bool_)
# Beyond this count, the comparison takes longer than an unfused call.
MAX_VALUE_COUNT = 200_000


class Snapshot:
    def __init__(self) -> None:
        # Parallel lists, so that `is_current` runs no Python loop.
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._entry_values: list[Any] = []
        self._sized: list[Sized] = []
        self._lengths: list[int] = []
        self._objects: list[Any] = []
        self._types: list[type] = []
        self._readers: list[Callable[[], Any]] = []
        self._read_values: list[Any] = []
        self._empty_dicts: list[dict[Any, Any]] = []
        self._collections: list[tuple[Any, list[Any]]] = []  # (collection, its elements)
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []  # (array, copy)
        self._reverters: list[Callable[[], Any]] = []
        self._value_count = 0

    def record_entry(self, mapping: dict[Any, Any], key: Any) -> Any:
        """Records and returns `mapping[key]`, which is None if it is missing."""
        self._count_values(1)
        value = dict.get(mapping, key)
        self._dicts.append(mapping)
        self._keys.append(key)
        self._entry_values.append(value)
        return value

    def record_length(self, sized: Sized) -> None:
        self._sized.append(sized)
        self._lengths.append(len(sized))

    def record_key_count(self, mapping: dict[Any, Any]) -> None:
        """Like `record_length`, and `revert` removes added keys."""
        if mapping:
            self.record_length(mapping)
        else:
            self._empty_dicts.append(mapping)
        keys = set(mapping)
        self._reverters.append(lambda: [mapping.pop(key) for key in mapping.keys() - keys])

    def record_type(self, value: Any) -> None:
        self._objects.append(value)
        self._types.append(type(value))

    def record_result(self, read: Callable[[], Any], write: Callable[[Any], Any] | None = None) -> Any:
        """Records and returns `read()`. `write` assigns to what it reads."""
        self._count_values(1)
        value = read()
        self._readers.append(read)
        self._read_values.append(value)
        if write is not None:
            self._reverters.append(lambda: read() is value or write(value))
        return value

    def record_elements(self, collection: Any) -> None:
        """Records the elements, in order, of a list, a deque, a set or the keys of a dict."""
        self._count_values(len(collection))
        self._collections.append((collection, list(collection)))

    def record_array(self, array: np.ndarray) -> None:
        self._count_values(array.nbytes // 256)
        self._arrays.append((array, array.copy()))

    def is_current(self) -> bool:
        if any(self._empty_dicts) or list(map(len, self._sized)) != self._lengths:
            return False
        if list(map(type, self._objects)) != self._types:
            return False
        is_identical = all(map(is_, map(dict.get, self._dicts, self._keys), self._entry_values))
        if not is_identical and not _is_unchanged(list(map(dict.get, self._dicts, self._keys)), self._entry_values):
            return False
        if not _is_unchanged(list(map(call, self._readers)), self._read_values):
            return False
        if not all(_is_unchanged(list(collection), elements) for collection, elements in self._collections):
            return False
        return all(array.tobytes() == copy.tobytes() for array, copy in self._arrays)

    def revert(self) -> None:
        """Restores the recorded state."""
        for mapping, key, value in zip(self._dicts, self._keys, self._entry_values, strict=True):
            if dict.get(mapping, key) is not value:
                mapping[key] = value
        for revert in self._reverters:
            revert()
        for collection, elements in self._collections:
            if isinstance(collection, list | deque | set) and not _is_unchanged(list(collection), elements):
                collection.clear()
                extend = collection.update if isinstance(collection, set) else collection.extend
                extend(elements)
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                array[...] = copy

    def _count_values(self, count: int) -> None:
        self._value_count += count
        if self._value_count > MAX_VALUE_COUNT:
            raise UnsupportedModel(f"the model's code can read more than {MAX_VALUE_COUNT} values that may change")


def _is_unchanged(values: list[Any], expected_values: list[Any]) -> bool:
    if len(values) != len(expected_values):
        return False
    return all(map(is_, values, expected_values)) or all(map(_is_equivalent, values, expected_values))


def _is_equivalent(value: Any, expected: Any) -> bool:
    if value is expected:
        return True
    return type(value) is type(expected) and isinstance(value, SCALAR_TYPES) and value == expected
