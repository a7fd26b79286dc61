"""The cost model: a few rates that turn flops, bytes and messages into seconds.

They can be measured, by replaying small recordings on all ranks at once.
"""

from __future__ import annotations

import json
import math
import numbers
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import dnnlib
from distmat import Communicator, world
from distmat.comm.tracing import Event
from dnnlib import Backend
from dnnlib.core.placeholder import Array
from dnnlib.core.sync import get_sync_info
from dnnlib.recording.program import Plan, Program
from dnnlib.recording.tape import Recording
from operators.declared.datatype import as_dtype

_SIDE, _STREAMED, _MESSAGE = 768, 2**23, 2**18  # entries
_ROUNDS = 9
_RANK = """
import json, sys, deuteron.explanation, distmat
machine = deuteron.explanation.Machine.measure(*sys.argv[1:])
if distmat.world().rank == 0:
    print(json.dumps(vars(machine)))
"""


@dataclass(frozen=True)
class Machine:
    """The rates of one rank, in seconds, bytes and flops.

    A kernel takes `call_overhead` + max(flops / `flop_rate`, bytes / `memory_bandwidth`). A
    collective takes rounds · `latency` + bytes / `bandwidth`, which is the α–β model. Among p ranks
    it has ⌈log₂ p⌉ rounds, an all-reduce twice that, and an all-to-all one for each partner.
    """

    latency: float
    bandwidth: float
    flop_rate: float
    memory_bandwidth: float = math.inf
    call_overhead: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_time = name in ("latency", "call_overhead")
            is_number = isinstance(value, numbers.Real)
            if not (is_number and (0 <= float(value) < math.inf if is_time else float(value) > 0)):
                wanted = "a time of at least 0 seconds" if is_time else "a rate above 0 per second"
                raise ValueError(f"the machine's {name} must be {wanted}, not {value!r}")

    @staticmethod
    def measure(dtype: str = "float32", backend: str | Backend | None = None) -> Machine:
        """Measure the rates of this job's ranks, which all call this. It takes a few seconds.

        Outside a job, two ranks of one thread each are started for it.
        """
        backend, dtype = dnnlib.get_backend(backend), as_dtype(dtype).name
        if world().size > 1:
            with dnnlib.using(backend):
                return _measured(world(), dtype)
        from deuteron.launch.job import Job

        job = Job(2, ["-P", "-c", _RANK, dtype, backend.name])
        job.environment.setdefault("OMP_NUM_THREADS", "1")
        if (done := job.capture()).returncode != 0:
            raise RuntimeError(
                f"two ranks could not measure this machine; give its rates instead.\n{done.stderr}"
            )
        return Machine(**json.loads(done.stdout.splitlines()[-1]))

    def kernel_seconds(self, flops: int, nbytes: int) -> float:
        return self.call_overhead + max(flops / self.flop_rate, nbytes / self.memory_bandwidth)

    def message_seconds(self, event: Event, partners: int) -> float:
        tree = math.ceil(math.log2(event.size))
        both_ways = 1 if event.size == 2 else 2 * tree  # two ranks just swap their terms
        rounds = {"allreduce": both_ways, "alltoall": partners, "sendrecv": 1}.get(event.op, tree)
        nbytes = max(event.bytes_sent, event.bytes_received)
        if event.op == "broadcast":  # its root does not send to each rank itself
            nbytes = event.bytes_received or event.bytes_sent // (event.size - 1)
        return rounds * self.latency + nbytes / self.bandwidth


class Estimate(NamedTuple):
    """The seconds of one step on a grid, by the cost model, and the bytes that a rank holds."""

    grid: tuple[int, int]
    compute: float
    communication: float
    memory: int

    @property
    def ranks(self) -> int:
        return math.prod(self.grid)

    @property
    def seconds(self) -> float:
        return self.compute + self.communication


def _measured(comm: Communicator, dtype: str) -> Machine:
    """Time small recordings. Messages go half the ranks away, so to another node, if any."""

    def ones(*shape: int) -> Array:
        dnnlib.fill(array := dnnlib.empty(shape, dtype), 1)
        return array

    def seconds(work: Callable[[], object], count: int) -> float:
        with Recording() as recording:
            for _ in range(count):
                work()
        program, times = Program(Plan(recording)), []
        for _ in range(_ROUNDS):
            comm.barrier()
            start = time.perf_counter()
            program()
            get_sync_info(x).synchronize()
            times.append(time.perf_counter() - start)
        return max(comm.allgather_object(float(np.median(times)) / count))

    def exchange(size: int) -> None:
        to, source = ((comm.rank + k * (comm.size // 2)) % comm.size for k in (1, -1))
        comm.sendrecv(x[:size], to, y[:size], source)

    def stream(size: int) -> None:
        dnnlib.entrywise(lambda x: 2 * x, x[:size], out=y[:size])

    x, y, (a, b, c) = ones(_STREAMED), ones(_STREAMED), (ones(_SIDE, _SIDE) for _ in range(3))
    width = np.dtype(dtype).itemsize
    return Machine(
        latency=seconds(lambda: exchange(1), 50),
        bandwidth=_MESSAGE * width / seconds(lambda: exchange(_MESSAGE), 5),
        flop_rate=2 * _SIDE**3 / seconds(lambda: dnnlib.gemm(1, a, b, 0, c), 2),
        memory_bandwidth=2 * _STREAMED * width / seconds(lambda: stream(_STREAMED), 2),
        call_overhead=seconds(lambda: stream(1), 50),
    )
