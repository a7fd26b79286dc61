"""Under plain `pytest`: sending each marked test to a job that has its number of ranks."""

from __future__ import annotations

import re
import signal
import time
import warnings
from itertools import pairwise

import pytest

from deuteron.pytest_plugin import marks, reports
from deuteron.pytest_plugin.job import Job, JobError
from deuteron.pytest_plugin.reports import Findings, Trouble, name_ranks

GRACE_SECONDS = 3
"""How long ranks may go on after another has left the test. They are probably waiting for it."""


class Controller:
    """A job lasts until one of its tests leaves the ranks out of step. Then a new one starts."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._jobs: dict[int, Job] = {}
        self._cannot_start: dict[int, Trouble] = {}
        self._items: dict[int, list[pytest.Item]] = {}
        self._next: dict[pytest.Item, pytest.Item] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if setting := _setting(item):
                self._items.setdefault(setting.ranks, []).append(item)
        self._next = {a: b for items in self._items.values() for a, b in pairwise(items)}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if (setting := _setting(item)) is None:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        findings: Findings = {rank: [] for rank in range(setting.ranks)}
        try:
            trouble = self._run(item, setting, findings)
        except (JobError, OSError) as error:
            trouble = self._cannot_start[setting.ranks] = Trouble(str(error))
        merged = reports.merge(item, findings, trouble)
        # The fixtures of this process's earlier tests must end as if this one had run here.
        state = item.session._setupstate
        ending = pytest.CallInfo.from_call(lambda: state.teardown_exact(nextitem), "teardown")
        if ending.excinfo is not None:
            merged[-1] = reports.own_report(item, "teardown", str(ending.excinfo.getrepr()))
        if self._config.getoption("capture", "fd") in ("no", "tee-sys"):
            for title, text in max((report.sections for report in merged), key=len):
                print(f"\n{title}:\n{text}" * title.startswith("Captured"), end="")
        reports.publish(item, merged)
        return True

    def _run(self, item: pytest.Item, setting: marks.Setting, findings: Findings) -> Trouble | None:
        size, following = setting.ranks, self._next.get(item)
        if size in self._cannot_start:
            return self._cannot_start[size]
        if size not in self._jobs:
            files = dict.fromkeys(str(item.path) for item in self._items[size])
            self._jobs[size] = Job(self._config, size, list(files))
        job = self._jobs[size]
        job.send({"test": item.nodeid, "next": following and following.nodeid})
        trouble = self._watch(job, item, setting.timeout, findings)
        endings = {tuple(r.longreprtext for r in own) for own in findings.values()}
        if trouble is not None or len(endings) > 1:  # a message may still be on its way
            self._jobs.pop(size).kill()
        elif following is None:
            self._jobs.pop(size).close(setting.timeout)
        return trouble

    def _watch(
        self, job: Job, item: pytest.Item, timeout: float, findings: Findings
    ) -> Trouble | None:
        """Gather reports until all ranks are done. Returns what kept any from it."""
        began, running = time.monotonic(), set(findings)
        deadline, why = began + timeout, f"within the time-out of {timeout:g} s"
        while running and time.monotonic() < deadline:
            for rank, message in job.messages():
                if "exit" in message:
                    return Trouble(_describe_crash(job, rank, message["exit"]))
                if "trouble" in message:
                    return Trouble(message["trouble"])
                if "warning" in message:
                    _relay_warning(item, *message["warning"])
                    continue
                if "done" in message:
                    running.discard(rank)
                    continue
                findings[rank].append(report := reports.restored(self._config, message["report"]))
                if reports.stopped_early([report]):
                    now = time.monotonic()
                    deadline = min(deadline, now + GRACE_SECONDS + (now - began))
                    why = f"after rank {rank} had left the test"
        return Trouble(_describe_hang(job, sorted(running), why), follows=True) if running else None

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        while self._jobs:
            job = self._jobs.popitem()[1]
            job.close(0 if exitstatus == pytest.ExitCode.INTERRUPTED else GRACE_SECONDS)


def _setting(item: pytest.Item) -> marks.Setting | None:
    return None if item.get_closest_marker("skip") else marks.setting(item)


def _relay_warning(item: pytest.Item, text: str, file: str, line: int) -> None:
    warning = warnings.WarningMessage(UserWarning(text), UserWarning, file, line)
    found = {"warning_message": warning, "when": "runtest", "nodeid": item.nodeid, "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs=found)


def _describe_crash(job: Job, rank: int, status: int | None) -> str:
    if status is None:
        return f"The job of {job.size} rank(s) was aborted. It printed:\n{job.output()}"
    how = f"exited with status {status}"
    if status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    stack = _own_frames(job.stacks([rank], ask=False)[rank])
    return f"Crashed: rank {rank} of {job.size} {how}.\n{stack}"


def _describe_hang(job: Job, ranks: list[int], why: str) -> str:
    stacks = {rank: _own_frames(stack) for rank, stack in job.stacks(ranks, ask=True).items()}
    waiting = [rank for rank in ranks if "distmat/comm/" in stacks[rank].partition("\n")[0]]
    busy = [rank for rank in ranks if rank not in waiting]
    lines = [f"Hung: {name_ranks(busy or waiting)} of {job.size} did not finish {why}."]
    if busy and waiting:
        lines.append(f"Waiting in a collective: {name_ranks(waiting)}.")
    if finished := set(range(job.size)) - set(ranks):
        lines.append(f"Done with the test: {name_ranks(finished)}.")
    return "\n".join(lines + [f"\nRank {r}, innermost call first:\n{stacks[r]}" for r in ranks])


def _own_frames(dump: str) -> str:
    """The frames of a faulthandler dump's last thread, the main one, that lie above pytest's."""
    main_thread = re.split(r"(?i)thread 0x.*\n", dump)[-1]
    frames = [line for line in main_thread.splitlines() if line.startswith("  File")]
    count = next((k for k, frame in enumerate(frames) if "/_pytest/" in frame), len(frames))
    return "\n".join(frames[:count])
