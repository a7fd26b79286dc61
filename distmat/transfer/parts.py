"""The parts of a local array that a move exchanges, one for each rank of its group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from distmat.layout.layout import NO_ENTRIES
from dnnlib.core.memory import stacked
from dnnlib.core.placeholder import Array

_FEW = 8  # ranks, whose parts are copied one by one


class Parts:
    """Slices by rank. A rank that is named as `but` counts as having none."""

    def __init__(self, slices: Sequence[tuple[slice, ...]]) -> None:
        self._slices = slices
        self._known: dict[int | None, list[tuple[int, int, list[int]]]] = {}

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [tuple(len(range(s.start, s.stop, s.step or 1)) for s in x) for x in self._slices]

    @cached_property
    def _sizes(self) -> list[int]:
        return list(map(math.prod, self._shapes))

    def sizes(self, but: int | None = None) -> list[int]:
        return self._sizes if but is None else [*self._sizes[:but], 0, *self._sizes[but + 1 :]]

    def view(self, array: Array, rank: int) -> Array:
        return array[:0] if NO_ENTRIES in self._slices[rank] else array[self._slices[rank]]

    def views(self, array: Array, but: int | None = None) -> list[Array]:
        """The parts in rank order, behind an empty one.

        Among many ranks, those that are alike and evenly spaced are one view with a further axis.
        Packing it by columns gives the same message, with one copy in place of hundreds.
        """
        views = [array[:0]]
        for first, count, step in self._runs(but):
            stride = sum(n * s for n, s in zip(step, array.strides, strict=False))
            part = self.view(array, first)
            views.append(stacked(part, count, stride) if count > 1 else part)
        return views

    def _runs(self, but: int | None) -> list[tuple[int, int, list[int]]]:
        if but not in self._known:
            runs: list[tuple[int, int, list[int]]] = []
            last, merges = 0, len(self._slices) > _FEW
            for rank in (rank for rank, size in enumerate(self.sizes(but)) if size):
                pairs = list(zip(self._slices[last], self._slices[rank], strict=True))
                step = [b.start - a.start for a, b in pairs]
                is_alike = self._shapes[last] == self._shapes[rank] and min(step, default=0) >= 0
                if (
                    runs
                    and merges
                    and is_alike
                    and all(a.step == b.step for a, b in pairs)
                    and runs[-1][2] in ([], step)
                    and any(step)
                ):
                    runs[-1] = runs[-1][0], runs[-1][1] + 1, step
                else:
                    runs.append((rank, 1, []))
                last = rank
            self._known[but] = runs
        return self._known[but]
