"""Reads Parquet files. The fields of a struct are columns named `struct.field`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .tables import Table, check_value_count, import_extra, translate_errors

if TYPE_CHECKING:
    from pandas import DataFrame


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        import_extra("pandas", "parquet")
        self._parquet = import_extra("pyarrow.parquet", "parquet")
        with translate_errors(path, "Parquet"), self._parquet.ParquetFile(path) as file:
            self.columns = _flatten_structs(file.schema_arrow.empty_table()).column_names
            self._row_count = file.metadata.num_rows

    def read_chunks(self, column_indices: Sequence[int]) -> Iterator["DataFrame"]:
        check_value_count(self.label, self._row_count, len(column_indices), "split the file")
        names = [self.columns[index] for index in column_indices]
        with translate_errors(self.path, "Parquet"), self._parquet.ParquetFile(self.path) as file:
            frame = _flatten_structs(file.read(names)).select(names).to_pandas(ignore_metadata=True)
        frame.columns = list(column_indices)
        yield frame


def _flatten_structs(table: Any) -> Any:
    flattened = table.flatten()
    return table if flattened.column_names == table.column_names else _flatten_structs(flattened)
