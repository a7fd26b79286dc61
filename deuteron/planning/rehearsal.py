"""Recording a step without its memory or its peers, and playing it through by the cost model."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import dnnlib
from deuteron.engine.buckets import Buckets
from deuteron.engine.memory import stored_bytes
from deuteron.engine.network import Arrangement, Network
from deuteron.engine.recorded import RecordedStep
from deuteron.engine.session import Session
from deuteron.engine.step import Hooks, StepKind
from deuteron.optimizers import Optimizer
from deuteron.planning.machine import Machine
from deuteron.planning.work import Work, work_of
from distmat import Communicator, Grid
from distmat.comm import window
from distmat.comm.world import planned_world
from dnnlib import Backend
from dnnlib.core.memory import without_collection
from dnnlib.core.placeholder import Array
from dnnlib.recording.tape import Recording

_ELSEWHERE = np.empty(0, np.uint8)
_AROUND_A_STEP = 150  # Python's work outside the recording, in calls' overheads


class Forecast(NamedTuple):
    """A step's seconds on its slowest rank, and the bytes of a rank and of the fullest node."""

    compute: float
    communication: float
    memory: int
    node_memory: int

    @property
    def seconds(self) -> float:
        return self.compute + self.communication


@dataclass
class Rehearsal:
    """A model with all its settings, but for the grid and the arrangement."""

    build: Callable[[Grid, Arrangement], Network]
    batch_size: int
    micro_batch_size: int | None
    optimizer: Optimizer | None
    dtype: str
    backend: Backend
    hooks: Hooks

    def session(self, grid: Grid, arrangement: Arrangement, ranks_per_node: int = 1) -> Session:
        """Make a session whose weights and optimizer state are placeholders."""
        network = self.build(grid, arrangement)
        with Recording():
            buckets = Buckets(network)
            buckets.find_memory(self.backend.device, None, partial(planned_window, ranks_per_node))
            sizes = self.batch_size, 0, self.backend, self.micro_batch_size
            session = Session(network, buckets, *sizes)
            session.set_optimizer(self.optimizer)
        session.set_hooks(self.hooks)
        for weights, state in session.state.weights.items():
            for matrix in (weights.values, *state.parts.values()):
                outlive_the_step(matrix.local)
        return session

    def forecast(
        self,
        grid: Grid,
        arrangement: Arrangement,
        machine: Machine,
        kinds: Callable[[Session], Sequence[StepKind]],
    ) -> Forecast:
        """Record these steps for one rank of each sub-grid, and add up their times."""
        with without_collection():
            own = self.session(grid, arrangement, machine.ranks_per_node)
            firsts = sorted({0, *(sub.ranks[0] for sub in own.network.grids)})
            works: dict[int, list[Work]] = defaultdict(list)
            memory = np.zeros(grid.size, np.int64)
            for rank in firsts if len(firsts) > 1 else [grid.rank]:
                seen = Grid(planned_world(grid.size, rank), grid.height, grid.order)
                is_own = rank == grid.rank
                session = own if is_own else self.session(seen, arrangement, machine.ranks_per_node)
                steps = [RecordedStep(session.machinery, kind) for kind in kinds(session)]
                for step in steps:
                    fed = ((4 * step.fed_bytes, np.inf),)  # checked, converted and copied
                    works[rank] += [Work("load", traffic=fed), *[Work("python")] * _AROUND_A_STEP]
                    works[rank] += work_of(step.plan)
                nbytes = max(step.nbytes for step in steps) + stored_bytes(session)
                memory[rank if len(firsts) > 1 else 0 :] = nbytes
        compute, end = _played(works, machine)
        return Forecast(compute, end - compute, int(memory.max()), fullest_node(memory, machine))


def fullest_node(by_rank: Any, machine: Machine) -> int:
    return int(np.add.reduceat(by_rank, range(0, len(by_rank), machine.ranks_per_node)).max())


def outlive_the_step(array: Array) -> Array:
    """Keep a placeholder out of the arena, as weights are."""
    array.buffer.storage = _ELSEWHERE
    return array


def planned_window(
    ranks_per_node: int, comm: Communicator, common_bytes: int, own_bytes: int
) -> window.Window | None:
    """What `open_window` would give, if each node had that many consecutive ranks."""
    sizes = Counter(member // ranks_per_node for member in comm.members).values()
    if (size := max(sizes)) == 1 or min(sizes) < size or os.environ.get(window.VARIABLE) == "0":
        return None
    first, ranks = comm.rank - comm.rank % size, range(comm.size)
    node, across = (
        comm.subset(ranks[first : first + size]),
        comm.subset(ranks[comm.rank % size :: size]),
    )
    common, own = (
        outlive_the_step(dnnlib.empty((n,), np.uint8)) for n in (common_bytes, own_bytes)
    )
    return window.Window(node, across, common, [own] * size)


def _played(works: dict[int, list[Work]], machine: Machine) -> tuple[float, float]:
    """Run each rank's clock through its work. Return the most computing, and the latest end.

    A message moves only while it is awaited, and not before the last of its ranks has started it.
    """
    starts: dict[Any, list[float]] = defaultdict(list)
    computing, ends = dict.fromkeys(works, 0.0), dict.fromkeys(works, 0.0)

    def play(rank: int) -> Iterator[bool]:
        """Yield whenever it must wait for another rank."""
        clock, unmet, entered, keys = 0.0, 0.0, Counter[Any](), {}
        for work in works[rank]:
            if work.message:
                entered[members := work.message.collective.comm.members] += 1
                keys[id(work.message)] = key = members, entered[members]
                clock, unmet = clock + machine.skew * unmet, 0.0
                starts[key].append(clock)
            if work.awaits:
                key = keys[id(work.awaits)]
                while len(starts[key]) < sum(other in key[0] for other in works):
                    yield True
                clock = max(clock, *starts[key]) + machine.message_seconds(work.awaits)
            elif not work.message:
                seconds = machine.kernel_seconds(work)
                clock, unmet = clock + seconds, unmet + seconds
                computing[rank] += seconds
        ends[rank] = clock

    players = list(map(play, works))
    while players:
        players = [player for player in players if next(player, False)]
    return max(computing.values()), max(ends.values())
