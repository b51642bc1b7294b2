"""Reads delimited text, plain or compressed."""

import csv
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .columns import find_time_columns
from .tables import LogError, Table, import_extra, translate_errors

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_FILE_BYTES = 8 * 2**30
HEAD_LINE_COUNT = 200  # the header must be among these lines
CHUNK_CELL_COUNT = 2**18
DELIMITERS = ",;\t| "
NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)


class TextTable(Table):
    def __init__(self, path: Path, time_names: Sequence[str]) -> None:
        self.path = path
        self._pandas = import_extra("pandas", "logs")
        byte_count = path.stat().st_size
        if byte_count > MAX_FILE_BYTES:
            raise LogError(f"{path}: {byte_count:,} bytes exceed the limit of {MAX_FILE_BYTES:,}; split the file")
        with translate_errors(path, "delimited text"):
            head = list(itertools.islice(self._read_lines(HEAD_LINE_COUNT), HEAD_LINE_COUNT))
            self._header_index, self._delimiter, self.columns = _find_header(head, time_names)
        data_lines = head[self._header_index + 1 :]
        if self._delimiter == ";" and any(re.search(r"(^|;)[-+ ]*\d+,\d", line) for line in data_lines):
            self.decimal = ","

    def read_chunks(self, column_indices: Sequence[int]) -> Iterator["DataFrame"]:
        # One column beyond the header accepts a trailing delimiter, and exposes rows whose fields have shifted.
        surplus_index = len(self.columns)
        with translate_errors(self.path, "delimited text"):
            chunks = self._open_reader(
                sep=self._delimiter,
                decimal=self.decimal,
                names=range(surplus_index + 1),
                skiprows=self._header_index + 1,
                skipinitialspace=True,
                chunksize=CHUNK_CELL_COUNT // (surplus_index + 1) + 1,
                low_memory=False,
            )
            try:
                for chunk, next_chunk in itertools.pairwise(itertools.chain(chunks, [None])):
                    assert chunk is not None
                    if next_chunk is None and not self._has_final_newline():
                        _clear_truncated_cell(chunk)
                    row_index = chunk[surplus_index].first_valid_index()
                    if row_index is not None:
                        raise self._make_long_row_error(row_index)
                    yield chunk[list(column_indices)]
            except self._pandas.errors.ParserError as error:
                # pandas' own message counts the surplus column, and counts records as lines.
                match = re.search(r"Expected \d+ fields in line (\d+)", str(error))
                if match is None:
                    raise
                raise self._make_long_row_error(int(match[1]) - self._header_index - 2) from None

    def locate_row(self, row_index: int) -> str:
        """Counts lines again, since a quoted field may span several."""
        first_line = self._header_index + 1
        lines = itertools.islice(self._read_lines(2**16), first_line, None)
        records = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        for _ in itertools.islice(records, row_index):
            pass
        return f"{self.path}, line {first_line + records.line_num + 1}"

    def _has_final_newline(self) -> bool:
        """Reads the stored bytes, so a compressed file counts as possibly truncated."""
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() in (b"\n", b"\r")

    def _make_long_row_error(self, row_index: int) -> LogError:
        return LogError(f"{self.locate_row(row_index)}: more fields than the header's {len(self.columns)}")

    def _read_lines(self, chunk_size: int) -> Iterator[str]:
        """Reads through pandas, so that lines and records have the same decompression and decoding."""
        options = {"sep": "\x1f", "quoting": csv.QUOTE_NONE, "dtype": str, "na_filter": False}
        for chunk in self._open_reader(names=[0], chunksize=chunk_size, **options):
            yield from chunk[0].tolist()

    def _open_reader(self, **options: Any) -> Iterator["DataFrame"]:
        with self._pandas.read_csv(
            self.path, header=None, index_col=False, skip_blank_lines=False, encoding_errors="replace", **options
        ) as reader:
            while True:
                with warnings.catch_warnings():
                    # pandas warns when it truncates a long row, which `read_chunks` reports with its line.
                    warnings.simplefilter("ignore", self._pandas.errors.ParserWarning)
                    chunk = next(reader, None)
                if chunk is None:
                    return
                yield chunk


def _clear_truncated_cell(chunk: "DataFrame") -> None:
    """A logger that is killed leaves a last line with too few fields, and the last of them may lack digits."""
    if len(chunk) < 2:
        return
    previous_column, last_column = (chunk.iloc[row].last_valid_index() for row in (-2, -1))
    if previous_column is not None and last_column is not None and last_column < previous_column:
        chunk[last_column] = chunk[last_column].where(chunk.index != chunk.index[-1])


def _find_header(lines: Sequence[str], time_names: Sequence[str]) -> tuple[int, str, list[str]]:
    """Returns the index, delimiter and fields of the first line with a time column and the most names."""
    best_score = (False, False, 0)
    header: tuple[int, str, list[str]] = (0, ",", [])
    for line_index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            if delimiter not in line:
                continue
            fields = next(csv.reader([line.lstrip("#% ")], delimiter=delimiter, skipinitialspace=True))
            names = [field for field in fields if field and not NUMBER_PATTERN.fullmatch(field)]
            score = (bool(find_time_columns(names, time_names)), delimiter != " " and len(names) > 1, len(names))
            if score > best_score:
                best_score = score
                header = (line_index, delimiter, fields)
    return header
