"""A plan: where each layer runs and what that costs, as plain values that can be saved."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import msgspec

from deuteron.engine.memory import in_units
from deuteron.engine.network import Arrangement, Network, own_options
from deuteron.planning.candidate import Candidate
from deuteron.planning.machine import Machine
from deuteron.planning.rehearsal import Forecast
from deuteron.tables import Table, as_html, as_text, in_seconds, times
from distmat import world
from distmat.io.files import check_suffix, write_on_root
from layers import Layer
from layers.layer import form_name
from layers.naming import blaming

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Number: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class Options(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A layer's placement, under the names of its own options. It has those set by hand too."""

    data_layout: Literal["data_parallel", "model_parallel"] | None = None
    parallel_strategy: dict[str, int] | None = None
    row_parallel: bool | None = None
    shards_weights: bool | None = None
    grid_tag: Number | None = None
    recompute: Number | None = None


@dataclass(frozen=True)
class Choice:
    """One of the user's layers. Its `seconds` and `bytes` are for one rank of those that run it."""

    name: str = field(compare=False)  # since automatic names vary
    type: str
    dims: list[tuple[int, ...]]
    options: Options
    ranks: tuple[int, int] = (0, 0)  # the first and the last
    layout: str = ""
    weights_layouts: list[str] = field(default_factory=list)
    is_recomputed: bool = False
    seconds: float = 0.0
    bytes: int = 0


@dataclass(frozen=True, repr=False)
class Plan:
    """Where each layer runs, from `Model.plan`. Print it, `save` it, or pass it as `parallel`.

    `seconds` is the estimate of a step, and `memory` the bytes of the fullest node.
    """

    grid: tuple[Count, Count]
    stages: Count
    batch_size: Count
    micro_batch_size: Count | None
    trains: bool
    seconds: float
    memory: int
    ranks_per_node: Count
    layers: list[Choice]
    format: Literal[1] = 1

    @classmethod
    def of(
        cls,
        candidate: Candidate,
        forecast: Forecast,
        grid: tuple[int, int],
        batch_size: int,
        machine: Machine,
    ) -> Plan:
        (options, _, size), outline = candidate.arrangement, candidate.outline
        running: dict[int, list[Layer]] = {}  # with the stand-ins that passes have made for it
        for layer in candidate.costs:
            running.setdefault(layer.position, []).append(layer)
        each, choices = math.prod(grid) // candidate.setting.stages, []
        for layer, chosen in zip(outline.network.users_layers, options, strict=True):
            choice = Choice(
                layer.name,
                _type(layer),
                layer.output_dims,
                Options(**{**chosen, **own_options(layer)}),
            )
            if own := running.get(layer.position):
                placed, first = (
                    candidate.costs[own[-1]].placed.layer,
                    each * candidate.stages[own[0]],
                )
                choice = replace(
                    choice,
                    ranks=(layer.grid.ranks[0], layer.grid.ranks[-1])
                    if outline.has_tags
                    else (first, first + each - 1),
                    layout=form_name(placed.output_form(0)),
                    weights_layouts=list(dict.fromkeys(w.dist_name for w in placed.weights)),
                    is_recomputed=own[0] in candidate.blocks,
                    seconds=float(sum(map(candidate.seconds_of, own))),
                    bytes=sum(map(candidate.bytes_of, own)),
                )
            choices.append(choice)
        costs = (
            float(forecast.seconds),
            forecast.node_memory,
            min(machine.ranks_per_node, math.prod(grid)),
        )
        return cls(
            grid,
            outline.network.num_subgrids or candidate.setting.stages,
            batch_size,
            size,
            outline.backward,
            *costs,
            choices,
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read what `save` has written."""
        with blaming(f"the plan {path}"):
            try:
                text = Path(path).expanduser().read_text("utf-8-sig")
                return msgspec.json.decode(text, type=cls)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise ValueError(f"it is not what model.plan.save writes: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. In a job, all ranks must call this."""
        check_suffix(Path(path), ".json")
        text = msgspec.json.format(msgspec.json.encode(self)) + b"\n"
        write_on_root(world(), Path(path).expanduser(), lambda file: file.write_bytes(text))

    @property
    def ranks(self) -> int:
        return math.prod(self.grid)

    @property
    def arrangement(self) -> Arrangement:
        options = [msgspec.to_builtins(choice.options) for choice in self.layers]
        return Arrangement(options, self.stages if self.stages > 1 else None, self.micro_batch_size)

    def require_fit(self, network: Network, ranks: int) -> None:
        """Raise unless the plan is for this graph, and for so many ranks."""
        remedy = 'pass parallel="auto" for a new one'
        if ranks != self.ranks:
            raise ValueError(f"the plan is for {self.ranks:,} rank(s), not {ranks:,}; {remedy}")
        for layer, choice in zip(network.users_layers, self.layers, strict=False):
            if (_type(layer), layer.output_dims) != (choice.type, choice.dims):
                raise ValueError(
                    f"the plan is for another model: in place of the {layer.label}, it has a "
                    f"{choice.type!r:.40} of {', '.join(map(times, choice.dims))}; {remedy}"
                )
            for name, value in own_options(layer).items():
                if value != getattr(choice.options, name):
                    raise ValueError(
                        f"the {layer.label} has {name}={value!r}, which the plan was not made for; "
                        f"leave that out, or {remedy}"
                    )
            if choice.options.row_parallel is not None and "row_parallel" not in layer.arguments:
                raise ValueError(f"the plan gives the {layer.label} a row_parallel; remove that")
        if (count := len(network.users_layers)) != len(self.layers):
            raise ValueError(f"the plan has {len(self.layers)} layers, the model {count}; {remedy}")

    def tables(self) -> list[Table]:
        turns = -(-self.batch_size // (self.micro_batch_size or self.batch_size))
        title = (
            f"A plan for {'training' if self.trains else 'prediction'} on a {times(self.grid, 'x')}"
            f" grid, with {self.batch_size:,} sample(s) in {turns:,} micro-batch(es)"
        )
        header = "layer", "type", "ranks", "layout", "weights", "recomputed", "time", "memory"
        rows = [
            [
                x.name,
                x.type,
                "-".join(map(str, dict.fromkeys(x.ranks))),
                x.layout,
                ", ".join(x.weights_layouts),
                "yes" * x.is_recomputed,
                in_seconds(x.seconds) if x.seconds else "",
                in_units(x.bytes) if x.bytes else "",
            ]
            for x in self.layers
            if x.layout
        ]
        total = (
            f"A step is estimated at {in_seconds(self.seconds)}, and needs {in_units(self.memory)}"
            f" on a node with {self.ranks_per_node} rank(s)"
        )
        return [Table(title, header, rows), Table(total)]

    def __repr__(self) -> str:
        return as_text(self.tables())

    def _repr_html_(self) -> str:
        return as_html(self.tables())


def _type(layer: Layer) -> str:
    """A layer that is named after an operator equals its OperatorLayer, as in a checkpoint."""
    return type(getattr(layer, "operator", layer)).__name__
