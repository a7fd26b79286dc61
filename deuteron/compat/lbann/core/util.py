"""`lbann.core.util`."""

from __future__ import annotations


def get_parallel_strategy_args(**groups: int) -> dict[str, int]:
    """A `parallel_strategy` with as many splits as groups along each axis."""
    splits = {name.replace("_groups", "_splits"): count for name, count in groups.items()}
    return splits | groups
