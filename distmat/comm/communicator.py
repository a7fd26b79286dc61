"""The communicator: a group of ranks, and the few collectives that everything is built from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, get_args

import numpy as np

import dnnlib
from distmat.comm.collective import Binder, Collective, Op, Transport
from distmat.comm.tracing import Event, active_traces
from dnnlib.core.backend import Backend, Task
from dnnlib.core.memory import check_writable
from dnnlib.core.placeholder import Array
from dnnlib.core.primitive import Kernel
from dnnlib.core.sync import device_of
from dnnlib.kernels.maps import REDUCTIONS, Reduction
from dnnlib.recording.tape import active_recording

T = TypeVar("T")

OUTSIDE = -1
"""The `rank` of a process in a group that it is not a member of (`MPI_UNDEFINED`)."""


@dataclass(frozen=True)
class Communicator:
    """An ordered group of ranks (Elemental's `mpi::Comm`). Making one sends nothing.

    All members must call each collective, in the same order. An array's entries count in the order
    of its `ravel()`, however they lie in memory; one that is not C-contiguous costs a copy. With
    `wait=False` it only starts, and the arrays are off limits until the request's `wait`.
    Collectives are primitives: inside a recording they are noted, like any kernel.
    """

    transport: Transport = field(repr=False)
    members: tuple[int, ...]  # as ranks of the world
    rank: int
    name: str = field(default="world", compare=False)

    @property
    def size(self) -> int:
        return len(self.members)

    def subset(self, ranks: Sequence[int], name: str = "subset") -> Communicator:
        """The communicator of these ranks, in this order. This rank must be among them."""
        if self.rank not in ranks or len(set(ranks)) < len(ranks):
            raise ValueError(f"ranks {list(ranks)} must be distinct, and include {self.rank}")
        if min(ranks) < 0 or max(ranks) >= self.size:
            raise ValueError(f"ranks {list(ranks)} must lie between 0 and {self.size - 1}")
        members = tuple(self.members[rank] for rank in ranks)
        return Communicator(self.transport, members, ranks.index(self.rank), name)

    def seen(self, ranks: Sequence[int], name: str) -> Communicator:
        """Like `subset`, but this rank may be `OUTSIDE`, and then knows only the members."""
        if self.rank in ranks:
            return self.subset(ranks, name)
        return Communicator(self.transport, tuple(self.members[r] for r in ranks), OUTSIDE, name)

    def require_member(self) -> None:
        if self.rank == OUTSIDE:
            raise ValueError(
                f"this rank is outside the sub-grid of the ranks {list(self.members)}, so it can "
                "only make, copy and gather its arrays; put other calls under `if grid.in_grid:`"
            )

    def split(self, color: int, key: int = 0) -> Communicator:
        """The ranks that pass the same `color`, ordered by `key` (`MPI_Comm_split`)."""
        choices = self.allgather_object((color, key))
        alike = [rank for rank, choice in enumerate(choices) if choice[0] == color]
        return self.subset(sorted(alike, key=lambda rank: choices[rank][1]), "split")

    def allreduce(
        self, send: Array, recv: Array | None = None, op: Reduction = "sum", wait: bool = True
    ) -> Request:
        """Give every member the sum, max or min of all `send`s, in place without `recv`."""
        if op not in REDUCTIONS:
            raise ValueError(f"unknown reduction {op!r}; choose from {', '.join(REDUCTIONS)}")
        recv = send if recv is None else recv
        return _post(Collective("allreduce", self, op), send, recv, (send.size,) * 2, wait)

    def reduce_scatter(
        self,
        send: Array,
        recv: Array,
        counts: Sequence[int],
        wait: bool = True,
        window: Binder | None = None,
    ) -> Request:
        """Give member q the sum of everyone's q-th piece, which has `counts[q]` entries."""
        collective = Collective("reduce_scatter", self, "sum", self._counts(counts), window=window)
        return _post(collective, send, recv, (sum(counts), counts[self.rank]), wait)

    def allgather(
        self, send: Array, recv: Array, counts: Sequence[int], wait: bool = True
    ) -> Request:
        """Give every member all `send`s end to end. This is the adjoint of `reduce_scatter`."""
        collective = Collective("allgather", self, recv_counts=self._counts(counts))
        return _post(collective, send, recv, (counts[self.rank], sum(counts)), wait)

    def allgather_in_place(
        self, array: Array, counts: Sequence[int], wait: bool = True, window: Binder | None = None
    ) -> Request:
        """Complete an array of which member q has written the q-th piece."""
        sizes = self._counts(counts)
        collective = Collective("allgather", self, recv_counts=sizes, in_place=True, window=window)
        return _post(collective, array, array, (sum(counts),) * 2, wait)

    def alltoall(
        self,
        send: Array,
        recv: Array,
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        wait: bool = True,
    ) -> Request:
        """Give member q everyone's q-th piece, end to end."""
        sent, received = self._counts(send_counts), self._counts(recv_counts)
        collective = Collective("alltoall", self, send_counts=sent, recv_counts=received)
        return _post(collective, send, recv, (sum(sent), sum(received)), wait)

    def sendrecv(
        self, send: Array, destination: int, recv: Array, source: int, wait: bool = True
    ) -> Request:
        """A permutation: every member sends to one, and receives from one."""
        source, destination = self._member(source), self._member(destination)
        collective = Collective("sendrecv", self, source=source, destination=destination)
        return _post(collective, send, recv, (send.size, recv.size), wait)

    def broadcast(self, array: Array, root: int = 0, wait: bool = True) -> Request:
        """Overwrite every member's array with the root's."""
        collective = Collective("broadcast", self, source=self._member(root))
        return _post(collective, array, array, (array.size,) * 2, wait)

    def barrier(self) -> None:
        nothing = np.empty(0, np.uint8)
        _post(Collective("barrier", self), nothing, nothing, (0, 0), wait=True)

    def allgather_object(self, value: T) -> list[T]:
        """Return every member's small Python value. Use it for set-up, and never inside a step."""
        if active_recording() is not None:
            raise RuntimeError("Python values cannot be exchanged in a recorded step; use arrays")
        self.require_member()
        return [value] if self.size == 1 else self.transport.allgather_object(self, value)

    def agree(self, number: int) -> bool:
        """Whether all members pass the same 64-bit integer. It is a verdict, so no trace has it."""
        self.require_member()
        if self.size == 1:
            return True
        extremes, take_maxima = self._ballot
        extremes[0], extremes[1] = number, ~number
        take_maxima()
        highest, inverted_lowest = extremes.tolist()
        return bool(highest == ~inverted_lowest)

    @cached_property
    def _ballot(self) -> tuple[Array, Task]:
        extremes = np.zeros(2, np.int64)
        maxima = Collective("allreduce", self, "max", label="comparing the ranks")
        return extremes, self.transport.bind(maxima, extremes, extremes).run

    def _counts(self, counts: Sequence[int]) -> tuple[int, ...]:
        if len(counts) != self.size or min(counts) < 0:
            raise ValueError(f"expected {self.size} counts, none negative, not {list(counts)}")
        return tuple(counts)

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ValueError(f"rank {rank} is not one of the {self.size} ranks of {self.name}")
        return rank


class Request:
    """A collective that has been started."""

    def __init__(self, buffers: tuple[Array, ...] = (), unpack: Task = lambda: None) -> None:
        self._buffers, self._unpack = buffers, unpack
        self.complete: Task = lambda: None

    def wait(self) -> None:
        buffers, self._buffers = self._buffers, ()
        if buffers:
            _wait(self, *buffers)
            self._unpack()


def _post(
    collective: Collective, send: Array, recv: Array, sizes: tuple[int, int], wait: bool
) -> Request:
    collective.comm.require_member()
    if (send.size, recv.size) != sizes or send.dtype != recv.dtype:
        raise ValueError(
            f"{collective.op} needs buffers of one dtype with {sizes[0]} and {sizes[1]} entries, "
            f"not {send.size} {send.dtype} and {recv.size} {recv.dtype}"
        )
    check_writable(recv, f"the receive buffer of {collective.op}")
    in_place = send is recv
    if collective.comm.size == 1 and in_place:
        return Request()
    packed = _row_major(recv, keep_entries=in_place)
    incoming = packed.reshape(-1)
    outgoing = incoming if in_place else _row_major(send, keep_entries=True).reshape(-1)

    def unpack() -> None:
        if packed is not recv:
            dnnlib.copy(packed, recv)

    request = None if wait or collective.comm.size == 1 else Request((outgoing, incoming), unpack)
    if collective.comm.size == 1:
        dnnlib.copy(outgoing, incoming)
    else:
        _starts[collective.op](collective, None if in_place else outgoing, incoming, request)
    if request is None:
        unpack()
    return request or Request()


def _row_major(array: Array, keep_entries: bool) -> Array:
    """The array itself if it is C-contiguous, or else a buffer of its shape that is."""
    if array.flags.c_contiguous:
        return array
    buffer = dnnlib.empty(array.shape, array.dtype, "C", device_of(array))
    if keep_entries:
        dnnlib.copy(array, buffer)
    return buffer


class Message(NamedTuple):
    """A collective's kernel, as a profile or a plan sees it."""

    event: Event
    collective: Collective
    request: Request | None  # the same as the subject of its "wait"


def _sent(collective: Collective, send: Array | None, recv: Array) -> Array:
    if collective.in_place:
        first = sum(collective.recv_counts[: collective.comm.rank])
        return recv[first : first + collective.recv_counts[collective.comm.rank]]
    return recv if send is None else send


def _message(
    collective: Collective, send: Array | None, recv: Array, request: Request | None
) -> Message:
    comm, traffic = collective.comm, collective.traffic(_sent(collective, send, recv), recv)
    event = Event(collective.op, comm.name, comm.size, *traffic, collective.label)
    return Message(event, collective, request)


def _bind(collective: Collective, send: Array | None, recv: Array, request: Request | None) -> Task:
    event = _message(collective, send, recv, request).event
    binder = collective.window or collective.comm.transport
    binding = binder.bind(collective, _sent(collective, send, recv), recv)

    def task() -> None:
        for trace in active_traces.get():
            trace.events.append(event)
        if request is None:
            binding.run()
        else:
            request.complete = binding.start()

    return task


class _Start(Kernel):
    """The transport, not a backend, turns this kernel into a task."""

    def __init__(self, op: Op) -> None:
        super().__init__(_bind, writes=["recv"], has_effects=True)
        self.name = op

    def prepare(self, arguments: dict[str, Any], backend: str | Backend | None) -> Task:
        return _bind(**arguments)

    def subject(self, arguments: dict[str, Any]) -> Message:
        return _message(**arguments)


class _Wait(Kernel):
    def subject(self, arguments: dict[str, Any]) -> object:
        return arguments["request"]


def _wait_kernel(request: Request, send: Array, recv: Array) -> None:
    """Wait for a request. Naming the buffers keeps them alive in a recording until then."""
    request.complete()


_starts = {op: _Start(op) for op in get_args(Op)}
_wait = _Wait(_wait_kernel, writes=["recv"], has_effects=True)
