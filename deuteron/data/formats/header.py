"""Finding the delimiter and the header of a text table, from its first rows."""

from __future__ import annotations

import contextlib
import csv
from collections import Counter
from collections.abc import Collection, Sequence

from deuteron.data.formats.numerals import is_like_a_number
from deuteron.data.formats.source import loosely

Row = list[str]
_DELIMITERS = "\t;|,"  # the first that fits wins, since commas also occur within numbers


def find_delimiter(lines: Sequence[str]) -> str:
    """The one that cuts the most rows into the same number of cells."""

    def agreeing_rows(delimiter: str) -> int:
        widths = Counter[int]()
        with contextlib.suppress(csv.Error):  # the reading proper will tell of it
            for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
                widths[len(row)] += len(row) > 1
        return max(widths.values(), default=0)

    counts = {delimiter: agreeing_rows(delimiter) for delimiter in _DELIMITERS}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else "\t"


def find_header(rows: Sequence[Row], expected: Collection[str]) -> int | None:
    """Which row names the columns, if any does. `expected` are names that it is likely to have.

    A title or a note above it leaves some of the columns empty. So may the header itself, but only
    the first one, under which pandas and R write the rows' names.
    """
    filled = Counter(k for row in rows for k, cell in enumerate(row) if cell)
    used = [k for k, count in filled.items() if k and 2 * count >= len(rows)]
    used = used or [max(filled)]
    is_full = (all(k < len(row) and row[k] for k in used) for row in rows)
    first = next((k for k, full in enumerate(is_full) if full), 0)
    if _is_header(rows[first], rows[first + 1 :], expected):
        return first
    # No row that may be data is ever skipped.
    return next((k for k in reversed(range(first)) if not _numbers(rows[k])), None)


def _is_header(row: Row, below: Sequence[Row], expected: Collection[str]) -> bool:
    numbers = _numbers(row)
    counts_up = len(numbers) > 2 and numbers == [str(k) for k in range(len(numbers))]
    words = {loosely(cell) for cell in row if not is_like_a_number(cell)}
    names = words.intersection(map(loosely, expected))
    if numbers and names:  # unless it is a class, such as "y" beside "n"
        names -= {loosely(cell) for other in below for cell in other}
    return not numbers or counts_up or bool(names)


def _numbers(row: Row) -> Row:
    return list(filter(is_like_a_number, row))
