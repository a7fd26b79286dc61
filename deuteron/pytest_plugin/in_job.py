"""Under `mpiexec pytest`: every rank runs each test, and then all agree on one report."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from itertools import takewhile
from typing import Any, NoReturn

import pytest
from _pytest.runner import runtestprotocol

from deuteron.generators import seed_globals
from deuteron.pytest_plugin import capture, collection, marks, reports
from deuteron.pytest_plugin.marks import CHORE_SECONDS, GRACE_SECONDS
from deuteron.pytest_plugin.rank_hooks import RankHooks
from distmat import Communicator, world
from distmat.comm import watch
from distmat.comm.mpi import MpiTransport
from distmat.comm.strays import make_aborts_fail, mpi_world

_exit_now = os._exit


class InJob(RankHooks):
    """This plugin runs tests on the job's own ranks. One that hangs ends the run, with a report."""

    def __init__(self, config: pytest.Config) -> None:
        make_aborts_fail()
        self._name = f"rank {mpi_world().rank} of {mpi_world().size}"
        self._watchdog, self._is_debugging = threading.Timer(0, lambda: None), False
        self._reporter: capture.CrashReporter | None = None
        self._own: list[pytest.TestReport] = []
        self._is_running = False
        self._stderr = os.dup(2)  # while a test runs, pytest captures the real one
        config.add_cleanup(lambda: os.close(self._stderr))
        patience = max(marks.default_timeout(config), CHORE_SECONDS)
        self._watch(patience, f"has tests, and other ranks seem to have none.\n{collection.ADVICE}")
        super().__init__(config)
        # On a transport of its own, a verdict cannot be mistaken for one of a test's messages.
        self._comm = Communicator(MpiTransport(), world().members, world().rank, "verdicts")
        self._is_debugging = any(self._comm.allgather_object(marks.is_debugging(config)))
        self._watchdog.cancel()
        self._has_keyboard = self._comm.rank == 0 or _reads_a_terminal(config)
        for name in ("pdbinvoke", "pdbtrace"):
            if not self._has_keyboard and config.pluginmanager.has_plugin(name):
                config.pluginmanager.unregister(name=name)
        if self._comm.rank > 0:
            capture.leave_coverage_report_to_another(config)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if isinstance(item, collection.SkippedModule):
                continue
            if (setting := marks.setting(item)) and setting.ranks != self._comm.size:
                reason = f"needs {setting.ranks} rank(s), and this job has {self._comm.size}"
                item.add_marker(pytest.mark.skip(reason=reason))

    def _agree_on_tests(self, session: pytest.Session) -> None:
        """Check that all ranks have the same tests, and put them in rank 0's order."""
        own = [item.nodeid for item in session.items]
        problems = "\n".join(collection.problems(self.config).values())
        ids, errors, causes = zip(
            *self._comm.allgather_object((own, session.testsfailed, problems)), strict=True
        )
        everything = set[str]().union(*ids)
        missing = {f"Missing on rank {r}": everything - set(theirs) for r, theirs in enumerate(ids)}
        if any(missing.values()) or len(set(errors)) > 1:
            by_rank = {f"On rank {rank}": text for rank, text in enumerate(causes)}
            raise pytest.UsageError(collection.describe(missing, by_rank))
        if own != ids[0]:
            places = {nodeid: place for place, nodeid in enumerate(ids[0])}
            session.items.sort(key=lambda item: places[item.nodeid])

    @pytest.hookimpl(wrapper=True, trylast=True)  # within pytest-cov's, which reads all ranks' data
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        self._agree_on_tests(session)
        self._reporter = capture.CrashReporter(self.config, self._comm.rank)
        try:
            with _intercepting_exits(self._give_up), pytest.MonkeyPatch.context() as patch:
                # The watchdog would write its report into the capture, and abort the job.
                patch.setattr(watch, "abort", lambda why: self._give_up(f"gave up. {why}"))
                return (yield)
        finally:
            self._reporter.close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._run(item, nextitem)
        sent = self._comm.allgather_object([reports.serialized(self.config, r) for r in self._own])
        capture.save_coverage()
        self._watch(CHORE_SECONDS, f"did not finish the search for strays of {item.nodeid}.")
        trouble = reports.stray_trouble(self.strays.sweep(), self._comm.size)
        self._watchdog.cancel()
        findings = {
            rank: [reports.restored(self.config, data) for data in theirs]
            for rank, theirs in enumerate(sent)
        }
        reports.publish(item, reports.merge(item, findings, trouble))
        self._stop_together(item.session)
        return True

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """Gather this rank's reports, and leave a watch on its wait for the others."""
        setting, began, self._own = marks.setting(item), time.monotonic(), []
        timeout = setting.timeout if setting else marks.default_timeout(self.config)
        self._note(item.nodeid)
        if is_timed := setting is not None or marks.has_mpi_mark(item):
            self._watch(timeout, f"did not finish {item.nodeid} within {timeout:g} s.", stack=True)
            seed_globals()
        try:
            self._is_running = True
            runtestprotocol(item, log=False, nextitem=nextitem)
            self._is_running = False
        except (KeyboardInterrupt, pytest.exit.Exception) as stop:  # such as a debugger's `quit`
            self._give_up(f"left {item.nodeid} by {stop!r}.")
        if reports.has_failed(self._own):
            patience = GRACE_SECONDS + time.monotonic() - began
            self._watch(patience, f"failed {item.nodeid}, and others wait for it.")
            if self._is_debugging and not self._has_keyboard:  # nothing will end their wait
                failures = "\n".join(report.longreprtext for report in self._own if report.failed)
                self._say(f"Failed on {self._name}, which has no keyboard:\n{failures}\n")
        elif is_timed or not all(report.passed for report in self._own):
            self._watch(timeout + GRACE_SECONDS, f"left {item.nodeid}, and the others did not.")

    def on_report(self, report: pytest.TestReport) -> None:
        self._own.append(report)
        self._note(report.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_running:  # a subtest's report, which only now shows that it is one
            self._own[-1] = report

    def _note(self, nodeid: str) -> None:
        """Write down what to say of the test so far, should this rank die."""
        lines = [f"\nThe job ended while {self._name} was at {nodeid}."]
        lines += [reports.reason(report) for report in self._own if not report.passed]
        lines += [f"{title}:\n{text}" for last in self._own[-1:] for title, text in last.sections]
        if self._reporter is not None:
            self._reporter.note("\n".join([*lines, ""]))

    def _stop_together(self, session: pytest.Session) -> None:
        if not self.strays.in_step:
            session.shouldfail = "the ranks are out of step in their collectives"
        for fail, stop in self._comm.allgather_object((session.shouldfail, session.shouldstop)):
            session.shouldfail = session.shouldfail or fail
            session.shouldstop = session.shouldstop or stop

    def _watch(self, seconds: float, complaint: str, stack: bool = False) -> None:
        self._watchdog.cancel()
        if not self._is_debugging:
            self._watchdog = threading.Timer(seconds, self._give_up, (complaint, stack))
            self._watchdog.daemon = True
            self._watchdog.start()

    def _say(self, text: str) -> None:
        os.write(self._stderr, f"\n{text}".encode(errors="replace"))

    def _give_up(self, complaint: str, stack: bool = False) -> NoReturn:
        try:
            self._say(f"Stopping the job: {self._name} {complaint}\n{_test_stack() * stack}")
            if self._reporter is not None:
                self._reporter.speak()
            capture.save_coverage()
            time.sleep(1)  # for the other ranks to speak too
        finally:
            _exit_now(1)


def _test_stack() -> str:
    """Format the main thread's calls that lie above pytest's."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    own = takewhile(lambda frame: "/_pytest/" not in frame.filename, reversed(frames))
    return "".join(traceback.format_list(list(own)[::-1]))


def _reads_a_terminal(config: pytest.Config) -> bool:
    if (capture := config.pluginmanager.get_plugin("capturemanager")) is not None:
        capture.suspend_global_capture(in_=True)  # until the next test
    return os.isatty(0)


@contextlib.contextmanager
def _intercepting_exits(give_up: Callable[[str], NoReturn]) -> Iterator[None]:
    """Call `give_up` with the cause, in place of `os._exit`, C's `exit` or Fortran's `STOP`.

    A launcher would take their status 0 for success.
    """
    watched = {os.getpid()}  # and not a child that it forks

    def python_exit(status: int) -> NoReturn:
        if os.getpid() in watched:
            give_up(f"called os._exit({status}).")
        _exit_now(status)

    def c_exit(_: object) -> None:
        if os.getpid() in watched:
            give_up("called exit() from compiled code.")

    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(os, "_exit", python_exit)
        if platform.libc_ver()[0] == "glibc":  # which can remove a handler, by running it
            libc, handler = ctypes.CDLL(None), ctypes.CFUNCTYPE(None, ctypes.c_void_p)(c_exit)
            libc["__cxa_atexit"](handler, None, handler)
            stack.callback(libc["__cxa_finalize"], handler)
        stack.callback(watched.clear)
        yield
