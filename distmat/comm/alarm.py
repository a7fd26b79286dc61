"""Checks on values that fail on all ranks together, even within a recorded step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import dnnlib
from distmat.comm.communicator import Communicator
from dnnlib import fn
from dnnlib.core.dtypes import working_precision
from dnnlib.core.memory import to_host
from dnnlib.core.placeholder import Array
from dnnlib.expression import Function
from dnnlib.kernels.maps import add_sum

Fault = tuple[str, Function, *tuple[Array, ...]]
"""A complaint, the condition that causes it, and the local arrays which that is asked of."""


def require_none(
    comm: Communicator, faults: Sequence[Fault], error: type[Exception] = ValueError
) -> None:
    """Raise the first complaint whose condition holds for an entry on any rank.

    All of them share one all-reduce.
    """
    counts = dnnlib.empty((len(faults),), np.int64)
    dnnlib.fill(counts, 0)
    for k, (_, condition, *arrays) in enumerate(faults):
        add_sum(condition, *arrays, out=counts[k : k + 1])
    comm.allreduce(counts)
    _raise_first(counts, [fault[0] for fault in faults], error)


@dnnlib.kernel
def _raise_first(counts: Array, complaints: Sequence[str], error: type[Exception]) -> None:
    if (counts := to_host(counts)).any():
        raise error(complaints[int(np.argmax(counts > 0))])


class Alarm:
    """A local sum that stays finite unless something is wrong, for a later message to carry.

    It does not tell what is wrong, so a check costs one kernel and no message. To find out, repeat
    the work outside a recording, with an alarm that `explains`.
    """

    def __init__(self, explains: bool = False) -> None:
        self._explains, self._checks = explains, list[tuple[str, bool]]()
        self._sums: dict[np.dtype[Any], Array] = {}

    @property
    def is_armed(self) -> bool:
        return bool(self._sums or self._checks)

    def refuse(self, complaint: str, condition: Function, *arrays: Array) -> None:
        if self._explains:
            dnnlib.fill(count := dnnlib.empty((1,), np.int64), 0)
            add_sum(condition, *arrays, out=count)
            self._checks.append((complaint, bool(to_host(count)[0])))
        else:
            self.watch(lambda *entries: fn.where(condition(*entries), fn.inf, 0.0), *arrays)

    def raise_complaint(self, comm: Communicator) -> None:
        """Raise the earliest refusal of any rank, on all of them."""
        own = [(k, complaint) for k, (complaint, holds) in enumerate(self._checks) if holds]
        if firsts := list(itertools.chain(*comm.allgather_object(own[:1]))):
            raise ValueError(min(firsts)[1])

    def watch(self, function: Function, *arrays: Array | float) -> None:
        """Add the function's values, in the arrays' own precision."""
        if (dtype := working_precision(arrays)) not in self._sums:
            self._sums[dtype] = dnnlib.empty((1,), dtype)
            dnnlib.fill(self._sums[dtype], 0)
        add_sum(function, *arrays, out=self._sums[dtype])

    def write(self, out: Array) -> None:
        dnnlib.entrywise(lambda *sums: sum(sums, 0.0), *self._sums.values(), out=out)
