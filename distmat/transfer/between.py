"""A move between two grids of one job (Elemental's `TranslateBetweenGrids`).

It is one sparse all-to-all among the ranks of either grid. Where the two have the same size and
layout, each rank has a single partner.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import dnnlib
from distmat.comm.communicator import OUTSIDE
from distmat.comm.grid import Grid
from distmat.layout.layout import NO_ENTRIES, Box, Layout, box_size, intersect, locate
from distmat.transfer.moves import Schedule, Steps, all_to_all, transfer
from distmat.transfer.parts import Parts
from dnnlib.core.placeholder import Array

BETWEEN = "sub-grids"
"""The name of such a move's communicator."""


def transfer_between(
    grids: tuple[Grid, Grid],
    shape: tuple[int, ...],
    layouts: tuple[Layout, Layout],
    source: Array,
    target: Array,
    wait: bool,
) -> Steps:
    """Move an array of global `shape` from its layout on one grid to its layout on another."""
    (origin, goal), (old, new), comm = grids, layouts, grids[0].whole.comm
    if old.partial:
        terms, source = source, dnnlib.empty(source.shape, source.dtype)
        old = replace(old, partial=())
        yield from transfer(origin.comm, shape, (layouts[0], old), terms, source, wait=True)
    if 0 not in shape and (origin.in_grid or goal.in_grid):
        schedule = _schedule(old, origin.ranks, new, goal.ranks, shape, comm.rank)
        yield from all_to_all(comm.subset(schedule.group, BETWEEN), schedule, source, target, wait)


@lru_cache(maxsize=4096)
def _schedule(
    source: Layout,
    senders: tuple[int, ...],
    target: Layout,
    receivers: tuple[int, ...],
    shape: tuple[int, ...],
    me: int,
) -> Schedule:
    sender, receiver = ({rank: k for k, rank in enumerate(side)} for side in (senders, receivers))
    replica = source.mesh.indices(source.redundant_dims)
    replicas = source.mesh.size(source.redundant_dims)

    def shared(p: int, q: int, local: Box) -> tuple[slice, ...]:
        """Find what p sends to q. The receivers take turns at the replicas, unless they are one."""
        if p in sender and q in receiver:
            chosen = replica[sender[q]] if q in sender else receiver[q] % replicas
            part = intersect(source.owned(shape, sender[p]), target.stored(shape, receiver[q]))
            if replica[sender[p]] == chosen and box_size(part):
                return locate(part, local)
        return (NO_ENTRIES,) * len(shape)

    group = tuple(sorted({*senders, *receivers}))
    held = source.stored(shape, sender.get(me, OUTSIDE))
    wanted = target.stored(shape, receiver.get(me, OUTSIDE))
    outgoing = [shared(me, peer, held) for peer in group]
    return Schedule(group, Parts(outgoing), Parts([shared(peer, me, wanted) for peer in group]))
