"""Checks on values that fail on all ranks together, even within a recorded step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

import dnnlib
from distmat.comm.communicator import Communicator
from dnnlib.expression import Function
from dnnlib.placeholder import Array


def require_none(
    comm: Communicator,
    faults: Mapping[str, tuple[Function, Array]],
    error: type[Exception] = ValueError,
) -> None:
    """Raise the first complaint whose condition holds for an entry of any rank's array.

    All of them share one all-reduce.
    """
    counts = dnnlib.empty((len(faults),), np.int64)
    for k, (condition, array) in enumerate(faults.values()):
        dnnlib.reduce(condition, array, out=counts[k : k + 1].reshape((1,) * array.ndim))
    comm.allreduce(counts)
    _raise_first(counts, tuple(faults), error)


@dnnlib.kernel
def _raise_first(counts: Array, complaints: Sequence[str], error: type[Exception]) -> None:
    if counts.any():
        raise error(complaints[int(np.argmax(counts > 0))])
