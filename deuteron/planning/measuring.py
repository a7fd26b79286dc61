"""Measuring a machine, by replaying small recordings on all ranks at once.

The cost model is linear in the reciprocals of its rates, so those are a least-squares fit to the
times of the recordings.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import dnnlib
from deuteron.engine.memory import node_layout
from deuteron.planning.work import demands, work_of
from distmat import Communicator
from dnnlib import fn
from dnnlib.core.placeholder import Array
from dnnlib.core.sync import get_sync_info
from dnnlib.kernels import attention, convolution
from dnnlib.kernels.window import Window
from dnnlib.recording.program import Plan, Program
from dnnlib.recording.tape import Recording

_ROUNDS = 15
_CACHE_SIZES = 4e6, 6e6, 8e6, 12e6, 16e6, 24e6, 32e6
_STORE = 2**25  # entries, for arrays that no cache holds
_MESSAGE = 2**17  # entries


def rates(comm: Communicator, dtype: str, device: str) -> dict[str, Any]:
    """Return the arguments of a `Machine`, alike on all ranks."""
    per_node, memory = node_layout(comm, device)
    samples = _Samples(dtype)
    found = _fitted(comm, samples) | {"ranks_per_node": per_node, "memory": memory}
    # Half the ranks away is another node, if there is any.
    found["latency"], found["bandwidth"], found["skew"] = _link(comm, samples, comm.size // 2)
    if 1 < per_node < comm.size:
        node = comm.subset(range(comm.size)[comm.rank - comm.rank % per_node :][:per_node])
        own = _link(node, samples, 1)[:2]
        found["node_latency"], found["node_bandwidth"] = comm.allgather_object(own)[0]
    return found


class _Samples:
    """Work like a step's. Its arrays are taken in turn from one store, as a step's are many."""

    def __init__(self, dtype: str) -> None:
        self.store, self._next = dnnlib.empty((_STORE,), dtype), 0
        dnnlib.fill(self.store, 0.5)

    def take(self, *shape: int) -> Array:
        first, self._next = self._next, self._next + math.prod(shape)
        return self.store[first : self._next].reshape(shape)

    def recorded(self, work: Callable[[], object], count: int = 1) -> Plan:
        self._next = 0
        with Recording() as recording:
            for _ in range(count):
                work()
        return Plan(recording)

    def plans(self) -> Iterator[Plan]:
        yield self.recorded(partial(self.update, 1), 100)
        for size, count in (2**16, 4), (2**17, 12), (2**20, 8):
            yield self.recorded(partial(self.update, size), count)
        yield self.recorded(self.activation, 2)
        for shape, count in [
            ((1024, 256, 1024), 2),
            ((128, 2048, 128), 2),
            ((512, 32, 256), 2),
            ((512, 64, 1024), 8),
            ((2048, 16, 2048), 3),
        ]:
            yield self.recorded(partial(self.dense, *shape), count)
        yield self.recorded(self.convolve, 2)
        yield self.recorded(self.attend)

    def update(self, size: int) -> None:
        gradient, *state = (self.take(size) for _ in range(4))
        dnnlib.entrywise(lambda g, *xs: tuple((x + g) / 2 for x in xs), gradient, *state, out=state)

    def activation(self) -> None:
        dnnlib.entrywise(lambda x: x * fn.tanh(x), self.take(2**17), out=self.take(2**17))

    def dense(self, outputs: int, samples: int, inputs: int) -> None:
        w, x, y = (
            self.take(n, m).T for m, n in [(outputs, inputs), (inputs, samples), (outputs, samples)]
        )
        dnnlib.gemm(1, w, x, 0, y)
        dnnlib.gemm(1 / (outputs * inputs), w.T, y, 0, self.take(samples, inputs).T)
        dnnlib.gemm(1, y, x.T, 0, self.take(inputs, outputs).T)

    def convolve(self) -> None:
        x, w, y = self.take(8, 64, 24, 24), self.take(64, 64, 3, 3), self.take(8, 64, 24, 24)
        convolution.forward(x, w, None, y, Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)))

    def attend(self) -> None:
        q, k, v, y = (self.take(2, 256, 4, 64) for _ in range(4))
        options = attention.Options(0.125, True, 1.0, (0, 0))
        attention.attention_forward_kernel(options, q, k, v, None, None, y, None)


def _fitted(comm: Communicator, samples: _Samples) -> dict[str, Any]:
    from scipy.optimize import nnls

    plans = list(samples.plans())
    programs = list(map(Program, plans))
    rounds = [[_seconds(comm, samples, program) for program in programs] for _ in range(_ROUNDS)]
    times = np.median(np.concatenate(comm.allgather_object(rounds)), axis=0)
    works, fits = list(map(work_of, plans)), []
    for cache_size in _CACHE_SIZES:
        totals = [Counter({"call_overhead": float(len(calls))}) for calls in works]
        for total, calls in zip(totals, works, strict=True):
            for work in calls:
                total.update(demands(work, cache_size))
        names = sorted({name for total in totals for name in +total})
        matrix = np.array([[total[name] for name in names] for total in totals]) / times[:, None]
        costs, error = nnls(matrix / matrix.max(axis=0), np.ones(len(times)))
        fits.append((error, cache_size, dict(zip(names, costs / matrix.max(axis=0), strict=True))))
    _, cache_size, seconds = min(fits, key=lambda fit: fit[0])
    found = {name: 1 / float(cost) if cost else math.inf for name, cost in seconds.items()}
    found |= {"cache_size": cache_size, "call_overhead": float(seconds["call_overhead"])}
    return comm.allgather_object(found)[0]


def _seconds(comm: Communicator, samples: _Samples, program: Program) -> float:
    """Time the second of two replays, since the first brings its arrays into cache."""
    comm.barrier()
    for _ in range(2):
        start = time.perf_counter()
        program()
        get_sync_info(samples.store).synchronize()
    return time.perf_counter() - start


def _link(comm: Communicator, samples: _Samples, distance: int) -> tuple[float, float, float]:
    """Time messages where a step has them: between kernels, which leave the caches cold.

    The last rank to arrive takes the message's own time, and the others wait besides.
    """
    to, source = ((comm.rank + k * distance) % comm.size for k in (1, -1))

    def exchange() -> None:
        for size in (1, _MESSAGE):
            samples.dense(512, 128, 512)
            comm.sendrecv(samples.take(size), to, samples.take(size), source)

    program = Program(samples.recorded(exchange, 8))
    with dnnlib.profile() as profile:
        for _ in range(_ROUNDS):
            program()
    own = [span.stop - span.start for span in profile.spans if span.subject]
    busy = sum(span.stop - span.start for span in profile.spans if not span.subject)
    times, spells = map(np.array, zip(*comm.allgather_object((own, busy)), strict=True))
    latency, large = np.median(times.min(axis=0).reshape(-1, 2), axis=0).tolist()
    waits = (times - times.min(axis=0)).mean(axis=0).reshape(_ROUNDS, -1).sum(axis=1)
    bandwidth = _MESSAGE * samples.store.itemsize / max(large - latency, large / 10)
    return latency, bandwidth, float(np.median(waits) * _ROUNDS / spells.mean())
