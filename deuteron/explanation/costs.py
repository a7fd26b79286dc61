"""One rank's costs in one training step, as plain values."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from deuteron.explanation import tables
from deuteron.planning.machine import Estimate, Machine
from deuteron.planning.plan import Plan
from deuteron.tables import as_html, as_text
from distmat.comm.tracing import Event, Trace
from distmat.layout.blocking import UnfitGrid

RANK_COUNTS = tuple(2**power for power in range(13))


@dataclass
class Transfer:
    """A step of a redistribution, a collective, or as a rule both.

    `move`, `source` and `target` are empty for a bare collective. A filter has no `event`.
    """

    phase: str
    move: str = ""
    source: str = ""
    target: str = ""
    event: Event | None = None
    partners: int = 0  # the ranks that this one exchanges data with


@dataclass
class WeightsCost:
    """A weights object, with this rank's share of its bytes and of its optimizer's."""

    name: str
    dims: tuple[int, ...]
    layout: str
    bytes: int
    state_bytes: int


@dataclass
class LayerCost:
    """A layer, with the weights that it is the first to use. Each of `fusions` is one loop."""

    name: str
    type: str
    dims: list[tuple[int, ...]] = field(default_factory=list)
    input_layouts: list[str] = field(default_factory=list)
    output_layouts: list[str] = field(default_factory=list)
    output_bytes: int = 0
    gemm_variant: str = ""
    flops: int = 0
    weights: list[WeightsCost] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    fusions: list[str] = field(default_factory=list)

    @property
    def events(self) -> list[Event]:
        return [transfer.event for transfer in self.transfers if transfer.event]


class Memory(NamedTuple):
    """A rank's bytes. The `temporaries` (activations, gradients, buffers) share by lifetime."""

    weights: int
    optimizer_state: int
    temporaries: int

    @property
    def total(self) -> int:
        return sum(self)


class Recorded(NamedTuple):
    """What is read off a step's recording."""

    events: list[Event]
    layers: list[LayerCost]
    kernels: int
    memory: Memory


@dataclass(repr=False, eq=False, kw_only=True)
class Explanation:
    """A step's costs, from `Model.explain`. Print it, show it in a notebook, or take `to_json()`.

    `events` are what `distmat.trace()` lists for a real step on this rank, in order. `kernels`
    counts the local calls. `plan` is the one that `parallel` has asked for, if any.
    """

    grid: tuple[int, int]
    rank: int
    batch_size: int
    dtype: str
    backend: str
    plan: Plan | None
    _recorded: Callable[[], Recorded]
    _estimate: Callable[[Machine, int | None], Estimate]

    @property
    def events(self) -> list[Event]:
        return self._recorded().events

    @property
    def layers(self) -> list[LayerCost]:
        return self._recorded().layers

    @property
    def kernels(self) -> int:
        return self._recorded().kernels

    @property
    def memory(self) -> Memory:
        return self._recorded().memory

    @property
    def bytes_sent(self) -> int:
        return Trace(self.events).bytes_sent

    @property
    def bytes_received(self) -> int:
        return Trace(self.events).bytes_received

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Explanation) and self.as_dict() == other.as_dict()

    @property
    def flops(self) -> int:
        return sum(layer.flops for layer in self.layers)

    def estimate(self, machine: Machine) -> Estimate:
        """Estimate the step's time on that machine, by the cost model."""
        return self._estimate(machine, None)

    def scaling(self, machine: Machine, ranks: Iterable[int] = RANK_COUNTS) -> list[Estimate]:
        """Estimate the same mini-batch's step on the default grid of each of these rank counts.

        Counts that a layer's `parallel_strategy` does not divide are left out. A plan is for one
        count, so the others have the layers as they are placed by hand.
        """
        estimates = []
        for count in ranks:
            with contextlib.suppress(UnfitGrid):
                estimates.append(self._estimate(machine, count))
        return estimates

    def as_dict(self) -> dict[str, Any]:
        settings = ("grid", "rank", "batch_size", "dtype", "backend")
        totals = {name: getattr(self, name) for name in ("flops", "bytes_sent", "bytes_received")}
        totals |= {"kernels": self.kernels, "collectives": len(self.events)}
        return {name: getattr(self, name) for name in settings} | {
            "layers": [dataclasses.asdict(layer) for layer in self.layers],
            "totals": totals,
            "memory": self.memory._asdict() | {"total": self.memory.total},
            **({"plan": msgspec.to_builtins(self.plan)} if self.plan else {}),
        }

    def to_json(self) -> str:
        return json.dumps(self.as_dict(), indent=2)

    def __repr__(self) -> str:
        return as_text(tables.of_explanation(self))

    def _repr_html_(self) -> str:
        return as_html(tables.of_explanation(self))
