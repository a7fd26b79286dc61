"""What ranks say about where they are, and what follows from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MOST_LISTED = 12


class Wait(NamedTuple):
    """A collective. `group` is the hash of its `members`, which are ranks of the world."""

    what: str
    label: str
    comm_name: str
    members: tuple[int, ...]
    group: int


class Status(NamedTuple):
    wait: Wait | None
    number: int  # of that collective, in its group
    entered: Mapping[int, int]  # how many, by group
    has_exited: bool
    place: str


def hopeless(statuses: Mapping[int, Status]) -> str | None:
    """The proof of a hang, if there is one. It rests on facts that hold however old they are."""
    first: dict[tuple[int, int], Wait] = {}
    for wait, number, *_ in statuses.values():
        if wait and first.setdefault((wait.group, number), wait).what != wait.what:
            return f"ranks entered different collectives on {wait.comm_name}"
    for (_, number), wait in first.items():
        for rank in _absent(wait, number, statuses):
            if rank in statuses and statuses[rank].has_exited:
                return f"rank {rank} has exited, and others wait for it"
    return None


def report(statuses: Mapping[int, Status], size: int) -> str:
    """A line for each set of ranks that are at the same place, the smallest sets first."""
    alike = defaultdict(list)
    waits = {(wait.group, number): wait for wait, number, *_ in statuses.values() if wait}
    absent = {key: _absent(wait, key[1], statuses) for key, wait in waits.items()}
    for rank in range(size):
        alike[_described(statuses.get(rank), absent)].append(rank)
    lines = [
        f"  rank{'s' * (len(ranks) > 1)} {_listed(ranks)}: {text}"
        for text, ranks in sorted(alike.items(), key=lambda item: len(item[1]))
    ]
    return "\n".join(lines[:_MOST_LISTED] + ["  …"] * (len(lines) > _MOST_LISTED))


def _described(status: Status | None, absences: Mapping[tuple[int, int], list[int]]) -> str:
    if status is None:
        return "no answer (stopped, dead, or cut off from the network)"
    wait, number, _, has_exited, place = status
    at = f", at {place}" if place else ""
    if wait is None:
        return "exited" if has_exited else f"in no collective{at}"
    label = f' for "{wait.label}"' if wait.label else ""
    absent = absences[wait.group, number]
    without = f", without rank{'s' * (len(absent) > 1)} {_listed(absent)}" if absent else ""
    return f"waiting in {wait.what}{label} on {wait.comm_name}{without}{at}"


def _absent(wait: Wait, number: int, statuses: Mapping[int, Status]) -> list[int]:
    counts = (statuses[m].entered.get(wait.group, 0) if m in statuses else 0 for m in wait.members)
    return [member for member, count in zip(wait.members, counts, strict=True) if count < number]


def _listed(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _MOST_LISTED} more" if len(ranks) > _MOST_LISTED else ""
    return ", ".join(map(str, ranks[:_MOST_LISTED])) + more
