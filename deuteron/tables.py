"""Tables in plain text or in HTML."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_FIGURE = re.compile(r"[\d.,]+( ?[\wµ%]+)?|")


class Table(NamedTuple):
    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()


def as_text(tables: Iterable[Table]) -> str:
    return "\n\n".join(map(_text, tables))


def _text(table: Table) -> str:
    """Lay a table out as text, with its columns of figures flush right."""
    rows = [list(map(_printable, row)) for row in (table.header, *table.rows)]
    columns = []
    for column in zip(*rows, strict=True):
        justify = str.rjust if all(map(_FIGURE.fullmatch, column[1:])) else str.ljust
        width = max(map(len, column))
        columns.append([justify(cell, width) for cell in column])
    return "\n".join(
        [table.title, *("  ".join(row).rstrip() for row in zip(*columns, strict=True))]
    )


def as_html(tables: Iterable[Table]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        escaped = (html.escape(_printable(cell)) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in escaped)}</tr>"

    parts = []
    for title, header, rows in tables:
        parts.append(f"<p><b>{'<br>'.join(map(html.escape, title.splitlines()))}</b></p>")
        if header:
            parts += ["<table>", row("th", header), *(row("td", x) for x in rows), "</table>"]
    return "\n".join(parts)


def _printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def times(dims: Sequence[int], sign: str = "×") -> str:
    return sign.join(map(str, dims))


def in_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:,.2f} {unit}"
