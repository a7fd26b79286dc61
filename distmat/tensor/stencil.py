"""Sliding a window over a tensor that is split in space, without copying its blocks.

A rank first applies the operation to its own block, as if nothing lay beyond it. That is right for
all outputs but those at the rim, whose windows reach into other blocks. Meanwhile the inputs of
each rim travel, in one halo exchange for each side of each split axis::

    inputs    . . a b | c d e f g h | i j . .       the block is c to h, and the window 3 wide
    outputs           | R . . . . R |               the rims read b c d, and g h i

A linear operation then adds what the foreign entries give. Any other does its rims again.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import dnnlib
from distmat.layout.layout import Blocks, Box, Layout, box_size, common, locate
from distmat.tensor.tensor import DistTensor
from distmat.transfer.copy import start_copy
from distmat.transfer.moves import start_adding
from dnnlib.core.placeholder import Array
from dnnlib.kernels.window import Window

Operation: TypeAlias = Callable[[Array, Array, "Tile"], Any]
"""Reads the first array and writes the second, for the tile's window."""


class Tile(NamedTuple):
    """One local call of a stencil. `number` is 0 for the block itself."""

    number: int
    outputs: tuple[slice, ...]  # of the rank's block of y
    window: Window


class _Cut(NamedTuple):
    """One block's outputs along one axis, by where their inputs lie."""

    low: range
    core: range
    high: range


