"""Finding the fastest arrangement that fits.

The settings that concern all layers are few, so they are tried in turn, the most hopeful first,
until none can win. For each, `layouts` finds the best placements. The best candidates are then
rehearsed, since a sum of prices misses what is fused, and what shares memory.

No clock is read. The limits on the search count work, so the same inputs give the same plan.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from deuteron.engine.memory import LIMIT_VARIABLE, in_units
from deuteron.engine.network import Arrangement
from deuteron.engine.schedule import default_micro_batch_size
from deuteron.engine.session import Session
from deuteron.engine.step import StepKind, targets
from deuteron.planning.candidate import Candidate, Setting
from deuteron.planning.layouts import Cost, Freedom, Layouts
from deuteron.planning.machine import Machine
from deuteron.planning.outline import Outline
from deuteron.planning.plan import Plan
from deuteron.planning.prices import Pricing
from deuteron.planning.rehearsal import Forecast, Rehearsal
from distmat import Grid
from distmat.comm.world import planned_world
from distmat.layout.blocking import UnfitGrid
from distmat.layout.mesh import divisors
from dnnlib.core.memory import without_collection
from layers import Layer

_MOST_PRICES = 1300  # recordings of a layer or a link, or half as many more while nothing fits
_MOST_CALLS = 30_000  # in all rehearsals, or in each while nothing fits
_MOST_STAGES = 32
_FATIGUE = 0.03  # by which each setting that was tried holds back those with as many stages
_DOUBT = 1.15  # how far a sum of prices may be from a rehearsal
_FULL = 0.9  # of the memory, unless nothing fits that. Libraries have buffers too
_RENTS = 0.01, 0.1, 0.5, 2, 10, 1000  # the price of all memory, in steps


def best_plan(rehearsal: Rehearsal, grid: Grid, machine: Machine, keeps_grid: bool) -> Plan:
    """Plan for the ranks of a grid. Unless it `keeps_grid`, the plan chooses their shape too."""
    with without_collection():
        return _Search(rehearsal, grid, machine, keeps_grid).best()


def plan_as_placed(rehearsal: Rehearsal, grid: Grid, machine: Machine) -> Plan:
    """Tell the costs of a model's own placement."""
    with without_collection():
        return _Search(rehearsal, grid, machine, True).as_placed()


