"""Placing temporaries in one arena, so that those that never live together share memory."""

from __future__ import annotations

import bisect
from collections.abc import Mapping

from dnnlib.memory import ALIGNMENT, aligned_bytes
from dnnlib.placeholder import Array, Buffer
from dnnlib.recording.passes import Lifetime


class Arena:
    """Memory for temporaries. Programs that never run at the same time may share one."""

    def __init__(self) -> None:
        self._memory = aligned_bytes(0)

    def reserve(self, nbytes: int) -> Array:
        """At least `nbytes`. If the arena must grow, earlier programs keep the old memory."""
        if nbytes > self._memory.nbytes:
            self._memory = aligned_bytes(nbytes)
        return self._memory


def place(table: Mapping[Buffer, Lifetime]) -> tuple[dict[Buffer, int], int]:
    """The offset of each temporary, and the arena's size. Each takes the lowest gap it fits."""
    temporaries = [buffer for buffer in table if buffer.storage is None]
    offsets: dict[Buffer, int] = {}
    occupied: list[tuple[int, int, int]] = []  # (start, stop, last use), by address
    size = 0
    for buffer in sorted(temporaries, key=lambda buffer: table[buffer].first):
        life, nbytes = table[buffer], -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        occupied = [block for block in occupied if block[2] >= life.first]
        offset = 0
        for start, stop, _ in occupied:
            if start - offset >= nbytes:
                break
            offset = stop
        offsets[buffer] = offset
        bisect.insort(occupied, (offset, offset + nbytes, life.last))
        size = max(size, offset + nbytes)
    return offsets, size
