"""What the linear algebra asks of the busiest of many simulated ranks."""

import collections
import threading
import weakref
from unittest.mock import patch

import numpy as np

from distmat import Grid, linalg, simulate, trace
from dnnlib.core import memory_pool
from tests.support.linalg import random, spread

CALLS = {
    "cholesky": lambda a: linalg.cholesky("lower", a),
    "lu": linalg.lu,
    "qr": linalg.qr,
    "eigh": linalg.eigh,
    "svd": linalg.svd,
}


def demands(name, ranks, n):
    """The words received over n²/√p, and the most held in matrices and messages over n²/p."""
    x, allocate = random((n, n)), memory_pool.allocate
    a = x @ x.T + np.eye(n) if name == "cholesky" else x
    held, peaks = collections.Counter(), collections.Counter()

    def counted(nbytes):
        rank = threading.current_thread()
        held[rank] += nbytes
        peaks[rank] = max(peaks[rank], held[rank])
        weakref.finalize(block := allocate(nbytes), held.subtract, {rank: nbytes})
        return block

    def work(comm):
        own = spread(Grid(comm), a, backend="numpy")
        with trace() as t:
            CALLS[name](own)
        return t.bytes_received

    with patch.object(memory_pool, "allocate", counted):
        received = max(simulate(ranks, work))
    return received / (a.nbytes / ranks**0.5), max(peaks.values()) / (a.nbytes / ranks)
