"""Finds columns by name."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .tables import LogError, Table

DEFAULT_TIME_NAME = "time"
MAX_LISTED_COLUMNS = 20
SECONDS_PATTERN = re.compile(r"(?P<prefix>.*?)(?P<separator>^|[._/])secs?")
NANOSECONDS_NAMES = ("nanosec", "nanosecs", "nsec", "nsecs")

Names = str | Iterable[str]


class Column(NamedTuple):
    table: Table
    column_index: int

    @property
    def name(self) -> str:
        return self.table.columns[self.column_index]

    @property
    def qualified_name(self) -> str:
        return f"{self.table.path}:{self.name}"


def as_names(parameter: str, names: Names) -> tuple[str, ...]:
    values = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in values):
        raise TypeError(f"{parameter} must be a column name or a list of them, got {names!r}")
    return values


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


def _is_equivalent(name: str, column: str) -> bool:
    return normalize_name(name) == normalize_name(column)


def _is_suffix(name: str, column: str) -> bool:
    return normalize_name(column).endswith(("." + normalize_name(name), "/" + normalize_name(name)))


# In order of precedence. Each takes the requested name and a column's name.
MATCH_RULES: tuple[Callable[[str, str], bool], ...] = (str.__eq__, _is_equivalent, _is_suffix)


def find_columns(tables: Sequence[Table], name: str) -> list[Column]:
    """Returns all matches under the first rule that has any. `name` may be qualified as `file:column`."""
    for is_match in MATCH_RULES:
        matches = []
        for table in tables:
            unqualified_name = _remove_qualifier(table, name)
            for index, column in enumerate(table.columns):
                if is_match(name, column) or (unqualified_name != name and is_match(unqualified_name, column)):
                    matches.append(Column(table, index))
        if matches:
            return matches
    return []


def resolve_column(tables: Sequence[Table], name: str) -> Column:
    matches = find_columns(tables, name)
    if not matches:
        raise LogError(f"no column {name!r} in {_describe_columns(tables, name)}")
    if len(matches) == 1:
        return matches[0]
    first = matches[0]
    if any(match.table.path != first.table.path for match in matches):
        remedy = f"qualify it, as in '{first.table.path.name}:{name}', or read separate runs separately"
    elif any(match.name != first.name for match in matches):
        remedy = "use the exact, full name"
    else:
        remedy = "rename one of the columns"
    listed = ", ".join(match.qualified_name for match in matches[:MAX_LISTED_COLUMNS])
    raise LogError(f"column {name!r} is ambiguous: it matches {listed}; {remedy}")


def find_time_columns(columns: Sequence[str], time_names: Sequence[str]) -> list[tuple[int, ...]]:
    """Returns the matches of the first name that has any: `(index,)`, or `(seconds_index, nanoseconds_index)`."""
    pairs = _find_stamp_pairs(columns)
    candidates = [(column, pairs.get(index, ("", (index,)))[1]) for index, column in enumerate(columns)]
    candidates += pairs.values()
    for name in time_names:
        for is_match in MATCH_RULES:
            matches = [indices for column, indices in candidates if is_match(name, column)]
            if matches:
                return matches
    return [indices for _, indices in pairs.values()] if DEFAULT_TIME_NAME in time_names else []


def resolve_time_columns(table: Table, time_names: Sequence[str]) -> tuple[int, ...]:
    matches = find_time_columns(table.columns, time_names)
    requested = " or ".join(map(repr, time_names))
    if not matches:
        raise LogError(f"no time column {requested} in {_describe_columns([table], time_names[0])}; name it with time=")
    if len(matches) > 1:
        listed = ", ".join(repr(table.columns[indices[0]]) for indices in matches)
        raise LogError(f"{table.label}: time column {requested} is ambiguous: it matches {listed}; name one with time=")
    return matches[0]


def _find_stamp_pairs(columns: Sequence[str]) -> dict[int, tuple[str, tuple[int, ...]]]:
    """Maps the index of each column such as `stamp.sec` to `stamp` and the indices of it and `stamp.nanosec`."""
    indices = {normalize_name(column): index for index, column in enumerate(columns)}
    pairs: dict[int, tuple[str, tuple[int, ...]]] = {}
    for name, index in indices.items():
        match = SECONDS_PATTERN.fullmatch(name)
        if match is None:
            continue
        for suffix in NANOSECONDS_NAMES:
            nanoseconds_index = indices.get(match["prefix"] + match["separator"] + suffix)
            if nanoseconds_index is not None:
                pairs[index] = (match["prefix"], (index, nanoseconds_index))
    return pairs


def _remove_qualifier(table: Table, name: str) -> str:
    """A qualifier is the end of the table's path, with or without its suffixes, and a colon."""
    path = table.path.as_posix().casefold()
    for separator in re.finditer(":", name):
        qualifier = re.escape(name[: separator.start()].casefold())
        if re.search(rf"(^|/){qualifier}(\.[a-z]\w*)*$", path):
            return name[separator.end() :]
    return name


def _describe_columns(tables: Sequence[Table], name: str) -> str:
    """Lists each file's columns. Of a long list, it keeps those most similar to `name`."""
    descriptions = []
    for path in dict.fromkeys(table.path for table in tables):
        columns = [column for table in tables if table.path == path for column in table.columns]
        if not columns:
            descriptions.append(f"{path} (it is empty, or has no UTF-8 header line)")
        elif len(columns) <= MAX_LISTED_COLUMNS:
            descriptions.append(f"{path} (columns: {', '.join(map(repr, columns))})")
        else:
            similar = difflib.get_close_matches(name, columns, MAX_LISTED_COLUMNS // 2, cutoff=0)
            descriptions.append(f"{path} ({len(columns)} columns; the most similar: {', '.join(map(repr, similar))})")
    return " or ".join(descriptions)
