"""A whole arrangement, with its time and memory as the sum of its layers' prices."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from deuteron.engine.network import Arrangement
from deuteron.planning.layouts import Cost
from deuteron.planning.machine import Machine
from deuteron.planning.outline import Outline
from deuteron.planning.partition import balanced
from deuteron.planning.rehearsal import fullest_node
from layers import Input, Layer


class Setting(NamedTuple):
    """The choices that concern all layers."""

    stages: int
    ways: int  # of a sample that is split
    turns: int  # micro-batches in a step
    micro_batch_size: int
    height: int  # of the grid


class Candidate:
    """Placed layers, cut into stages of equal time, of which a share is recomputed."""

    def __init__(
        self,
        outline: Outline,
        setting: Setting,
        costs: Mapping[Layer, Cost],
        recomputed: float,
        machine: Machine,
    ) -> None:
        self.outline, self.setting, self.costs = outline, setting, costs
        self.recomputed, segments = recomputed, outline.segments
        self.blocks = {x: x.recompute for x in costs if x.recompute is not None}
        times = [sum(map(self.seconds_of, segment)) for segment in segments]
        runs: dict[int, list[list[Layer]]] = defaultdict(list)
        for segment, stage in zip(segments, balanced(times, setting.stages), strict=True):
            runs[stage].append(segment)
        self.stages = {x: stage for stage, run in runs.items() for segment in run for x in segment}
        if recomputed and not self.blocks:
            for stage, run in runs.items():
                self._recompute(run, recomputed, min(setting.turns, setting.stages - stage))
        self.fed = sum(costs[x].price.made for x in costs if isinstance(x, Input))
        self._add_up(machine)

    def _add_up(self, machine: Machine) -> None:
        """The first micro-batch passes all stages, and the others follow at the slowest's pace."""
        outline, setting, costs = self.outline, self.setting, self.costs
        ranks = outline.network.grid.size
        places: dict[tuple[int, Sequence[int]], list[Layer]] = defaultdict(list)
        for layer, stage in self.stages.items():
            block = range(ranks * stage // setting.stages, ranks * (stage + 1) // setting.stages)
            by_hand = outline.network.stages[layer], layer.grid.ranks
            places[by_hand if outline.has_tags else (stage, block)].append(layer)
        self.depth = 1 + max((stage for stage, _ in places), default=0)
        busy, updating, memory, latest = *np.zeros((3, ranks)), defaultdict[int, float](float)
        for (stage, members), layers in places.items():
            turn, own = sum(map(self._turn, layers)), list(members)
            if self.depth > 1:  # its last output goes on, and the error signal comes back
                turn += 2 * (machine.latency + costs[layers[-1]].price.made / machine.bandwidth)
            busy[own] += turn
            updating[own] += sum(self._share(x) * costs[x].price.update for x in layers)
            memory[own] += self._bytes(layers, min(setting.turns, self.depth - stage))
            latest[stage] = max(latest[stage], turn)
        self.turn = float(busy.max())
        self.seconds = sum(latest.values()) + (setting.turns - 1) * self.turn + updating.max()
        self.node_memory = fullest_node(memory, machine)

    @property
    def calls(self) -> int:
        """About how many calls it takes to record one micro-batch, for a rank of each stage."""
        each = self.setting.stages // 2 + 4  # for its moves, and on the stages that only follow it
        return sum(cost.price.calls + each for cost in self.costs.values())

    @property
    def arrangement(self) -> Arrangement:
        setting, count = self.setting, len(self.outline.network.users_layers)
        options: list[dict[str, Any]] = [{} for _ in range(count)]
        for layer in reversed(list(self.costs)):
            own = options[layer.position] = dict(self.costs[layer].placed.option)
            if setting.stages > 1:
                own["grid_tag"] = 1 + self.stages[layer]
            if layer in self.blocks and layer.recompute is None:
                own["recompute"] = self.blocks[layer]
        is_divided = setting.turns > 1 or self.depth > 1
        size = setting.micro_batch_size if is_divided else None
        return Arrangement(options, setting.stages if setting.stages > 1 else None, size)

    def seconds_of(self, layer: Layer) -> float:
        update = self._share(layer) * self.costs[layer].price.update
        return self.setting.turns * self._turn(layer) + update

    def bytes_of(self, layer: Layer) -> int:
        cost = self.costs[layer]
        return int(self._share(layer) * cost.price.stored) + cost.saved * (layer not in self.blocks)

    def _turn(self, layer: Layer) -> float:
        _, price, moves, _ = self.costs[layer]
        again = price.forward + moves / 2 if layer in self.blocks and self.outline.backward else 0
        return price.forward + price.backward + moves + again

    def _share(self, layer: Layer) -> float:
        """Shared weights are stored and updated once, but each stage has their gradient."""
        users = max((self.outline.users[w] for w in layer.weights), default=1)
        return min(self.setting.stages / users, 1)

    def _recompute(self, run: list[list[Layer]], share: float, held: int) -> None:
        """With n blocks, n ends are kept, and 1/n of the rest: least for n near a square root."""
        saved = [sum(self.costs[x].saved for x in segment) for segment in run]
        end = np.median([self.costs[segment[-1]].price.made for segment in run])
        count = min(max(round(math.sqrt(sum(saved) / max(held * end, 1))), 2), len(run))
        first = len(set(self.blocks.values()))
        for segment, block in zip(run, balanced(saved, count), strict=True):
            if block < share * (count - (held == 1)):  # the last is needed at once
                self.blocks |= dict.fromkeys(segment, first + block)

    def _bytes(self, layers: list[Layer], held: int) -> float:
        costs, blocks = self.costs, defaultdict(list)
        for layer in layers:
            blocks[self.blocks.get(layer)].append(costs[layer])
        kept = sum(cost.saved for cost in blocks.pop(None, ()))
        ends = sum(block[-1].price.made for block in blocks.values())
        redone = max((sum(cost.saved for cost in block) for block in blocks.values()), default=0)
        stored = sum(self._share(x) * costs[x].price.stored for x in layers)
        fed = self.setting.turns * sum(costs[x].price.made for x in layers if isinstance(x, Input))
        scratch = max(costs[x].price.scratch for x in layers)
        return stored + fed + held * (kept + ends) + max(redone - kept, 0) + scratch
