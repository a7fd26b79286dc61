"""Watching the messages that pass through the door."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Event:
    """One collective as this rank saw it. `comm` is a name such as "MC", of `size` ranks."""

    op: str
    comm: str
    size: int
    bytes_sent: int
    bytes_received: int
    label: str = ""


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)

    @property
    def bytes_sent(self) -> int:
        return sum(event.bytes_sent for event in self.events)

    @property
    def bytes_received(self) -> int:
        return sum(event.bytes_received for event in self.events)


active_traces: ContextVar[tuple[Trace, ...]] = ContextVar("traces", default=())


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Collect this rank's collectives. Those of a single rank move nothing, and are left out."""
    started = Trace()
    token = active_traces.set((*active_traces.get(), started))
    try:
        yield started
    finally:
        active_traces.reset(token)
