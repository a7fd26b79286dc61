"""Where the time of real steps went: a timeline in Chrome's trace format, and its sums.

A rank in a collective is *waiting* until the last member has started that collective. The rest of
its time there counts as the message's own. A wait for another sub-grid is a *bubble*.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from deuteron.engine.phases import COMPILING, LOADING, phase_of
from deuteron.tables import Table, in_seconds
from distmat.comm.communicator import Message, Request
from distmat.transfer.between import BETWEEN
from dnnlib.core.profiling import Span

_KINDS = {
    "kernel": "kernels",
    "collective": "messages",
    "waiting": "waiting for other ranks",
    "bubble": "bubbles: waiting for another sub-grid",
    "input": "loading the batch",
    "compiling": "compiling",
}
_OF_LAYERS = "kernel", "collective", "waiting"
_MOST_LISTED = 10


class TimedStep(NamedTuple):
    number: int
    start: float
    stop: float
    spans: list[Span]


class Slice(NamedTuple):
    """A bar of the timeline. Steps hold layers, which hold the `_KINDS`."""

    kind: str
    name: str
    start: float
    stop: float
    layer: str = ""
    details: dict[str, Any] | None = None
    collective: str = ""  # the same on all of its members


def slices_of(steps: Sequence[TimedStep], origin: float) -> list[Slice]:
    """List one rank's slices, each before those that it holds."""
    slices, entered = [], Counter[tuple[int, ...]]()
    posted: dict[Request | None, tuple[dict[str, Any], str]] = {}

    def leaf(span: Span) -> Slice:
        name, layer = span.path[-1], _layer(span)
        if isinstance(span.subject, Message):
            event, collective, request = span.subject
            entered[members := collective.comm.members] += 1
            posted[request] = vars(event), f"{hash(members)} {entered[members]}"
            return Slice("collective", name, span.start, span.stop, layer, *posted[request])
        if isinstance(span.subject, Request) and span.subject in posted:
            name = f"finish {posted[span.subject][0]['op']}"
            return Slice("collective", name, span.start, span.stop, layer, *posted[span.subject])
        if COMPILING in span.path:
            return Slice("compiling", name, span.start, span.stop)
        kind = "input" if LOADING in span.path else "kernel"
        return Slice(kind, name, span.start, span.stop, layer)

    for step in steps:
        slices.append(Slice("step", f"step {step.number}", step.start, step.stop))
        for name, spans in itertools.groupby(_innermost(step.spans), _layer_and_phase):
            leaves = list(map(leaf, spans))
            if name:
                slices.append(Slice("layer", name, leaves[0].start, leaves[-1].stop))
            slices += leaves
    return [x._replace(start=x.start - origin, stop=x.stop - origin) for x in slices]


def _innermost(spans: Sequence[Span]) -> Iterator[Span]:
    """Yield the spans that hold no others. A region's comes right after all that it held."""
    for before, span in itertools.pairwise([None, *spans]):
        if span and not (before and span.start <= before.start):
            yield span


def _layer(span: Span) -> str:
    return span.path[0] if len(span.path) > 1 and span.path[0] not in (LOADING, COMPILING) else ""


def _layer_and_phase(span: Span) -> str:
    return f"{_layer(span)} {phase_of(span.path)}" if _layer(span) else ""


def add_waiting(ranks: Sequence[list[Slice]]) -> None:
    """Put a slice for the wait into each collective that a rank was in before the last one came."""
    last_start: dict[str, float] = {}
    for slices in ranks:
        starts = {x.collective: x.start for x in reversed(slices) if x.collective}
        last_start |= {key: max(start, last_start.get(key, start)) for key, start in starts.items()}
    for slices in ranks:
        last_part = {x.collective: x for x in slices if x.collective}  # posting does not wait
        slices += [
            Slice(kind, kind, x.start, min(x.stop, last_start[key]), x.layer)
            for key, x in last_part.items()
            if x.start < last_start[key]
            for kind in ["bubble" if x.details and x.details["comm"] == BETWEEN else "waiting"]
        ]


def as_trace(ranks: Sequence[Sequence[Slice]]) -> dict[str, Any]:
    """Make a Chrome trace, with a thread for each rank. Times are whole ns, so that slices nest."""
    first = min((x.start for slices in ranks for x in slices), default=0.0)
    # Perfetto writes a number behind each name, and takes thread 0 for the process itself.
    job: dict[str, Any] = {"pid": len(ranks) + 1}
    events = [{"ph": "M", "name": "process_name", "args": {"name": "job"}} | job]
    for rank, slices in enumerate(ranks):
        place, name = job | {"tid": rank + 1}, f"rank {rank}, track"
        events.append({"ph": "M", "name": "thread_name", "args": {"name": name}} | place)
        for x in slices:
            start, stop = (round((moment - first) * 1e9) for moment in (x.start, x.stop))
            times = {"ts": start / 1e3, "dur": (stop - start) / 1e3}
            details = {"args": x.details} if x.details else {}
            events.append({"ph": "X", "name": x.name, "cat": x.kind, **times, **place, **details})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def summary(ranks: Sequence[Sequence[Slice]]) -> list[Table]:
    """Tabulate where the time went, as means over the steps and the ranks."""
    count = sum(x.kind == "step" for slices in ranks for x in slices)
    if not count:
        return [Table("No training step ran, so the timeline is empty.")]
    totals: dict[str, float] = defaultdict(float)
    by_layer: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for x in itertools.chain(*ranks):
        for sums in (totals, by_layer[x.layer]):
            sums[x.kind] += (x.stop - x.start) / count
            if x.kind in ("waiting", "bubble"):
                sums["collective"] -= (x.stop - x.start) / count
    step, parts = totals["step"], {name: totals[kind] for kind, name in _KINDS.items()}
    parts["Python"] = step - sum(parts.values())
    overall = [
        [name, in_seconds(seconds), f"{seconds / step:.0%}"]
        for name, seconds in parts.items()
        if seconds or name not in (_KINDS["compiling"], _KINDS["bubble"])
    ]
    layers = [(sum(sums.values()), name, sums) for name, sums in by_layer.items() if name]
    slowest = [
        [name, *(in_seconds(sums[kind]) for kind in _OF_LAYERS), f"{seconds / step:.0%}"]
        for seconds, name, sums in sorted(layers, key=lambda row: -row[0])[:_MOST_LISTED]
    ]
    title = f"A step takes {in_seconds(step)}, as the mean of {count // len(ranks)} on each rank"
    header = "layer or weights", "kernels", "messages", "waiting", "share"
    return [Table(title, ("part", "time", "share"), overall), Table("The slowest", header, slowest)]