class _Search:
    def __init__(
        self, rehearsal: Rehearsal, grid: Grid, machine: Machine, keeps_grid: bool
    ) -> None:
        self._rehearsal, self._machine, self._ranks = rehearsal, machine, grid.size
        self._grid = Grid(planned_world(grid.size), grid.height, grid.order)
        session = rehearsal.session(self._grid, Arrangement())
        kinds, aim_of = self._kinds(session), session.machinery.aim_of
        ends = [x for kind in kinds for x in targets(aim_of(kind), kind.purpose, kind.outputs)]
        self._outline = outline = Outline(session.network, ends, kinds[0].purpose == "train")
        self._keeps_grid = keeps_grid or outline.has_tags
        self._divides = not (outline.mixes_samples or rehearsal.micro_batch_size)
        self._weights = sum(w.values.size * w.dtype.itemsize for w in session.network.weights)
        self._known: dict[Any, Any] = {}
        self._forecasts: dict[str, Forecast] = {}
        self._rehearsed = 0

    def best(self) -> Plan:
        limit, excess = self._machine.memory, _DOUBT
        while True:
            candidates = sorted(self._candidates(limit / excess), key=lambda c: c.seconds)
            if winner := self._winner(candidates):
                return self._plan(winner)
            leanest = min(candidates, key=lambda c: c.node_memory)
            need = self._forecast(leanest).node_memory
            if need <= limit:
                return self._plan(leanest)
            if leanest.node_memory * excess > limit or excess > 16:
                raise MemoryError(self._what_would_fit(leanest, need))
            excess *= 2

    def as_placed(self) -> Plan:
        batch, network = self._rehearsal.batch_size, self._outline.network
        size = self._rehearsal.micro_batch_size or default_micro_batch_size(network, batch)
        setting = Setting(1, 0, -(-batch // size), min(size, batch), self._grid.height)
        return self._plan(next(self._ladder(setting, math.inf)))

    def _candidates(self, limit: float) -> list[Candidate]:
        """Try the settings in the order of their bounds. Less memory may call for more turns."""
        queue = {setting: self._bound(setting) for setting in self._settings()}
        ladders: dict[Setting, list[Candidate]] = {}
        visits, best, unfit = Counter[int](), math.inf, None
        while queue and len(self._known) < _MOST_PRICES * (1.5 if best == math.inf else 1):
            # Each count of stages gets its chance before the search runs out.
            setting = min(queue, key=lambda s: (queue[s] * (1 + _FATIGUE * visits[s.stages]), s))
            if queue.pop(setting) >= best or setting in ladders or _is_futile(setting, ladders):
                continue
            try:
                ladder = ladders[setting] = list(self._ladder(setting, limit))
            except UnfitGrid as error:  # a split by hand does not divide such a stage
                unfit = error
                continue
            visits[setting.stages] += 1
            best = min([best, *(c.seconds for c in ladder if c.node_memory <= limit)])
            if ladder[0].node_memory > limit and self._divides:
                plain = min(c.node_memory for c in ladder if not c.recomputed)
                for need in (plain, min(c.node_memory for c in ladder)):
                    more = self._with_more_turns(setting, need / limit)
                    queue[more] = 0 if best == math.inf else self._bound(more)
        if unfit and not ladders:
            raise unfit
        return [candidate for ladder in ladders.values() for candidate in ladder]

    def _bound(self, setting: Setting) -> float:
        """The time of the products alone, with the bubbles and the ranks that have no sample."""
        stages, ways, turns, size, _ = setting
        samples = -(-size // (self._ranks // stages // ways)) * (turns + stages - 1)
        return self._flops / self._machine.flop_rate * samples / stages / ways

    @cached_property
    def _flops(self) -> int:
        """Those of one sample."""
        one = Pricing(self._machine, self._rehearsal.optimizer, 1, 1, 0)
        costs = Layouts(self._outline, one, Freedom((1, 1)), 1, self._known).costs(Counter())
        return sum(cost.price.flops for cost in costs.values())

    def _settings(self) -> Iterator[Setting]:
        outline = self._outline
        stays = outline.has_tags or any(layer.depends_on_ranks for layer in outline.layers)
        most = 1 if stays else min(len(outline.segments), _MOST_STAGES)
        for stages in (count for count in divisors(self._ranks) if count <= max(most, 1)):
            depth = outline.network.num_stages if outline.has_tags else stages
            counts = {2 * depth, 4 * depth, 8 * depth} if depth > 1 else {1}
            for ways in divisors(self._ranks // stages):
                for turns in counts | {1} if outline.has_tags else counts:
                    yield self._setting(stages, ways, turns if self._divides else 1)

    def _setting(self, stages: int, ways: int, turns: int) -> Setting:
        batch, replicas = self._rehearsal.batch_size, self._ranks // stages // ways
        size = self._rehearsal.micro_batch_size or -(-batch // (turns * replicas)) * replicas
        height = self._grid.height if self._keeps_grid else ways
        return Setting(stages, ways, -(-batch // size), min(size, batch), height)

    def _with_more_turns(self, setting: Setting, excess: float) -> Setting:
        """Shrink the micro-batch so many times. Ranks that would have no sample share one."""
        turns = setting.turns * 2 ** max(math.ceil(math.log2(excess)), 0)
        ranks, size = self._ranks // setting.stages, max(self._rehearsal.batch_size // turns, 1)
        ways = min(w for w in divisors(ranks) if w >= setting.ways and w * size >= ranks)
        return self._setting(setting.stages, ways, turns)

    def _ladder(self, setting: Setting, limit: float) -> Iterator[Candidate]:
        """Yield the fastest candidate, and then ever leaner ones for as long as they do not fit."""
        layouts = self._layouts(setting, shards=False)
        rungs = list(self._recomputing(setting, layouts.costs(layouts.cheapest(0)), limit))
        yield from rungs
        if (fastest := rungs[0]).node_memory <= limit:
            return
        layouts, tried = self._layouts(setting, shards=True), []  # which only saves memory
        each = fastest.node_memory / self._machine.ranks_per_node
        for rent in _RENTS:
            if (picks := layouts.cheapest(rent * fastest.seconds / each)) not in tried:
                tried.append(picks)
                rungs = list(self._recomputing(setting, layouts.costs(picks), limit))
                yield from rungs
                if rungs[0].node_memory <= limit:
                    return

    def _recomputing(
        self, setting: Setting, costs: dict[Layer, Cost], limit: float
    ) -> Iterator[Candidate]:
        for share in (0, 0.25, 0.5, 0.75, 1) if self._outline.backward else (0,):
            yield (candidate := Candidate(self._outline, setting, costs, share, self._machine))
            if candidate.node_memory <= limit:
                return

    def _layouts(self, setting: Setting, shards: bool) -> Layouts:
        stages, ways, turns, size, height = setting
        ranks, footprint = self._ranks // stages, 2 * self._weights / self._ranks
        shape = ranks, max(h for h in divisors(ranks) if h <= height)
        pricing = Pricing(self._machine, self._rehearsal.optimizer, size, turns, footprint)
        freedom = Freedom(None if self._outline.has_tags else shape, ways, shards)
        return Layouts(self._outline, pricing, freedom, min(turns, stages), self._known)

    def _winner(self, candidates: list[Candidate]) -> Candidate | None:
        """Rehearse candidates, fastest first, as long as one may fit and be the best."""
        fitting: list[Candidate] = []
        excess, limit = 1 / _DOUBT, _FULL * self._machine.memory
        for candidate in candidates:
            if fitting and candidate.seconds > _DOUBT * fitting[0].seconds:
                break
            is_affordable = self._rehearsed + self._effort(candidate) <= _MOST_CALLS
            if candidate.node_memory * excess <= limit and (is_affordable or not fitting):
                if (need := self._forecast(candidate).node_memory) <= limit:
                    fitting.append(candidate)
                else:
                    excess = need / candidate.node_memory
        return min(fitting, key=lambda c: self._forecast(c).seconds, default=None)

    def _turns_to_rehearse(self, candidate: Candidate) -> int:
        """All, or else enough to fill the pipeline. The later ones repeat those."""
        turns = candidate.setting.turns
        is_short = turns * candidate.calls < _MOST_CALLS / 2
        return turns if is_short else min(turns, candidate.depth + 2)

    def _effort(self, candidate: Candidate) -> int:
        return self._turns_to_rehearse(candidate) * candidate.calls

    def _forecast(self, candidate: Candidate) -> Forecast:
        setting, machine, arrangement = candidate.setting, self._machine, candidate.arrangement
        if (key := repr((arrangement, setting.height))) in self._forecasts:
            return self._forecasts[key]
        if self._effort(candidate) > _MOST_CALLS:  # then the sum must do, with a margin
            memory = int(_DOUBT * candidate.node_memory)
            return Forecast(candidate.seconds, 0, memory // machine.ranks_per_node, memory)
        self._rehearsed += self._effort(candidate)
        rest = setting.turns - (turns := self._turns_to_rehearse(candidate))
        size = min(turns * setting.micro_batch_size, self._rehearsal.batch_size)
        grid = Grid(planned_world(self._ranks), setting.height, self._grid.order)
        found = replace(self._rehearsal, batch_size=size).forecast(
            grid, arrangement, machine, self._kinds
        )
        fed = rest * candidate.fed + found.memory // 50 * bool(rest)  # and the arena's gaps vary
        self._forecasts[key] = Forecast(
            found.compute + rest * candidate.turn,
            found.communication,
            found.memory + fed,
            found.node_memory + fed * min(machine.ranks_per_node, self._ranks),
        )
        return self._forecasts[key]

    def _kinds(self, session: Session) -> list[StepKind]:
        """The steps to plan for: those of training, or without an optimizer a prediction."""
        network, size = session.network, session.batch_size
        if session.can_train and network.terms:
            return [StepKind("train", size, aim=aim) for aim in session.machinery.aims.each]
        read = {parent for layer in network.layers for parent in layer.parents}
        return [StepKind("predict", size, tuple(x for x in network.layers if x not in read))]

    def _plan(self, candidate: Candidate) -> Plan:
        shape = candidate.setting.height, self._ranks // candidate.setting.height
        return Plan.of(
            candidate, self._forecast(candidate), shape, self._rehearsal.batch_size, self._machine
        )

    def _what_would_fit(self, leanest: Candidate, need: int) -> str:
        limit, sharers = self._machine.memory, min(self._machine.ranks_per_node, self._ranks)
        remedy = f"{math.ceil(self._ranks / sharers * need / limit):,} such nodes at the least"
        stages, _, _, size, _ = leanest.setting
        stored = sharers * sum(cost.price.stored for cost in leanest.costs.values()) / stages
        smaller = int(size * (limit - stored) / (need - stored)) if stored < limit else 0
        if smaller and not self._divides:
            remedy += f", or a micro_batch_size of about {smaller:,}"
            remedy += ", which changes what batch norm sees" * self._outline.mixes_samples
        return (
            f"no plan fits {self._ranks:,} rank(s): the leanest needs {in_units(need)} on a node "
            f"with {sharers} rank(s), which has {in_units(int(limit))} (if that is wrong, set "
            f"{LIMIT_VARIABLE}, or the Machine's memory). It would fit with that much memory. With "
            f"less it takes {remedy}"
        )


def _is_futile(setting: Setting, ladders: dict[Setting, list[Candidate]]) -> bool:
    """Whether the last step towards so many ways has saved neither time nor memory."""
    alike = [s for s in sorted(ladders) if (s.stages, s.turns) == (setting.stages, setting.turns)]
    alike = [s for s in alike if s.ways < setting.ways]
    if len(alike) < 2 or setting.ways <= 4:
        return False
    before, after = (ladders[s] for s in alike[-2:])
    leanest = [min(c.node_memory for c in ladder) for ladder in (before, after)]
    return after[0].seconds >= before[0].seconds and leanest[1] > 0.9 * leanest[0]
