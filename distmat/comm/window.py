"""Memory that the ranks of a node share, and the collectives that read it where it lies.

Within a node, a reduce-scatter is then a barrier, after which each rank adds up its piece of
everyone's terms, and an all-gather is the barrier alone. Between nodes, the ranks that have the
same place in their nodes exchange only their own pieces.

The memory is an anonymous file, which the system frees with the last process that maps it. So a
killed rank leaves nothing behind, and the size of /dev/shm does not matter.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distmat.comm.collective import Binding, Collective, pieces
from distmat.comm.communicator import Communicator
from dnnlib.core.backend import Task
from dnnlib.core.placeholder import Array, address

VARIABLE = "DEUTERON_SHARED_MEMORY"


@dataclass(eq=False)
class Window:
    """Bytes that all ranks of a node can read: some that they have in `common`, and some of each.

    Pass it to `reduce_scatter` with a `send` that lies at the same place of every rank's `own`, or
    to `allgather_in_place` with an array that is the same memory on all of the node. Others may
    still be reading those after the call, so write them again only after a further collective.
    """

    node: Communicator
    across: Communicator  # the ranks that have this one's place in their nodes
    common: Array
    each: Sequence[Array]
    _is_fenced: bool = True  # whether a barrier has come since the last collective was started

    @property
    def own(self) -> Array:
        return self.each[self.node.rank]

    def bind(self, collective: Collective, send: Array, recv: Array) -> Binding:
        fence = self._fence(collective.label)
        if collective.op == "reduce_scatter":
            return _then(fence, self._summing(collective, send, recv))
        if self.across.size == 1:
            return fence
        places = self._ours(collective, recv, collective.recv_counts)
        counts, arrived = _sizes(places), np.empty(sum(_sizes(places)), recv.dtype)

        def publish() -> None:
            for piece, place in zip(pieces(arrived, counts), places, strict=True):
                place[...] = piece
            fence.run()

        gather = Collective("allgather", self.across, recv_counts=counts, label=collective.label)
        return _then(self.across.transport.bind(gather, send, arrived), publish)

    def _fence(self, label: str) -> Binding:
        """Wait for what the others wrote before their start. One barrier serves all under way."""
        nothing, collective = np.empty(0, np.uint8), Collective("barrier", self.node, label=label)
        barrier = self.node.transport.bind(collective, nothing, nothing).run

        def start() -> Task:
            self._is_fenced = False
            return wait

        def wait() -> None:
            if not self._is_fenced:
                barrier()
                self._is_fenced = True

        return Binding(lambda: start()(), start)

    def _summing(self, c: Collective, send: Array, recv: Array) -> Task:
        """Add the node's terms in rank order, and then the nodes' sums."""
        start = address(send) - address(self.own)
        terms = [part[start : start + send.nbytes].view(send.dtype) for part in self.each]
        by_piece = list(zip(*(self._ours(c, term, c.send_counts) for term in terms), strict=True))
        counts, sums, between_nodes = _sizes([first for first, *_ in by_piece]), recv, None
        if self.across.size > 1:
            scatter = Collective("reduce_scatter", self.across, "sum", counts, label=c.label)
            sums = np.empty(sum(counts), recv.dtype)
            between_nodes = self.across.transport.bind(scatter, sums, recv)
        work = list(zip(pieces(sums, counts), by_piece, strict=True))

        @np.errstate(all="ignore")
        def add() -> None:
            for total, (so_far, *others) in work:
                for term in others:
                    so_far = np.add(so_far, term, out=total)
            if between_nodes is not None:
                between_nodes.run()

        return add

    def _ours(self, c: Collective, array: Array, counts: Sequence[int]) -> list[Array]:
        """The pieces that this rank looks after on its node: those of the ranks `across`."""
        by_member = dict(zip(c.comm.members, pieces(array, counts), strict=True))
        return [by_member[member] for member in self.across.members]


def open_window(comm: Communicator, common_bytes: int, own_bytes: int) -> Window | None:
    """Share memory on each node. All ranks must call this, and all get None if any one cannot.

    That is so unless every node has as many ranks, and more than one.
    """
    wanted = os.environ.get(VARIABLE, "1") != "0" and hasattr(os, "memfd_create")
    by_node = defaultdict(list)
    for rank, name in enumerate(comm.allgather_object(wanted and node_name(comm))):
        by_node[name].append(rank)
    sizes = set(map(len, by_node.values()))
    if False in by_node or len(sizes) > 1 or sizes == {1}:
        return None
    node = comm.subset(next(ranks for ranks in by_node.values() if comm.rank in ranks), "node")
    across = comm.subset([ranks[node.rank] for ranks in by_node.values()], "nodes")
    counts = [-(-n // mmap.PAGESIZE) * mmap.PAGESIZE for n in (common_bytes, own_bytes)]
    counts += counts[1:] * (node.size - 1)
    with contextlib.ExitStack() as files:
        offer = node.allgather_object(None if node.rank else _attempt(_create, files, sum(counts)))
        memory = offer[0] and _attempt(_map, *offer[0])
        if not all(comm.allgather_object(memory is not None)):
            return None
    common, *each = pieces(memory, counts)
    return Window(node, across, common, each)


def node_name(comm: Communicator) -> str:
    return socket.gethostname()


def _create(files: contextlib.ExitStack, nbytes: int) -> tuple[str, str]:
    descriptor = os.memfd_create(name := f"deuteron-{secrets.token_hex(8)}")
    files.callback(os.close, descriptor)
    os.ftruncate(descriptor, nbytes)
    return f"/proc/{os.getpid()}/fd/{descriptor}", name


def _map(path: str, name: str) -> Array | None:
    if name not in os.readlink(path):  # in a container of its own, that number is another process
        return None
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.suppress(OSError, OverflowError):
        return function(*arguments)
    return None


def _then(first: Binding, second: Task) -> Binding:
    def finish(wait: Task) -> None:
        wait()
        second()

    def start() -> Task:
        wait = first.start()
        return lambda: finish(wait)

    return Binding(lambda: finish(first.run), start)


def _sizes(arrays: Sequence[Array]) -> tuple[int, ...]:
    return tuple(array.size for array in arrays)
