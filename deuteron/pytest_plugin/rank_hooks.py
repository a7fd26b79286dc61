"""The hooks that every rank needs, whoever started it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest
from _pytest.skipping import xfailed_key

from deuteron.pytest_plugin import reports
from distmat.comm.strays import StrayProbe


class RankHooks:
    """These hooks note what merging a test's reports needs. All ranks make them together."""

    _has_keyboard = False

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.strays = config, StrayProbe()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """`pytest.exit` fails the test, so that the other ranks hear of it before the run ends."""
        __tracebackhide__ = True
        try:
            return (yield)
        except pytest.exit.Exception as stop:
            item.session.shouldstop = reason = f"pytest.exit was called: {stop.msg}"
            raise pytest.fail.Exception(reason).with_traceback(stop.__traceback__) from None

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "setup":
            self.strays.include(getattr(getattr(item, "module", None), "__dict__", {}))
            self.strays.include(getattr(item, "funcargs", None) or {})
        mark = item.stash.get(xfailed_key, None)
        if mark is not None and mark.raises is None and not self.config.option.runxfail:
            setattr(report, reports.ANY_FAILURE_EXPECTED, mark.reason)
        self.on_report(report)
        return report

    def pytest_enter_pdb(self) -> None:
        if not self._has_keyboard:
            pytest.fail(reports.NO_DEBUGGER, pytrace=False)

    def on_report(self, report: pytest.TestReport) -> None:
        """Take the report of a phase or a subtest, before pytest acts on it."""
