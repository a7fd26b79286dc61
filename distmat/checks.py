"""Checks on values that fail on all ranks together, even within a recorded step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import dnnlib
from distmat.comm.communicator import Communicator
from dnnlib.expression import Function
from dnnlib.memory import to_host
from dnnlib.placeholder import Array


def require_none(
    comm: Communicator,
    faults: Sequence[tuple[str, Function, Array]],
    error: type[Exception] = ValueError,
) -> None:
    """Raise the first complaint whose condition holds for an entry of any rank's array.

    All of them share one all-reduce.
    """
    counts = dnnlib.empty((len(faults),), np.int64)
    for k, (_, condition, array) in enumerate(faults):
        dnnlib.reduce(condition, array, out=counts[k : k + 1].reshape((1,) * array.ndim))
    comm.allreduce(counts)
    _raise_first(counts, [complaint for complaint, _, _ in faults], error)


@dnnlib.kernel
def _raise_first(counts: Array, complaints: Sequence[str], error: type[Exception]) -> None:
    if (counts := to_host(counts)).any():
        raise error(complaints[int(np.argmax(counts > 0))])
