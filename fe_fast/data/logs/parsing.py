"""Converts a table's cells to float64 values and to times in seconds."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .columns import normalize_name
from .tables import LogError, Table, check_value_count, import_extra

if TYPE_CHECKING:
    from pandas import Series

TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
UNIT_PATTERN = re.compile(r"[_(\[](s|ms|us|ns)[)\]]?$")  # time_ms, time (ms), time [ms]
UNIX_TIME_RANGE = (9.4e8, 4.2e9)  # s; the years 2000 to 2100
MAX_UNIX_STEP = 900.0  # s; a longer step suggests that a counter of smaller units is in UNIX_TIME_RANGE by chance
MAX_RELATIVE_STEP = 1.5  # a longer step of a clock without an epoch may well be in ms
SERIAL_DATE_RANGE = (36526, 73051)  # the years 2000 to 2100 in a spreadsheet's days
UNIT_SAMPLE_SIZE = 10_000


def read_columns(
    table: Table, time_indices: Sequence[int], column_indices: Sequence[int], time_unit: str | None
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Returns the times in seconds, and the values by column index. An empty cell is NaN."""
    all_indices = list(dict.fromkeys([*time_indices, *column_indices]))
    time_chunks = [np.empty(0)]
    value_chunks = {index: [np.empty(0)] for index in column_indices}
    row_count = 0
    for chunk in table.read_chunks(all_indices):
        row_count += len(chunk)
        check_value_count(table.label, row_count, len(all_indices), "split the file")
        if len(time_indices) == 2:
            seconds, nanoseconds = (_parse_numbers(table, chunk[index]) for index in time_indices)
            times, is_seconds = seconds + nanoseconds / 1e9, True
        else:
            times, is_seconds = _parse_times(table, chunk[time_indices[0]])
        if is_seconds:
            time_unit = "s"
        time_chunks.append(times)
        for index, chunks in value_chunks.items():
            chunks.append(_parse_numbers(table, chunk[index]))

    times = np.concatenate(time_chunks)
    times /= TICKS_PER_SECOND[time_unit or _infer_time_unit(table, table.columns[time_indices[0]], times)]
    return times, {index: np.concatenate(value_chunks.pop(index)) for index in list(value_chunks)}


def _parse_numbers(table: Table, cells: "Series", expected: str = "a number") -> np.ndarray:
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(np.float64, copy=True, na_value=np.nan)
    text = _strip_cells(cells)
    numbers = _convert_text(text, table.decimal)
    if table.decimal == ",":
        expected += " (other cells have a decimal comma)"
    _check_parsed(table, text, numbers, expected)
    return numbers


def _parse_times(table: Table, cells: "Series") -> tuple[np.ndarray, bool]:
    """Returns the times, and whether they are known to be in seconds."""
    pandas = import_extra("pandas", "logs")
    expected = "a number or an ISO 8601 time"
    if cells.dtype == np.float32 and np.spacing(cells.abs().max()) * len(cells) > (cells.max() - cells.min()) / 10:
        raise LogError(f"{table.label}: float32 cannot resolve time steps near {cells.max()}; store times as float64")
    if cells.dtype.kind in "biuf":
        return _parse_numbers(table, cells), False
    if cells.dtype.kind == "m":
        return (cells / pandas.Timedelta(seconds=1)).to_numpy(np.float64), True

    is_text = cells.dtype.kind != "M"
    if is_text:
        cells = _strip_cells(cells)
        sample = cells.dropna()[:100]
        if np.isfinite(_convert_text(sample, table.decimal)).sum() >= len(sample) / 2:
            return _parse_numbers(table, cells, expected), False
    if is_text and sample.str.match(r"(\d+ days? )?\d+:\d\d:\d\d").all():
        elapsed = pandas.to_timedelta(cells, errors="coerce")
    else:
        dates = pandas.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
        elapsed = dates - pandas.Timestamp(0, tz="UTC")
    seconds = (elapsed / pandas.Timedelta(seconds=1)).to_numpy(np.float64)
    _check_parsed(table, cells, seconds, expected)
    return seconds, True


def _strip_cells(cells: "Series") -> "Series":
    """Returns the cells as text without surrounding spaces. Blank cells become missing values."""
    text = cells.astype("string").str.strip()
    return text.mask(text.str.lower().isin(["", "nan"]))


def _convert_text(text: "Series", decimal: str) -> np.ndarray:
    if decimal == ",":
        # The swap makes a thousands point invalid, instead of a decimal point.
        text = text.str.translate(str.maketrans(",.", ".,"))
    text = text.str.lower().replace({"true": "1", "false": "0"})
    return import_extra("pandas", "logs").to_numeric(text, errors="coerce").to_numpy(np.float64, na_value=np.nan)


def _check_parsed(table: Table, cells: "Series", parsed: np.ndarray, expected: str) -> None:
    is_invalid = np.isnan(parsed) & cells.notna().to_numpy()
    if is_invalid.any():
        row_index = cells.index[is_invalid.argmax()]
        raise LogError(
            f"{table.locate_row(row_index)}: column {table.columns[cells.name]!r} holds {cells[row_index][:60]!r}; "
            f"expected {expected}, or an empty cell"
        )


def _infer_time_unit(table: Table, column_name: str, times: np.ndarray) -> str:
    """Takes the unit from the column's name or from the magnitude of Unix times, and raises if it is ambiguous."""
    match = UNIT_PATTERN.search(normalize_name(column_name))
    if match:
        return match[1]
    is_finite = np.isfinite(times)
    stamps = np.unique((times if is_finite.all() else times[is_finite])[:UNIT_SAMPLE_SIZE])
    if len(stamps) < 2:
        return "s"
    magnitude = np.median(stamps)
    step = np.quantile(np.diff(stamps), 0.75, method="lower")
    for unit, ticks in TICKS_PER_SECOND.items():
        if UNIX_TIME_RANGE[0] < magnitude / ticks < UNIX_TIME_RANGE[1] and step / ticks <= MAX_UNIX_STEP:
            return unit
    subject = f"{table.label}: column {column_name!r} has steps of {step:.3g} near {magnitude:.6g}"
    if step > MAX_RELATIVE_STEP:
        raise LogError(f"{subject}, so its unit is ambiguous; pass time_unit='s', 'ms', 'us' or 'ns'")
    if SERIAL_DATE_RANGE[0] < magnitude < SERIAL_DATE_RANGE[1] and step < 9e-4:
        raise LogError(f"{subject}, like a spreadsheet's serial dates; export ISO 8601 times, or pass time_unit='s'")
    return "s"
