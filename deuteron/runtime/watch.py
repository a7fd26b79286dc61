"""Noticing what a user has changed in a model since its last step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from deuteron.optimizers import Optimizer
from operators.declared.arguments import Declared

ABSENT = object()

_IGNORED = {"children", "data_info"}  # a child that is attached later is not part of the model


class Edit(NamedTuple):
    part: Any
    name: str
    old: Any  # ABSENT for a new attribute
    new: Any

    @property
    def owner(self) -> str:
        return str(getattr(self.part, "label", type(self.part).__name__))


class Watch:
    """Remembers the attributes of some objects, and of the arguments that those hold.

    Comparing two lists of dicts runs in C, and an unchanged value is the very same object. So
    asking takes well under a microsecond for each layer, and sees changes within a list too.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts: list[Any] = []
        self._places: dict[int, int] = {}
        self._live: list[dict[str, Any]] = []
        self._seen: list[dict[str, Any]] = []
        self.add(parts)

    def add(self, parts: Iterable[Any]) -> None:
        for part in _within(parts):
            if self._places.setdefault(id(part), len(self.parts)) == len(self.parts):
                self.parts.append(part)
                self._live.append(vars(part))
                self._seen.append(_copied(vars(part)))

    def is_unchanged(self) -> bool:
        return _equal(self._live, self._seen)

    def edits(self) -> list[Edit]:
        """List the edits that have not been accepted yet."""
        if self.is_unchanged():
            return []
        edits = []
        for place, (part, now) in enumerate(zip(self.parts, self._live, strict=True)):
            if not _equal(now, seen := self._seen[place]):
                names = (n for n in seen | now if n[0] != "_" and n not in _IGNORED)
                found = [Edit(part, n, seen.get(n, ABSENT), now.get(n)) for n in names]
                if found := [edit for edit in found if not _equal([edit.old], [edit.new])]:
                    edits += found
                else:
                    self._seen[place] = _copied(now)
        return edits

    def accept(self, edits: Iterable[Edit]) -> None:
        for edit in edits:
            self._seen[self._places[id(edit.part)]] = _copied(vars(edit.part))


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    def is_watched(name: str, value: Any) -> bool:
        return type(value) in (list, dict) and name[0] != "_" and name not in _IGNORED

    return {name: v.copy() if is_watched(name, v) else v for name, v in attributes.items()}


def _within(parts: Iterable[Any]) -> Iterator[Any]:
    """Yield each part, and its operators, initializer, optimizer and groups."""
    for part in parts:
        yield part
        own = vars(part)
        held = own.get("optimizer"), own.get("initializer"), *(own.get("ops") or ())
        held += tuple(part.groups) if isinstance(part, Optimizer) else ()
        yield from _within(value for value in held if isinstance(value, Declared))


def _equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except ValueError:  # an array has been replaced
        return False
