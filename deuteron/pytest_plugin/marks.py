"""The `ranks` mark, and the settings that it gives each test."""

from __future__ import annotations

from typing import NamedTuple

import pytest

TIMEOUT_SETTING = "ranks_timeout"
WORKER, WORKER_VARIABLE = "deuteron-worker", "DEUTERON_PYTEST_WORKER"
_PARAMETER = "deuteron_ranks"


class Setting(NamedTuple):
    ranks: int
    timeout: float
    height: int | None = None  # of `any_grid`

    def __str__(self) -> str:
        if self.height is not None:
            return f"{self.height}x{self.ranks // self.height}"
        return f"{self.ranks}rank{'s' * (self.ranks > 1)}"


def parametrize(metafunc: pytest.Metafunc) -> None:
    """One test for each rank count, or with `any_grid` for each shape of each count."""
    mark = metafunc.definition.get_closest_marker("ranks") or _mark_for_this_job(metafunc)
    if mark is None:
        return
    options = dict(mark.kwargs)
    timeout = options.pop("timeout", None) or float(metafunc.config.getini(TIMEOUT_SETTING))
    counts_are_valid = mark.args and all(type(n) is int and n > 0 for n in mark.args)
    if options or not counts_are_valid or not isinstance(timeout, int | float) or timeout < 0:
        pytest.fail(
            f"{metafunc.definition.nodeid}: the ranks mark takes rank counts of at least 1 and a "
            "time-out in seconds, as in @pytest.mark.ranks(2, 4, timeout=60)",
            pytrace=False,
        )
    settings = [Setting(count, timeout) for count in dict.fromkeys(mark.args)]
    if "any_grid" in metafunc.fixturenames:
        settings = [
            setting._replace(height=height)
            for setting in settings
            for height in range(1, setting.ranks + 1)
            if setting.ranks % height == 0
        ]
    metafunc.fixturenames.append(_PARAMETER)
    metafunc.parametrize(_PARAMETER, settings, ids=str)


def _mark_for_this_job(metafunc: pytest.Metafunc) -> pytest.Mark | None:
    """Under mpiexec, a test that uses our fixtures is taken to want all of the job's ranks."""
    fixtures = (
        definitions[-1] for definitions in metafunc._arg2fixturedefs.values() if definitions
    )
    if not any(fixture.func.__module__ == __package__ for fixture in fixtures):
        return None
    from distmat import world

    return pytest.mark.ranks(world().size).mark if world().size > 1 else None


def setting(item: pytest.Item) -> Setting | None:
    callspec = getattr(item, "callspec", None)
    found: Setting | None = callspec and callspec.params.get(_PARAMETER)
    return found
