"""Costs as tables."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from deuteron.engine.memory import in_units
from deuteron.tables import Table, in_seconds, times

if TYPE_CHECKING:
    from deuteron.explanation.costs import Explanation, LayerCost
    from deuteron.planning.machine import Estimate, Machine

_SPELLED = {  # as a redistribution's moves are
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "alltoall": "all-to-all",
    "reduce_scatter": "reduce-scatter",
}


def of_explanation(plan: Explanation) -> list[Table]:
    heading = (
        f"One step on {plan.batch_size:,} samples, for rank {plan.rank} of a "
        f"{times(plan.grid, 'x')} grid ({plan.dtype}, {plan.backend} backend)"
    )
    layers = "layer", "type", "dims", "input", "output", "Gemm", "flops", "bytes out", "received"
    weights = [
        [w.name, times(w.dims), w.layout, _bytes(w.bytes), _bytes(w.state_bytes)]
        for layer in plan.layers
        for w in layer.weights
    ]
    transfers = "layer", "phase", "step", "among", "ranks", "times", "sent", "received", "layouts"
    fusions = [fusion.split(": ", 1) for layer in plan.layers for fusion in layer.fusions]
    memory = ", ".join(
        f"{in_units(nbytes)} {name.replace('_', ' ')}"
        for name, nbytes in plan.memory._asdict().items()
    )
    tables = [
        Table(heading, layers, [_layer_row(layer) for layer in plan.layers]),
        Table("Weights", ("name", "dims", "layout", "bytes", "optimizer state"), weights),
        Table("Redistributions and collectives", transfers, _transfer_rows(plan.layers)),
        Table("Fused into one loop", ("phase", "layers"), fusions),
    ]
    totals = [
        f"Work: {_metric(plan.flops, 'flop')} in {plan.kernels:,} kernels",
        f"Messages: {len(plan.events):,} collective(s), which send {in_units(plan.bytes_sent)} "
        f"and receive {in_units(plan.bytes_received)}",
        f"Memory: {in_units(plan.memory.total)} ({memory})",
    ]
    chosen = plan.plan.tables() if plan.plan else []
    return [*chosen, *(table for table in tables if table.rows), Table("\n".join(totals))]


def of_estimates(machine: Machine, estimates: Sequence[Estimate]) -> Table:
    rates = [
        f"latency {in_seconds(machine.latency)}",
        f"bandwidth {_metric(machine.bandwidth, 'B/s')}",
        _metric(machine.flop_rate, "flop/s"),
    ]
    if machine.memory_bandwidth < math.inf:
        rates.append(f"memory {_metric(machine.memory_bandwidth, 'B/s')}")
    rows = [
        [f"{e.ranks:,}", times(e.grid, "x")]
        + [in_seconds(time) for time in (e.compute, e.communication, e.seconds)]
        + [f"{estimates[0].seconds / e.seconds:.2f}" if e.seconds else "", in_units(e.memory)]
        for e in estimates
    ]
    header = "ranks", "grid", "compute", "messages", "step", "speed-up", "memory per rank"
    return Table(f"An estimate, not a measurement. Per rank: {', '.join(rates)}", header, rows)


def _layer_row(layer: LayerCost) -> list[str]:
    return [
        layer.name,
        layer.type,
        _distinct(map(times, layer.dims)),
        _distinct(layer.input_layouts),
        _distinct(layer.output_layouts),
        layer.gemm_variant,
        _metric(layer.flops, "") if layer.flops else "",
        _bytes(layer.output_bytes),
        _bytes(sum(event.bytes_received for event in layer.events)),
    ]


def _transfer_rows(layers: Sequence[LayerCost]) -> list[list[str]]:
    """List the transfers. Those that are alike share a row, whose bytes are their sum."""
    counts = Counter(
        (layer.name, t.phase, t.move, t.source, t.target, t.event)
        for layer in layers
        for t in layer.transfers
    )
    rows = []
    for (name, phase, move, source, target, event), count in counts.items():
        layouts = f"{source} → {target}" if move else ""
        if event is None:
            rows.append([name, phase, move, "", "", str(count), "", "", layouts])
            continue
        traffic = (in_units(count * n) for n in (event.bytes_sent, event.bytes_received))
        step = move or _SPELLED.get(event.op, event.op), event.comm, f"{event.size:,}"
        rows.append([event.label or name, phase, *step, str(count), *traffic, layouts])
    return rows


def _distinct(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _bytes(nbytes: int) -> str:
    return in_units(nbytes) if nbytes else ""


def _metric(value: float, unit: str) -> str:
    power = int(min(math.log10(max(value, 1)), 18)) // 3
    scaled = f"{value / 1000**power:.1f} {'kMGTPE'[power - 1]}" if power else f"{value:.3g} "
    return f"{scaled}{unit}".strip()
