"""Where a run stands, beyond its model's counters."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """All of it is plain JSON, for checkpoints. The shuffle is computed, so a count is a place."""

    epoch_size: int = 0
    samples_done: int = 0  # of the epoch under way
    totals: dict[str, float] = field(default_factory=dict)  # over those samples
    validation_is_due: bool = False
    memories: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the callbacks
    should_stop: bool = False
    next_start: int | None = (
        None  # where the last run would have ended, had it not resumed past that
    )

    def begin_epoch(self, size: int) -> None:
        """One that is under way goes on, unless the data has changed."""
        if size != self.epoch_size or not 0 < self.samples_done < size:
            self.epoch_size, self.samples_done, self.totals = size, 0, {}
