"""The interface of every log format, and the limits and errors that they share."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_VALUE_COUNT = 250_000_000  # rows times selected columns, of one table and of one result; 2 GB as float64


class LogError(ValueError):
    """A log cannot be read as requested. The message names the file, the line if there is one, and the cause."""


class Table(ABC):
    """Named columns that share their rows: a text file, a Parquet file or one topic of a bag."""

    path: Path
    columns: list[str]
    decimal = "."

    @property
    def label(self) -> str:
        return str(self.path)

    @abstractmethod
    def read_chunks(self, column_indices: Sequence[int]) -> Iterator["DataFrame"]:
        """Yields consecutive rows, with columns labelled by their index and rows numbered through the table."""

    def locate_row(self, row_index: int) -> str:
        return f"{self.label}, row {row_index + 1}"


def check_value_count(subject: str, row_count: float, column_count: int, remedy: str) -> None:
    if row_count * column_count > MAX_VALUE_COUNT:
        raise LogError(
            f"{subject}: {row_count:,.0f} rows of {column_count} columns exceed the limit of {MAX_VALUE_COUNT:,} "
            f"values; {remedy}"
        )


def import_extra(module_name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        package = module_name.partition(".")[0]
        raise ImportError(f"reading this log needs {package}: pip install 'fe-fast[{extra}]' ({error})") from None


@contextmanager
def translate_errors(path: Path, format_name: str) -> Iterator[None]:
    """Adds the file to a parser's error. Parsers and decompressors share no base class below Exception."""
    try:
        yield
    except (LogError, MemoryError):
        raise
    except Exception as error:
        raise LogError(f"{path}: cannot be read as {format_name}: {str(error).strip()}") from error
