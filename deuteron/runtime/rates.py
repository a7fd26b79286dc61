"""Learning rates, as a function of the optimizers' rates and of how far training has come."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from deuteron.engine.network import Network
from deuteron.engine.state import Progress
from deuteron.optimizers import Optimizer
from deuteron.runtime.hooks import BaseCallback
from deuteron.runtime.watch import Edit
from layers import Weights
from layers.naming import blaming
from operators.declared.arguments import Names


class Moment(NamedTuple):
    """Where the next step lies, in steps and in epochs."""

    steps: int
    epochs: int
    fraction: float  # of the epoch under way
    last_epoch: float  # at which training is to end


class Schedule(BaseCallback):
    """The base of the learning-rate schedules. Each acts on the named `weights`, or on all.

    A rate among its arguments is for the weights that have the rate of the model's optimizer, or if
    there are none, for those with the highest. All others keep their ratio to those.
    """

    steers_training = True

    weights: Names = ()

    acts_within_epochs: ClassVar[bool] = False

    @property
    def counts_epochs(self) -> bool:
        return True

    @property
    def spans_the_run(self) -> bool:
        return False

    def after_epoch(self, epoch: int, rate: float, first_rate: float) -> float:
        """Return the rate after that many epochs, given the one before and the optimizer's."""
        return rate

    def at(self, moment: Moment, first_rate: float) -> float:
        """Return the rate of one step, as if this were the only schedule."""
        return first_rate

    def end_epoch(self, memory: dict[str, float], objective: float) -> None:
        """React to an epoch's loss, by keeping a "factor" for the rate in `memory`."""


class _Group(NamedTuple):
    """Weights with one rate. Each schedule has the rate that its arguments refer to."""

    rate: float
    schedules: tuple[tuple[int, float], ...]


class Rates:
    """The rate of each weights object that is trained. Make a new one after any edit.

    Schedules that go by epochs are replayed from the first epoch, in their order. The result is
    then multiplied by the factor of each one that goes by steps, or by the loss. `owners` has the
    optimizer or the group whose `learn_rate` each weights object starts from.
    """

    def __init__(
        self,
        callbacks: Sequence[BaseCallback],
        owners: Mapping[Weights, Any],
        default: Optimizer | None,
        network: Network,
    ) -> None:
        self.schedules = [callback for callback in callbacks if isinstance(callback, Schedule)]
        labels = [schedule.label for schedule in self.schedules]
        self._keys = [f"{label} {labels[:k].count(label)}" for k, label in enumerate(labels)]
        self._arguments = callbacks, owners, default, network
        self.given: dict[Weights, float] = {w: owner.learn_rate for w, owner in owners.items()}
        self._plain = {weights for weights, owner in owners.items() if owner is default}
        acting = defaultdict(list)
        for k, schedule in enumerate(self.schedules):
            with blaming(schedule.label):
                named = [w for w in network.find_weights(schedule.weights) if w in owners]
            usual = self._usual(named)
            for weights in named:
                acting[weights].append((k, usual))
        self._groups = {w: _Group(rate, tuple(acting[w])) for w, rate in self.given.items()}
        self._replayed = {group: (0, group.rate) for group in self._groups.values()}

    def scaled_to(self, rate: float, among: Collection[Weights]) -> Mapping[Weights, float]:
        """Return the rates of these weights with `rate` for the usual one, and with no schedule."""
        usual = self._usual(trained := [weights for weights in self.given if weights in among])
        return {w: rate * (self.given[w] / usual if usual else 1.0) for w in trained}

    def at(self, moment: Moment, progress: Progress) -> Mapping[Weights, float]:
        rates = {group: self._rate(group, moment, progress) for group in self._replayed}
        return {weights: rates[group] for weights, group in self._groups.items()}

    def by_epochs(self, moment: Moment, progress: Progress) -> Mapping[Weights, float]:
        """Return the rates if they change only between epochs, and otherwise none."""
        is_smooth = any(schedule.acts_within_epochs for schedule in self.schedules)
        return {} if is_smooth else self.at(moment, progress)

    def require_heeded(self, edits: Sequence[Edit], moment: Moment, progress: Progress) -> None:
        """Refuse, and undo, an edit of a rate that a schedule would override."""
        if not self.schedules:
            return
        moment = moment._replace(last_epoch=math.inf)  # a further run may follow
        before, after = (rates.at(moment, progress) for rates in (self, Rates(*self._arguments)))
        for edit in edits:
            own = [w for w, owner in self._arguments[1].items() if owner is edit.part]
            is_masked = any(
                after[w] and math.isclose(before[w], after[w], rel_tol=1e-12) for w in own
            )
            if is_masked and not math.isclose(edit.old, edit.new, rel_tol=1e-9):
                setattr(edit.part, edit.name, edit.old)
                raise ValueError(
                    f"{edit.owner}: a new {edit.name} would change nothing, since the rate is set "
                    f"by {', '.join(map(repr, self.schedules))}; edit or remove that"
                )

    def end_epoch(self, progress: Progress, objective: float) -> None:
        for key, schedule in zip(self._keys, self.schedules, strict=True):
            schedule.end_epoch(memory := progress.plateaus.get(key, {}), objective)
            if memory:
                progress.plateaus[key] = memory

    def _usual(self, among: Sequence[Weights]) -> float:
        plain = next((self.given[weights] for weights in among if weights in self._plain), 0.0)
        return plain or max((self.given[weights] for weights in among), default=0.0)

    def _rate(self, group: _Group, moment: Moment, progress: Progress) -> float:
        first = group.rate
        shares = [(k, usual, first / usual if usual else 1.0) for k, usual in group.schedules]
        done, rate = self._replayed[group]
        if done > moment.epochs:
            done, rate = 0, first
        for epoch in range(done + 1, moment.epochs + 1):
            for k, usual, share in shares:
                rate = share and share * self.schedules[k].after_epoch(epoch, rate / share, usual)
        self._replayed[group] = moment.epochs, rate
        for k, usual, share in shares:
            if (schedule := self.schedules[k]).acts_within_epochs:
                alone = share * schedule.at(moment, usual)
                rate = alone * (rate / first) if first else alone
            rate *= progress.plateaus.get(self._keys[k], {}).get("factor", 1.0)
        return rate
