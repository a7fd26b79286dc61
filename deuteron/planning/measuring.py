"""Measuring a machine, by training a few small networks on all ranks at once, each by itself.

The cost model is linear in the reciprocals of its rates, so those are a least-squares fit to the
times of the networks' kernels.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

import dnnlib
import layers
from deuteron.engine.buckets import Buckets
from deuteron.engine.memory import node_layout
from deuteron.engine.network import Network
from deuteron.engine.recorded import RecordedStep
from deuteron.engine.session import Session
from deuteron.engine.step import StepKind
from deuteron.objective import objectives_of
from deuteron.optimizers import Adam
from deuteron.planning.work import demands, work_of
from distmat import Communicator, Grid
from dnnlib import Backend
from dnnlib.recording.program import Plan, Program
from dnnlib.recording.tape import Recording
from layers import Layer

_ROUNDS = 21
_CACHE_SIZES = 4e6, 6e6, 8e6, 12e6, 16e6, 24e6, 32e6
_MESSAGE, _SIDE = 2**17, 512  # entries


def rates(comm: Communicator, dtype: str, backend: Backend) -> dict[str, Any]:
    """Return the arguments of a `Machine`, alike on all ranks."""
    per_node, memory = node_layout(comm, backend.device)
    alone = Grid(comm.subset([comm.rank]))
    samples = [_Sample(*network, alone, dtype, backend) for network in _networks()]
    found = _fitted(comm, samples) | {"ranks_per_node": per_node, "memory": memory}
    # Half the ranks away is another node, if there is any.
    found["latency"], found["bandwidth"] = _link(comm, comm.size // 2, dtype)
    if 1 < per_node < comm.size:
        node = comm.subset(range(comm.size)[comm.rank - comm.rank % per_node :][:per_node])
        found["node_latency"], found["node_bandwidth"] = _link(node, 1, dtype)
    return comm.allgather_object(found)[0]


def _networks() -> Iterator[tuple[Layer, int]]:
    """Yield outputs and batch sizes: for products of all shapes, convolutions and attention."""

    def samples(*dims: int) -> Layer:
        return layers.Input(data_field="samples", dims=dims, name="samples")

    for width, depth, size in (32, 8, 4), (384, 3, 24), (1536, 3, 12), (768, 2, 384):
        h = samples(width)
        for k in range(depth):
            h = layers.Elu(layers.FullyConnected(h, num_neurons=width, name=f"{k}"), name=f"{k}t")
        yield h, size
    h = samples(48, 28, 28)
    for k in range(2):
        h = layers.Convolution(h, out_channels=96, kernel_size=3, padding=1, name=f"{k}")
        h = layers.Relu(layers.BatchNormalization(h, name=f"{k}n"), name=f"{k}r")
    yield h, 6
    h = layers.ChannelwiseFullyConnected(samples(192, 384), output_channel_dims=(6, 64), name="q")
    yield layers.Attention(h, h, h, causal=True, name="attention"), 2


class _Sample:
    def __init__(self, y: Layer, size: int, grid: Grid, dtype: str, backend: Backend) -> None:
        objectives = objectives_of(layers.L2Norm2(y, name="loss"))
        network = Network([], objectives, [], {}, grid, np.dtype(dtype))
        self._session = session = Session(network, Buckets(network), size, 0, backend, None)
        session.initialize_weights()
        session.set_optimizer(Adam())
        x = np.random.default_rng(0).normal(size=(size, *network.find("samples").output_dims[0]))
        self._step = StepKind("train", size), {"samples": x}
        self.works = work_of(RecordedStep(session.machinery, self._step[0]).plan)

    def times(self) -> list[float]:
        """The seconds of each call in the second of two steps, since the first fills the caches."""
        for _ in range(2):
            with dnnlib.profile() as profile:
                self._session.run(*self._step, rates=dict.fromkeys(self._session.optimizers, 0.0))
        return [span.stop - span.start for span in profile.spans[-len(self.works) :]]


def _fitted(comm: Communicator, samples: list[_Sample]) -> dict[str, Any]:
    """Fit each kind of kernel in each network, and their sum, as fractions of that sum."""
    from scipy.optimize import nnls  # type: ignore[import-untyped]

    rounds = []
    for _ in range(_ROUNDS):
        comm.barrier()
        rounds.append([sample.times() for sample in samples])
    ranks, times, skews = comm.allgather_object(rounds), [], []
    for k in range(len(samples)):
        calls = np.array([[each[k] for each in own] for own in ranks])  # by rank and round
        steps, shares = calls.sum(axis=2), np.median(calls, axis=(0, 1))
        times.append(shares * np.median(steps) / shares.sum())
        skews.append(np.median(calls.max(axis=0).sum(axis=1)) / np.median(steps) - 1)
    fits = []
    for cache_size in _CACHE_SIZES:
        rows: dict[Any, Counter[str]] = defaultdict(Counter)
        for sample, own in zip(samples, times, strict=True):
            for work, seconds in zip(sample.works, own, strict=True):
                terms = demands(work, cache_size) | {"call_overhead": 1, "": seconds}
                for row in rows[sample, work.kernel], rows[sample]:
                    row.update({name: amount / own.sum() for name, amount in terms.items()})
        names = sorted({name for row in rows.values() for name in +row if name})
        matrix = np.array([[row[name] for name in names] for row in rows.values()])
        costs, error = nnls(matrix / matrix.max(axis=0), [row[""] for row in rows.values()])
        fits.append((error, cache_size, dict(zip(names, costs / matrix.max(axis=0), strict=True))))
    _, cache_size, each = min(fits, key=lambda fit: fit[0])
    found = {name: 1 / float(cost) if cost else math.inf for name, cost in each.items()}
    found["skew"] = float(np.mean(skews))
    return found | {"cache_size": cache_size, "call_overhead": float(each["call_overhead"])}


def _link(comm: Communicator, distance: int, dtype: str) -> tuple[float, float]:
    """Time messages where a step has them: between kernels, which leave the caches cold.

    The last rank to arrive takes the message's own time, since the others wait besides.
    """
    to, source = ((comm.rank + k * distance) % comm.size for k in (1, -1))
    dnnlib.fill(store := dnnlib.empty((16, 3, _SIDE, _SIDE), dtype, "C"), 1)
    with Recording() as recording:
        for size, (a, b, c) in zip((1, _MESSAGE) * 8, store, strict=True):
            dnnlib.gemm(1, a[: _SIDE // 2], a, 0, b[: _SIDE // 2])
            comm.sendrecv(b.reshape(-1)[:size], to, c.reshape(-1)[:size], source)
    program = Program(Plan(recording))
    with dnnlib.profile() as profile:
        for _ in range(_ROUNDS):
            program()
    own = [span.stop - span.start for span in profile.spans if span.subject]
    small, large = np.median(
        np.min(comm.allgather_object(own), axis=0).reshape(-1, 2), axis=0
    ).tolist()
    return small, _MESSAGE * store.dtype.itemsize / max(large - small, large / 10)
