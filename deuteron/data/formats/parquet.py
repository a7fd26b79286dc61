"""Parquet files, a few row groups at a time."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from deuteron.data.chunks import rows_per_chunk, stored
from deuteron.data.formats.limits import (
    MOST_PARQUET_FOOTER,
    DataError,
    check_count,
    check_expansion,
    check_fits,
    parsing,
)
from deuteron.data.formats.source import MISSING, Source, Task, quoted

_NUMBERS = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
_TEXTS = pa.types.is_string, pa.types.is_large_string, pa.types.is_binary, pa.types.is_string_view


class ParquetTable(Source):
    def __init__(self, path: Path) -> None:
        with parsing(path, "Parquet"), path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            length, magic = int.from_bytes(file.read(4), "little"), file.read(4)
            if magic == b"PAR1":
                check_count(path, length, MOST_PARQUET_FOOTER, "bytes in its footer")
            with pq.ParquetFile(file) as parquet:
                self._metadata, self._schema = parquet.metadata, parquet.schema_arrow
            groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
            sizes = [group.num_rows for group in groups]
            if min(sizes, default=0) < 0 or sum(sizes) != self._metadata.num_rows:
                raise ValueError("its row counts do not add up")
            # pandas stores an index that has no name as a column, but it is no feature.
            names = [name for name in self._schema.names if not name.startswith("__index_level_")]
        super().__init__(path, names)
        if not sum(sizes):
            raise DataError(f"{path} has no rows of data")
        self._bounds, self._largest = list(itertools.accumulate(sizes, initial=0)), max(sizes)

    def features(self, names: Sequence[str]) -> Any:
        for name in names:
            self._check_numeric(name, "say what the columns are with --label and --features")
        count = self._bounds[-1]
        check_expansion(self.path, count * len(names))
        check_fits(self.path, 8 * self._largest * len(names))
        starts = [0]
        for bound in self._bounds:
            if starts[-1] + rows_per_chunk([len(names)]) // 2 <= bound < count:
                starts += [bound] * (bound > starts[-1])

        def read(start: int, stop: int) -> NDArray[Any]:
            return np.ascontiguousarray(np.array(self._read(names, start, stop)).T, np.float64)

        return self.finite(stored(read, (count, len(names)), np.float64, starts), names)

    def target(self, name: str, task: Task | None) -> NDArray[Any]:
        is_text = any(test(self._type(name)) for test in _TEXTS)
        if not is_text:
            self._check_numeric(name, "choose another with --label")
        check_fits(self.path, 8 * self._bounds[-1])
        (column,) = self._read([name], 0, self._bounds[-1])
        return self.class_names(column, name) if is_text else self.finite(column, [name])

    def _type(self, name: str) -> Any:
        kind = self._schema.field(name).type
        return kind.value_type if pa.types.is_dictionary(kind) else kind

    def _check_numeric(self, name: str, remedy: str) -> None:
        if not any(test(self._type(name)) for test in _NUMBERS):
            kind = quoted(str(self._type(name)))
            raise self.fault(0, name, f"its type {kind} is not a number; convert it, or {remedy}")

    def _read(self, names: Sequence[str], start: int, stop: int) -> list[NDArray[Any]]:
        """Those columns of the row groups that begin from `start` to before `stop`."""
        groups = range(*(bisect.bisect_left(self._bounds, row) for row in (start, stop)))
        with parsing(self.path, "Parquet"), self.path.open("rb") as file:
            parquet = pq.ParquetFile(file, metadata=self._metadata, page_checksum_verification=True)
            table = parquet.read_row_groups(groups, columns=names, use_threads=False)
            table.validate(full=True)
            if len(table) != stop - start:
                raise ValueError("its row counts do not add up")
            return [self._values(table[name], name, start) for name in names]

    def _values(self, column: Any, name: str, start: int) -> NDArray[Any]:
        if column.null_count:
            raise self.fault(start + column.is_null().index(True).as_py(), name, MISSING)
        kind = self._type(name)
        if pa.types.is_decimal(kind):
            kind = pa.float64()
        elif any(test(kind) for test in _TEXTS):
            kind = pa.large_string()
        return np.asarray(column.cast(kind))
