"""A description of one collective, and what a transport must do with it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

from dnnlib.core.backend import Task
from dnnlib.core.placeholder import Array
from dnnlib.kernels.maps import Reduction
from dnnlib.recording.tape import current_label

if TYPE_CHECKING:
    from distmat.comm.communicator import Communicator

Op: TypeAlias = Literal[
    "allreduce", "allgather", "alltoall", "reduce_scatter", "broadcast", "sendrecv", "barrier"
]


@dataclass(frozen=True)
class Collective:
    """One rank's part in a collective. Counts are entries per member, in rank order."""

    op: Op
    comm: Communicator
    reduction: Reduction | None = None
    send_counts: tuple[int, ...] = ()
    recv_counts: tuple[int, ...] = ()
    source: int | None = None  # the root of a broadcast, or the sender in a sendrecv
    destination: int | None = None
    label: str = field(default_factory=current_label)  # such as the name of a layer
    in_place: bool = False  # for an all-gather: whether `send` is this rank's piece of `recv`
    window: Binder | None = None  # which then takes the transport's place

    @property
    def partners(self) -> int:
        """The other ranks that this one has data for, or from."""
        if self.op != "alltoall":
            return 1 if self.op == "sendrecv" else self.comm.size - 1
        counts = enumerate(zip(self.send_counts, self.recv_counts, strict=True))
        return sum(any(pair) for peer, pair in counts if peer != self.comm.rank)

    def traffic(self, send: Array, recv: Array) -> tuple[int, int]:
        """Count the bytes that a bandwidth-optimal algorithm sends to and gets from other ranks."""
        me, others, width = self.comm.rank, self.comm.size - 1, recv.dtype.itemsize
        match self.op:
            case "allreduce":  # a reduce-scatter, then an all-gather
                return (2 * others * recv.nbytes // self.comm.size,) * 2
            case "allgather":
                return others * send.nbytes, recv.nbytes - send.nbytes
            case "reduce_scatter":
                return send.nbytes - recv.nbytes, others * recv.nbytes
            case "alltoall":
                own = self.send_counts[me] * width
                return send.nbytes - own, recv.nbytes - own
            case "broadcast":
                return (others * send.nbytes, 0) if self.source == me else (0, recv.nbytes)
            case _:
                return (0, 0) if self.source == me else (send.nbytes, recv.nbytes)


def pieces(buffer: Array, counts: Sequence[int]) -> list[Array]:
    """Cut a flat buffer into consecutive views with these many entries."""
    bounds = [0, *itertools.accumulate(counts)]
    return [buffer[start:stop] for start, stop in itertools.pairwise(bounds)]


def gathering_pairs(c: Collective, send: Array, recv: Array) -> tuple[list[Array], list[Array]]:
    """An all-gather as what goes to each member, and the place for what comes from it."""
    outgoing, incoming = [send] * c.comm.size, pieces(recv, c.recv_counts)
    if c.in_place:
        outgoing[c.comm.rank] = incoming[c.comm.rank] = send[:0]
    return outgoing, incoming


class Binding(NamedTuple):
    """A collective tied to its buffers. `start` returns the function that waits for it."""

    run: Task
    start: Callable[[], Task]


class Binder(Protocol):
    def bind(self, collective: Collective, send: Array, recv: Array) -> Binding:
        """Prepare `collective` on flat buffers. `send` is `recv` for one that works in place."""


class Transport(Binder, Protocol):
    def allgather_object(self, comm: Communicator, value: Any) -> list[Any]:
        """Return every member's value, in rank order."""


class NullTransport:
    """The transport of ranks that exist only in a plan. It records collectives, and runs none."""

    def bind(self, collective: Collective, send: Array, recv: Array) -> Binding:
        return Binding(self._refuse, self._refuse)

    def allgather_object(self, comm: Communicator, value: Any) -> list[Any]:
        return list(self._refuse())

    def _refuse(self) -> Any:
        raise RuntimeError("these ranks are only planned; run under mpiexec or distmat.simulate")