class Stencil:
    """The calls and messages of a window that slides over tensors like `x` to give `y`."""

    def __init__(self, x: DistTensor, y: DistTensor, window: Window, is_linear: bool) -> None:
        self._window, self._is_linear, self._extents, self._y = window, is_linear, x.shape, y.owned
        mesh = x.layout.mesh
        splits = {k: s for k, s in enumerate(x.layout.axes) if k > 1 and mesh.size(s.dims) > 1}
        inputs, outputs = list(x.owned), list(y.owned)
        for axis in splits:
            outputs[axis] = self._touching(axis, outputs[axis], inputs[axis])
            inputs[axis] = self._read_of(axis, outputs[axis], inputs[axis])
        self._inputs = locate(tuple(inputs), x.owned)
        self._block = self._tile(0, tuple(inputs), tuple(outputs))
        self.covers_y = self._block is not None and tuple(outputs) == y.owned
        self._covers_x = self._block is not None and tuple(inputs) == x.owned
        self._rims: list[tuple[Layout, Tile | None]] = []
        cuts = {k: self._cuts(k, split, y.layout.axes[k]) for k, split in splits.items()}
        for axis, side in ((axis, side) for axis in splits for side in ("low", "high")):
            # Earlier axes have had their rims, corners included.
            parts = {
                k: [
                    getattr(cut, side) if k == axis else cut.core if k < axis else _joined(cut)
                    for cut in own
                ]
                for k, own in cuts.items()
            }
            if all(map(any, parts.values())):
                self._add_rim(x, parts, trimmed=axis if is_linear and axis == max(splits) else None)

    def fetch(self, x: DistTensor) -> Callable[[], list[Array]]:
        """Start the halo exchanges. The result waits, and gives the inputs of each rim."""
        edges = [x.like(layout) for layout, _ in self._rims]
        pending = [start_copy(x, edge) for edge in edges]

        def finish() -> list[Array]:
            for wait, edge in zip(pending, edges, strict=True):
                wait()
                if self._is_linear and edge.interior.size:
                    dnnlib.fill(edge.interior, 0)
            return [edge.local for edge in edges]

        return functools.cache(finish)

    def forward(
        self, apply: Operation, x: DistTensor, edges: Callable[[], list[Array]], y: DistTensor
    ) -> dict[int, Any]:
        """Call `apply` on each tile, and return its results by the tile's number."""
        if not self.covers_y:
            dnnlib.fill(y.local, 0)
        results = {}
        for inputs, tile in self.tiles(x, edges):
            outputs = y.local[tile.outputs]
            if tile.number and self._is_linear:
                apply(inputs, term := dnnlib.empty(outputs.shape, y.dtype, "C"), tile)
                dnnlib.entrywise(lambda a, b: a + b, outputs, term, out=outputs)
            else:
                results[tile.number] = apply(inputs, outputs, tile)
        return results

    def backward(self, apply: Operation, dy: DistTensor, dx: DistTensor) -> None:
        """The adjoint. The rims go first, so that they travel home while the block is done."""
        pending, signal = [], dy.local
        for layout, tile in self._rims:
            edge = dx.like(layout)
            if tile is not None:
                apply(signal[tile.outputs], edge.local, tile)
            else:
                dnnlib.fill(edge.local, 0)
            pending.append(start_adding(edge, dx, with_own=not self._is_linear))
        redone = [] if self._is_linear else [tile for _, tile in self._rims if tile is not None]
        if redone:
            dnnlib.copy(signal, signal := dy.like().local)
        for tile in redone:
            dnnlib.fill(signal[tile.outputs], 0)
        if not self._covers_x:
            dnnlib.fill(dx.local, 0)
        if self._block is not None:
            apply(signal[self._block.outputs], dx.local[self._inputs], self._block)
        for finish in pending:
            finish()

    def tiles(
        self, x: DistTensor, edges: Callable[[], list[Array]]
    ) -> Iterator[tuple[Array, Tile]]:
        """Yield each call's inputs. The halos are awaited only after the block's own."""
        if self._block is not None:
            yield x.local[self._inputs], self._block
        for edge, (_, tile) in zip(edges(), self._rims, strict=True):
            if tile is not None:
                yield edge, tile

    def _add_rim(self, x: DistTensor, parts: dict[int, list[range]], trimmed: int | None) -> None:
        """Add the rim's outputs, which `parts` has along each split axis for every block there.

        Along the `trimmed` axis the rim has no corners, so it can leave its own entries out.
        """
        layout, outputs = x.layout, list(self._y)
        for axis, ranges in parts.items():
            split = layout.axes[axis]
            assert isinstance(split, Blocks)
            spans = tuple(self._reach(axis, part) for part in ranges)
            if axis == trimmed:
                spans = tuple(map(_beyond, spans, pairwise(split.bounds)))
            layout = layout.with_axes({axis: replace(split, spans=spans)})
            outputs[axis] = ranges[layout.mesh.index(x.grid.rank, split.dims)]
        inputs = layout.stored(x.shape, x.grid.rank)
        self._rims.append((layout, self._tile(len(self._rims) + 1, inputs, tuple(outputs))))

    def _tile(self, number: int, inputs: Box, outputs: Box) -> Tile | None:
        if not box_size(inputs) or not box_size(outputs):
            return None
        spatial = range(2, len(inputs))
        before = [inputs[k].start - self._first_input(k, outputs[k][0]) for k in spatial]
        after = [max(self._last_input(k, outputs[k][-1]) - inputs[k][-1], 0) for k in spatial]
        window = replace(self._window, before=tuple(before), after=tuple(after))
        return Tile(number, locate(outputs, self._y), window)

    # Along one axis

    def _first_input(self, axis: int, output: int) -> int:
        return output * self._window.stride[axis - 2] - self._window.before[axis - 2]

    def _last_input(self, axis: int, output: int) -> int:
        return self._first_input(axis, output) + self._window.reach[axis - 2] - 1

    def _reach(self, axis: int, outputs: range) -> range:
        """The inputs from the first that these outputs read to the last, without the padding."""
        if not outputs:
            return range(0)
        stop = min(self._last_input(axis, outputs[-1]) + 1, self._extents[axis])
        return range(max(self._first_input(axis, outputs[0]), 0), stop) or range(0)

    def _touching(self, axis: int, outputs: range, inputs: range) -> range:
        """Return the outputs whose windows overlap the inputs."""
        first = bisect.bisect_left(outputs, inputs.start, key=lambda o: self._last_input(axis, o))
        stop = bisect.bisect_left(outputs, inputs.stop, key=lambda o: self._first_input(axis, o))
        return outputs[first:stop]

    def _read_of(self, axis: int, outputs: range, inputs: range) -> range:
        """Return the inputs that the outputs read.

        A tail below the stride stays, to save a copy.
        """
        read = common(self._reach(axis, outputs), inputs)
        keeps_tail = read and inputs.stop - read.stop < self._window.stride[axis - 2]
        return range(read.start, inputs.stop) if keeps_tail else read

    def _cuts(self, axis: int, x: Any, y: Any) -> list[_Cut]:
        cuts = []
        for (start, stop), bounds in zip(pairwise(x.bounds), pairwise(y.bounds), strict=True):
            outputs, end = range(*bounds), self._extents[axis]
            low = bisect.bisect_left(
                outputs, start, key=lambda o: max(self._first_input(axis, o), 0)
            )
            high = bisect.bisect_left(
                outputs, stop, low, key=lambda o: min(self._last_input(axis, o), end - 1)
            )
            cuts.append(_Cut(outputs[:low], outputs[low:high], outputs[high:]))
        return cuts


def _joined(cut: _Cut) -> range:
    return range(cut.low.start, cut.high.stop)


def _beyond(span: range, block: tuple[int, int]) -> range:
    """The span without the block, unless that would cut it in two."""
    start, stop = block
    if span.stop <= stop:
        return range(span.start, min(span.stop, start)) or range(0)
    return range(max(span.start, stop), span.stop) if span.start >= start else span
