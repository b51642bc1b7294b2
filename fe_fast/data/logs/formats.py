"""Recognises log files by their suffix, and opens them as tables."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from .bags import open_topics
from .parquet import ParquetTable
from .tables import LogError, Table
from .text import TextTable

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

COMPRESSION_SUFFIXES = ("", ".gz", ".bz2", ".xz", ".zip", ".zst")
TEXT_SUFFIXES = tuple(suffix + compression for suffix in (".csv", ".tsv") for compression in COMPRESSION_SUFFIXES)
PARQUET_SUFFIXES = (".parquet", ".pq")
BAG_SUFFIXES = (".bag", ".mcap", ".db3")


def is_log(path: Path) -> bool:
    """True for a file with the suffix of a log, and for the directory of a ROS 2 bag."""
    if not path.is_dir():
        return path.name.lower().endswith(TEXT_SUFFIXES + PARQUET_SUFFIXES + BAG_SUFFIXES)
    return (path / "metadata.yaml").is_file() and any(".db3" in n or ".mcap" in n for n in os.listdir(path))


def list_entries(directory: Path) -> list[Path]:
    """Returns a directory's entries by name, without hidden files, lock files and archive metadata."""
    return sorted(path for path in directory.iterdir() if not path.name.startswith((".", "~$", "__MACOSX")))


def expand_paths(paths: Paths) -> list[Path]:
    """Replaces each directory with the logs directly inside it."""
    expanded = []
    for entry in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(entry).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or directory")
        if path.is_dir() and not is_log(path):
            logs = [child for child in list_entries(path) if is_log(child)]
            if not logs:
                raise LogError(f"{path}: the directory holds no CSV, TSV, Parquet or bag file")
            expanded += logs
        else:
            expanded.append(path)
    if not expanded:
        raise LogError("paths is empty; expected a file, a directory or a list of them")
    return list(dict.fromkeys(expanded))


def open_tables(path: Path, time_names: Sequence[str]) -> list[Table]:
    """Reads only the column names. A file with an unknown suffix is read as text."""
    if path.is_dir() or path.suffix.lower() in BAG_SUFFIXES:
        return open_topics(path)
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return [ParquetTable(path)]
    return [TextTable(path, time_names)]
