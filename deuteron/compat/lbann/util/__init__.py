"""`lbann.util`."""

from __future__ import annotations

from typing import Any

from deuteron.compat.lbann.util import amp
from deuteron.data import dataset as data
from layers.naming import as_list

__all__ = ["amp", "data", "list2str", "make_iterable", "str_list"]


def make_iterable(value: Any) -> list[Any]:
    return [None] if value is None else as_list(value)


def str_list(values: Any, sep: str = " ") -> str:
    return sep.join(map(str, as_list(values)))


list2str = str_list
