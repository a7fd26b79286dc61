"""Carrying out a route on local arrays: pack, one collective, unpack."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import dnnlib
from distmat.array import DistArray
from distmat.comm import collective
from distmat.comm.communicator import OUTSIDE, Communicator, Request
from distmat.layout.layout import NO_ENTRIES, Box, Layout, box_shape, common, locate_range
from distmat.layout.planner import Move, plan
from distmat.transfer.parts import Parts
from dnnlib.core.placeholder import Array
from dnnlib.kernels.maps import copy_pieces
from dnnlib.recording.tape import remark

Steps: TypeAlias = Iterator[Request]
"""Work that pauses after starting each collective, and goes on once that has been waited for."""


class Schedule(NamedTuple):
    """The slices of the local arrays that go to and come from each rank of a move's group."""

    group: tuple[int, ...]
    outgoing: Parts
    incoming: Parts


def transfer(
    comm: Communicator,
    shape: tuple[int, ...],
    layouts: tuple[Layout, Layout],
    source: Array,
    target: Array,
    wait: bool,
) -> Steps:
    """Move an array of global `shape` between two layouts on the ranks of `comm`."""
    moves = plan(*layouts)
    if 0 in shape or comm.rank == OUTSIDE:
        return
    if not moves:
        dnnlib.copy(source, target)
    for move in moves:
        local_shape = box_shape(move.target.stored(shape, comm.rank))
        result = target if move is moves[-1] else dnnlib.empty(local_shape, source.dtype)
        if move.is_general or move.source.participates(comm.rank):
            schedule = _schedule(move, shape, comm.rank)
            group = comm.subset(schedule.group, move.comm_name)
            remark(move)
            yield from _carry_out(move, group, schedule, source, result, wait)
        source = result


def start_adding(source: DistArray, target: DistArray, with_own: bool = True) -> Callable[[], None]:
    """The adjoint of a tensor's halo exchange: what each rank stores of `source` goes to its owner.

    The result waits, and adds what has come to the entries that this rank owns of `target`.
    """
    # Tensors are row-major, and messages are packed by columns.
    comm, layout, terms = source.grid.comm, source.layout.T, source.local.T
    (move,) = plan(layout.bare, layout) or [Move("halo exchange", layout, layout)]
    schedule = _schedule(move, source.shape[::-1], comm.rank)
    group = comm.subset(schedule.group, move.comm_name)
    remark(Move(move.kind, move.target, move.source, move.dims))
    me, (_, outgoing, incoming), totals = group.rank, schedule, target.interior.T
    own = [(incoming.view(terms, me), outgoing.view(totals, me))] if with_own else []
    pieces = incoming.views(terms, me)
    places = [
        outgoing.view(totals, peer) for peer in range(group.size) if peer != me
    ]  # may overlap
    buffer = dnnlib.empty([sum(_sizes(places))], source.dtype)
    request = group.alltoall(_pack(pieces), buffer, incoming.sizes(me), outgoing.sizes(me), False)

    def finish() -> None:
        request.wait()
        for term, total in (*own, *zip(_slots(buffer, places), places, strict=True)):
            if total.size:
                dnnlib.entrywise(lambda a, b: a + b, total, term, out=total)

    return finish


@lru_cache(maxsize=4096)
def _schedule(move: Move, shape: tuple[int, ...], me: int) -> Schedule:
    source, target = move.source, move.target
    group = source.mesh.group(me, move.dims)
    # Of several replicas, the one that matches the receiver's position sends.
    replica = source.mesh.indices(source.redundant_dims)
    peers = [peer for peer in group if replica[peer] == replica[me]]

    def shared(mine: Box, theirs: list[list[range]], local: Box) -> list[tuple[slice, ...]]:
        columns = [
            [locate_range(common(own, other), whole) for other in others]
            for own, others, whole in zip(mine, theirs, local, strict=True)
        ]
        found = dict(zip(peers, zip(*columns, strict=True), strict=True))
        return [found.get(peer, (NO_ENTRIES,) * len(shape)) for peer in group]

    held, wanted = source.stored(shape, me), target.stored(shape, me)
    outgoing = shared(source.owned(shape, me), target.along_axes(shape, peers, True), held)
    incoming = shared(wanted, source.along_axes(shape, peers, False), wanted)
    return Schedule(group, Parts(outgoing), Parts(incoming))


