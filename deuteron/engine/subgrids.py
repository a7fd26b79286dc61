"""Which ranks each layer runs on, and the stages that follow from that."""

from __future__ import annotations

import os
from collections.abc import Sequence

from distmat import Grid
from layers import Layer, Weights
from layers.naming import blaming
from operators.declared.arguments import checked_count

VARIABLE = "LBANN_NUM_SUBGRIDS"


def own_tag(layer: Layer) -> int | None:
    """The sub-grid that a layer asks for, in either of LBANN's two ways."""
    with blaming(layer.label):
        tags = {layer.grid_tag, layer.parallel_strategy.get("grid_tag")} - {None}
        if len(tags) > 1:
            raise ValueError("its grid_tag and that of its parallel_strategy differ; give one")
        return checked_count("grid_tag", tags.pop(), least=0) if tags else None


def subgrid(grid: Grid, tag: int, count: int) -> Grid:
    """Return block `tag` of `count`, counted from 1. Tag 0 is the whole grid.

    Blocks differ by at most one rank. Where there are too few ranks, neighbours share one.
    """
    first = (tag - 1) * grid.size // max(count, 1)
    ranks = range(first, max(tag * grid.size // max(count, 1), first + 1))
    if not tag or len(ranks) == grid.size:
        return grid
    height = max(h for h in range(1, grid.height + 1) if len(ranks) % h == 0)
    return grid.subgrid(ranks, height)


def grids_of(
    layers: Sequence[Layer], grid: Grid, count: int | None
) -> tuple[dict[Layer, Grid], int]:
    """Follow LBANN's rule: a layer without a tag has its parents', or 0 if those differ.

    An untagged source, such as an Input, joins its children, which saves a message. Also return
    the number of sub-grids.
    """
    tags: dict[Layer, int] = {}
    for layer in layers:
        tag = own_tag(layer)
        tags[layer] = _common([tags[x] for x in layer.parents]) if tag is None else tag
    for layer in (x for x in layers if not x.parents and own_tag(x) is None):
        if not (layer.weights or layer.parallel_strategy):
            tags[layer] = _common([tags[x] for x in layer.children if x in tags])
    highest = max(tags.values(), default=0)
    count = highest and (count or as_count(os.environ.get(VARIABLE, "")) or highest)
    for layer in (x for x in layers if tags[x] > count):
        raise ValueError(
            f"{layer.label} has the grid_tag {tags[layer]}, but {VARIABLE} (or --num-subgrids) "
            f"makes only {count} sub-grid(s); raise that, or leave it out"
        )
    blocks = {tag: subgrid(grid, tag, count) for tag in set(tags.values())}
    return {layer: blocks[tag] for layer, tag in tags.items()}, count


def stages_of(layers: Sequence[Layer]) -> dict[Layer, int]:
    """Number the stages. Each move between two grids goes to a later one.

    So the layers of one stage need no message from another grid, and its grids work at once. A
    layer is as late as its children allow, so that its output is held no longer than it must be.
    """
    stages: dict[Layer, int] = {}
    for layer in layers:
        stages[layer] = max(
            (stages[x] + (x.grid is not layer.grid) for x in layer.parents), default=0
        )
    latest: dict[Layer, int] = {}
    for layer in reversed(layers):
        stages[layer] = latest.get(layer, stages[layer])
        for parent in layer.parents:
            allowed = stages[layer] - (parent.grid is not layer.grid)
            latest[parent] = min(latest.get(parent, allowed), allowed)
    _require_one_stage(stages)
    return stages


def _require_one_stage(stages: dict[Layer, int]) -> None:
    """Running averages depend on the order of their updates, which stages would change."""
    first: dict[Weights, Layer] = {}
    for layer in (x for x in stages if x.keeps_averages):
        for weights in (w for w in layer.weights if not w.is_parameter):
            other = first.setdefault(weights, layer)
            if (other.grid, stages[other]) != (layer.grid, stages[layer]):
                raise ValueError(
                    f"the {other.label} and the {layer.label} both update the {weights.label}, "
                    "but run on different sub-grids or in different stages; give each its own"
                )


def _common(tags: Sequence[int]) -> int:
    return tags[0] if len(set(tags)) == 1 else 0


def as_count(text: str) -> int:
    if not (text := text.strip() or "0").isdecimal():
        raise ValueError(f"{VARIABLE} (or --num-subgrids) must be a count, not {text!r}")
    return int(text)
