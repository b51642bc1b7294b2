"""Lists the systems and runs in a directory of logs."""

from collections.abc import Sequence
from pathlib import Path

from .columns import DEFAULT_TIME_NAME, Names, as_names, find_columns, resolve_column
from .formats import PathLike, is_log, list_entries, open_tables
from .tables import LogError, Table


def find_runs(
    log_directory: PathLike, states: Names, controls: Names | None = (), time: Names = DEFAULT_TIME_NAME
) -> dict[str, list[list[Path]]]:
    """Returns the paths of each run, by the name of the subdirectory that holds its system. It reads only headers.

    A file or bag with all the columns is one run. Files that have some of them form one run with the others in their
    directory. Files that have none, hidden files and subdirectories without runs are skipped.
    """
    directory = Path(log_directory).expanduser()
    names = as_names("states", states) + as_names("controls", () if controls is None else controls)
    time_names = as_names("time", time)
    systems = {}
    skipped_tables: list[Table] = []
    for entry in list_entries(directory):
        if entry.is_dir():
            runs = _group_runs([entry], names, time_names, skipped_tables)
            if runs:
                systems[entry.name] = runs
        elif is_log(entry) and any(find_columns(open_tables(entry, time_names), name) for name in names):
            raise LogError(f"{entry} belongs to no system; {directory} must hold one subdirectory of logs per system")
    if not systems:
        if skipped_tables:
            resolve_column(skipped_tables[:3], names[0])
        raise LogError(f"{directory}: no subdirectory holds a CSV, TSV, Parquet or bag file; expected one per system")
    return systems


def find_system_runs(
    paths: Sequence[Path], states: Sequence[str], controls: Sequence[str], time: Sequence[str]
) -> list[list[Path]]:
    """Returns the paths of each run of one system. A file in `paths` is a log whatever its suffix."""
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or directory")
    skipped_tables: list[Table] = []
    entries = list(dict.fromkeys(paths))
    runs = _group_runs(entries, [*states, *controls], time, skipped_tables, accepts_any_suffix=True)
    for path in entries:  # what the user names is never skipped silently
        tables = [table for table in skipped_tables if table.path.is_relative_to(path)]
        if not any(file.is_relative_to(path) for run in runs for file in run):
            if tables:
                resolve_column(tables[:3], states[0])
            raise LogError(f"{path}: no CSV, TSV, Parquet or bag file there has the columns {list(states)}")
    return runs


def find_systems(
    path: Path, states: Sequence[str], controls: Sequence[str], time: Sequence[str]
) -> dict[str, list[list[Path]]]:
    """`find_runs`, except that a single log, or a directory without subdirectories, is one system."""
    if path.is_dir() and not is_log(path) and any(entry.is_dir() for entry in list_entries(path)):
        return find_runs(path, states, controls, time)
    return {path.resolve().name: find_system_runs([path], states, controls, time)}


def _group_runs(
    entries: Sequence[Path],
    names: Sequence[str],
    time_names: Sequence[str],
    skipped_tables: list[Table],
    accepts_any_suffix: bool = False,
) -> list[list[Path]]:
    """Returns the runs in `entries` and below. Appends the tables that have none of `names` to `skipped_tables`."""
    runs = []
    partial_tables: list[Table] = []
    for entry in entries:
        if is_log(entry) or (accepts_any_suffix and not entry.is_dir()):
            tables = open_tables(entry, time_names)
            is_found = [bool(find_columns(tables, name)) for name in names]
            if all(is_found):
                runs.append([entry])
            elif any(is_found):
                partial_tables += tables
            else:
                skipped_tables += tables
        elif entry.is_dir():
            runs += _group_runs(list_entries(entry), names, time_names, skipped_tables)
    if partial_tables:
        try:
            columns = [resolve_column(partial_tables, name) for name in names]
        except LogError as error:
            raise LogError(f"{error}. Each run that spans several files needs its own subdirectory") from None
        runs.append(sorted({column.table.path for column in columns}))
    return sorted(runs)
