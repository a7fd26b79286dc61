"""Numbers as people write them, with a decimal point or a decimal comma."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from deuteron.data.formats.source import GAPS, IF_A_GAP, quoted

_SPACES = " \u00a0\u202f'’"  # which can only stand between thousands
_EXPONENT = "([eE][+-]?[0-9]+)?"
_NUMBER = rf"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}$"
_LIKE_A_NUMBER = re.compile(rf"[+−-]?[.,]?[0-9][0-9.,{_SPACES}]*{_EXPONENT}")
_WITH_DECIMALS = f"^[+−-]?[0-9]*[%s][0-9]+{_EXPONENT}$"
_EITHER_WAY = "^[+−-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"  # such as 1.234
_CUSTOMARY = {",": ".", ";": ","}  # the decimal mark that goes with a delimiter


def is_like_a_number(text: str) -> bool:
    return _LIKE_A_NUMBER.fullmatch(text) is not None


@dataclass(frozen=True)
class Numerals:
    """How a table writes numbers. Only the user can say that a point or comma groups thousands."""

    decimal: str | None  # None if nothing tells
    is_stated: bool = False

    @classmethod
    def shown_by(cls, cells: Any, delimiter: str, usual: str | None) -> Numerals:
        """Find the decimal mark that most cells leave no doubt of, or else take the `usual` one."""
        cells = cells.filter(pc.invert(pc.match_substring_regex(cells, _EITHER_WAY)))
        votes = {
            mark: pc.sum(pc.match_substring_regex(cells, _WITH_DECIMALS % mark)).as_py() or 0
            for mark in ".,"
        }
        mark = max(votes, key=votes.__getitem__)
        return cls(mark if votes[mark] else usual or _CUSTOMARY.get(delimiter))

    def parse(self, cells: Any) -> NDArray[Any]:
        """Parse Arrow's strings as float64, with NaN for each that is not a number."""
        has_mark = (pc.any(pc.match_substring(cells, mark)).as_py() for mark in ".,")
        if self.decimal == "." or not any(has_mark):
            with contextlib.suppress(pa.ArrowInvalid):  # the slow way takes each cell by itself
                return as_floats(cells)
        cells = pc.replace_substring(cells, "−", "-")
        groups = _SPACES + (".," if self.is_stated else "").replace(self.decimal or "", "")
        grouped = (
            rf"^[+-]?[1-9][0-9]{{0,2}}([{groups}][0-9]{{3}})+([{self.decimal or '.'}][0-9]*)?$"
        )
        joined = pc.replace_substring_regex(cells, f"[{groups}]", "")
        cells = pc.if_else(pc.match_substring_regex(cells, grouped), joined, cells)
        if self.decimal != ".":
            cells = pc.replace_substring(cells, ".", "?")
        if self.decimal == ",":
            cells = pc.replace_substring(cells, ",", ".")
        return as_floats(pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, "nan"))

    def objection(self, text: str, remedy: str) -> str:
        """Explain why a cell is not a finite number, and what to do."""
        remedy = IF_A_GAP if text in GAPS else remedy
        if not self.is_stated and is_like_a_number(text) and re.search("[.,]", text):
            return (
                f"{quoted(text)} is ambiguous, since a point or a comma may mark decimals or "
                "thousands; correct it, or say which marks decimals with --decimal"
            )
        return f"{quoted(text)} is not a number; correct it, or {remedy}"


def as_floats(column: Any) -> NDArray[Any]:
    """Convert an Arrow column to float64, with NaN for a null."""
    return np.asarray(column.cast(pa.float64(), safe=False), np.float64)