def _carry_out(
    move: Move, comm: Communicator, schedule: Schedule, source: Array, target: Array, wait: bool
) -> Steps:
    if move.kind == "filter":  # the adjoint of an all-gather of replicas: keep a part
        if target.size:
            dnnlib.copy(schedule.outgoing.view(source, 0), schedule.incoming.view(target, 0))
        return
    if move.kind in ("all-to-all", "halo exchange"):
        yield from all_to_all(comm, schedule, source, target, wait)
        return
    pieces = schedule.outgoing.views(source) if move.kind == "reduce-scatter" else [source]
    places = schedule.incoming.views(target) if move.kind == "all-gather" else [target]
    inbox = _Inbox(places, source)
    match move.kind:
        case "all-gather":
            yield comm.allgather(_pack(pieces), inbox.buffer, schedule.incoming.sizes(), wait)
        case "reduce-scatter":
            yield comm.reduce_scatter(_pack(pieces), inbox.buffer, schedule.outgoing.sizes(), wait)
        case "all-reduce":
            yield comm.allreduce(_pack(pieces), inbox.buffer, wait=wait)
        case "permute":  # the two layouts have the same shards, on other ranks
            have, want = (_shards(layout, schedule.group) for layout in (move.source, move.target))
            to, origin = want.index(have[comm.rank]), have.index(want[comm.rank])
            yield comm.sendrecv(_pack(pieces), to, inbox.buffer, origin, wait)
    inbox.unpack()


def all_to_all(
    comm: Communicator, schedule: Schedule, source: Array, target: Array, wait: bool
) -> Steps:
    """Exchange the slices of a schedule."""
    me, (_, outgoing, incoming) = comm.rank, schedule
    pieces, places = outgoing.views(source, me), incoming.views(target, me)
    # What stays on this rank goes straight to its place, in one pass with the pieces around it.
    kept, home = outgoing.view(source, me), incoming.view(target, me)
    own = [(kept, home)] if kept.size else []
    early, late = (own, []) if kept.strides[0] > source.strides[0] else ([], own)
    inbox = _Inbox(places, source)
    yield comm.alltoall(
        _pack(pieces, *early), inbox.buffer, outgoing.sizes(me), incoming.sizes(me), wait
    )
    inbox.unpack(*late)


@lru_cache(maxsize=1024)
def _shards(layout: Layout, group: tuple[int, ...]) -> list[Box]:
    """A label for each rank's shard, even an empty one: its part of an array with room for all."""
    return [layout.owned([len(layout.mesh.ranks)] * len(layout.axes), rank) for rank in group]


def _sizes(pieces: Sequence[Array]) -> list[int]:
    return [piece.size for piece in pieces]


def _slots(buffer: Array, pieces: Sequence[Array]) -> list[Array]:
    """Cut a flat buffer into consecutive views with the shapes of `pieces`."""
    flat = collective.pieces(buffer, _sizes(pieces))
    return [slot.reshape(piece.shape, order="F") for slot, piece in zip(flat, pieces, strict=True)]


def _pack(pieces: Sequence[Array], *also: tuple[Array, Array]) -> Array:
    """The pieces end to end, each column-major. One that is so already is not copied."""
    filled = [piece for piece in pieces if piece.size]
    if len(filled) == 1 and filled[0].flags.f_contiguous:
        copy_pieces(also)
        return filled[0].T
    buffer = dnnlib.empty([sum(_sizes(filled))], pieces[0].dtype)
    copy_pieces([*zip(filled, _slots(buffer, filled), strict=True), *also])
    return buffer


class _Inbox:
    """A receive buffer for the views `places`: the place itself, if it is one and contiguous."""

    def __init__(self, places: Sequence[Array], like: Array) -> None:
        filled = [place for place in places if place.size]
        if len(filled) == 1 and filled[0].flags.f_contiguous and filled[0].dtype == like.dtype:
            self.buffer, self._copies = filled[0].T, []
        else:
            self.buffer = dnnlib.empty([sum(_sizes(filled))], like.dtype)
            self._copies = list(zip(_slots(self.buffer, filled), filled, strict=True))

    def unpack(self, *also: tuple[Array, Array]) -> None:
        copy_pieces([*self._copies, *also])
