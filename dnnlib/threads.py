"""How many threads this rank computes with. All backends share the count and the pool."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

_count: int | None = None
_forked = False


def num_threads() -> int:
    """`OMP_NUM_THREADS` if set, else this rank's fair share of the cores it may use."""
    if _count is None:
        share_cores([usable_cores()])
    return 1 if _forked else _count or 1


def set_num_threads(count: int) -> None:
    """Use `count` threads in kernels prepared from now on."""
    global _count
    if count < 1:
        raise ValueError(f"the thread count must be at least 1, not {count}")
    _count = count


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_cores(cores_of_node_ranks: Sequence[Collection[int]]) -> None:
    """Set the count from the cores of every rank on this node, this one included.

    A core that k ranks may use counts 1/k for each, so bound and unbound ranks both come out right.
    """
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested:
        if not requested.isdigit() or int(requested) < 1:
            raise ValueError(f"OMP_NUM_THREADS must be a positive integer, not {requested!r}")
        set_num_threads(int(requested))
        return
    share = sum(1 / sum(core in own for own in cores_of_node_ranks) for core in usable_cores())
    share = min(share, _container_quota() / len(cores_of_node_ranks))
    set_num_threads(max(1, int(share + 1e-6)))


def _container_quota() -> float:
    """The cores' worth of time that a cgroup allows, which affinity does not show."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):
        return math.inf


def is_forked_child() -> bool:
    """An OpenMP pool does not survive `fork`, so a forked child must compute alone."""
    return _forked


def with_thread_limit(
    run: Callable[[], object], count: int, read: Callable[[], int], write: Callable[[int], object]
) -> Callable[[], None]:
    """Wrap `run` so that another library uses `count` threads in it, and the user's outside."""

    def limited() -> None:
        before, wanted = read(), 1 if _forked else count
        if before == wanted:
            run()
            return
        write(wanted)
        try:
            run()
        finally:
            write(before)

    return limited


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)
