"""Reads ROS 1 and ROS 2 bags. Each topic is a table with columns such as `/odom.twist.twist.linear.x`."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .tables import Table, check_value_count, import_extra, translate_errors

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_ARRAY_LENGTH = 128  # longer arrays, such as images, give no columns
CHUNK_MESSAGE_COUNT = 2**14

FieldPath = tuple[str | int, ...]  # attribute names and array indices, from the message down to a number


class TopicTable(Table):
    """The first column, `time`, holds the time at which the bag received each message."""

    def __init__(self, path: Path, topic: str, first_message: Any) -> None:
        self.path = path
        self._topic = topic
        self._field_paths = list(_list_numeric_fields(first_message, ()))
        self.columns = ["time", *(topic + _format_field_path(field_path) for field_path in self._field_paths)]

    @property
    def label(self) -> str:
        return f"{self.path}:{self._topic}"

    def read_chunks(self, column_indices: Sequence[int]) -> Iterator["DataFrame"]:
        pandas = import_extra("pandas", "ros")
        field_paths = {index: self._field_paths[index - 1] for index in column_indices if index > 0}
        with _open_bag(self.path) as reader:
            topic = reader.topics[self._topic]
            check_value_count(self.label, topic.msgcount, len(column_indices), "split the bag")
            records = reader.messages(topic.connections)
            for first_row in itertools.count(0, CHUNK_MESSAGE_COUNT):
                stamps = []
                rows = []
                for connection, stamp, data in itertools.islice(records, CHUNK_MESSAGE_COUNT):
                    message = reader.deserialize(data, connection.msgtype)
                    stamps.append(stamp)
                    rows.append([_get_field(message, field_path) for field_path in field_paths.values()])
                if not rows:
                    return
                row_indices = range(first_row, first_row + len(rows))
                chunk = pandas.DataFrame(rows, row_indices, list(field_paths), dtype=np.float64)
                chunk[0] = np.array(stamps, dtype="datetime64[ns]")
                yield chunk

    def locate_row(self, row_index: int) -> str:
        return f"{self.label}, message {row_index + 1}"


def open_topics(path: Path) -> list[Table]:
    """Returns a table for each topic that has messages. Its first message decides the columns."""
    tables: list[Table] = []
    with _open_bag(path) as reader:
        for name, topic in reader.topics.items():
            if topic.msgtype not in reader.typestore.fielddefs:
                continue
            for connection, _, data in itertools.islice(reader.messages(topic.connections), 1):
                tables.append(TopicTable(path, name, reader.deserialize(data, connection.msgtype)))
    return tables


class _CaseInsensitiveSuffixPath(type(Path())):  # type: ignore[misc]
    """rosbags selects its reader by comparing `suffix` with lowercase strings."""

    @property
    def suffix(self) -> str:
        return super().suffix.lower()


@contextmanager
def _open_bag(path: Path) -> Iterator[Any]:
    highlevel = import_extra("rosbags.highlevel", "ros")
    typesys = import_extra("rosbags.typesys", "ros")
    # Bags from before ROS 2 Iron hold no message definitions.
    typestore = typesys.get_typestore(typesys.Stores.ROS2_HUMBLE)
    with (
        translate_errors(path, "a ROS bag"),
        highlevel.AnyReader([_CaseInsensitiveSuffixPath(path)], default_typestore=typestore) as reader,
    ):
        yield reader


def _list_numeric_fields(value: Any, field_path: FieldPath) -> Iterator[FieldPath]:
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _list_numeric_fields(getattr(value, field.name), (*field_path, field.name))
    elif isinstance(value, list | np.ndarray) and len(value) <= MAX_ARRAY_LENGTH:
        for index, element in enumerate(value):
            yield from _list_numeric_fields(element, (*field_path, index))
    elif isinstance(value, int | float | np.number | np.bool_):
        yield field_path


def _format_field_path(field_path: FieldPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in field_path)


def _get_field(value: Any, field_path: FieldPath) -> float:
    """Returns NaN for an index beyond the end of a variable-length array."""
    for key in field_path:
        if isinstance(key, str):
            value = getattr(value, key)
        elif key < len(value):
            value = value[key]
        else:
            return np.nan
    return value
