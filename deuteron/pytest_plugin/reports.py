"""Merging what each rank found in a test into the one set of reports that pytest shows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import pytest

Findings: TypeAlias = dict[int, list[pytest.TestReport]]
"""Each rank's reports so far: of set-up, call and teardown."""


ANY_FAILURE_EXPECTED = "any_failure_expected"
"""An attribute of a rank's report: the reason of an xfail mark that names no exception."""

NO_DEBUGGER = (
    "A debugger cannot reach ranks that have no keyboard. Use --showlocals to see their variables, "
    "ranks(1) with --pdb to debug one rank alone, or `mpiexec -n 2 pytest --pdb` to debug rank 0."
)


class Trouble(NamedTuple):
    """What went wrong outside any rank's report, such as a crash, and on which ranks.

    It `follows` if a rank that leaves the test early would be enough to cause it.
    """

    text: str
    ranks: Collection[int] = ()
    follows: bool = False


def stray_trouble(strays: Sequence[str], size: int) -> Trouble | None:
    advice = "Receive every message, and call each collective on all ranks, before the test ends."
    text = f"Stray message: {'; '.join(strays)}.\n{advice}"
    return Trouble(text, range(size), follows=True) if strays else None


def serialized(config: pytest.Config, report: pytest.TestReport) -> Any:
    return config.hook.pytest_report_to_serializable(config=config, report=report)


def restored(config: pytest.Config, data: Any) -> pytest.TestReport:
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(
        config=config, data=data
    )
    if report.skipped and isinstance(report.longrepr, list):  # JSON has no tuples
        report.longrepr = tuple(report.longrepr)
    return report


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    return report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext


def _is_subtest(report: pytest.TestReport) -> bool:
    return hasattr(report, "context")


def _is_xfail(report: pytest.TestReport) -> bool:
    return report.skipped and hasattr(report, "wasxfail")


def _is_strict_xpass(report: pytest.TestReport) -> bool:
    words = "[XPASS(strict)]", "Unexpected success"  # pytest's and unittest's
    return report.failed and report.longreprtext.startswith(words)


def has_failed(own: Iterable[pytest.TestReport]) -> bool:
    """Tell whether a rank left the test by an unexpected exception, which nothing outweighs."""
    return any(r.failed and not _is_subtest(r) and not _is_strict_xpass(r) for r in own)


def has_xfailed(own: Iterable[pytest.TestReport]) -> bool:
    return any(_is_xfail(report) and not _is_subtest(report) for report in own)


def expectation(findings: Findings, ranks: Collection[int]) -> str | None:
    """Return why any failure of these ranks is expected, if all that have reported expect it."""
    latest = [report for rank in ranks for report in findings[rank][-1:]]
    reasons = [getattr(report, ANY_FAILURE_EXPECTED, None) for report in latest]
    return reasons[0] if reasons and None not in reasons else None


def merge(
    item: pytest.Item,
    findings: Findings,
    trouble: Trouble | None,
    unreported: Sequence[tuple[str, str]] = (),
) -> list[pytest.TestReport]:
    """Pick the worst result of any rank's set-up or call, and the worst teardown."""
    size, phases = len(findings), {rank: _by_phase(item, own) for rank, own in findings.items()}
    results = {rank: own.get("call") or own["setup"] for rank, own in phases.items() if own}
    teardowns = {rank: own["teardown"] for rank, own in phases.items() if "teardown" in own}
    xfailed = any(map(_is_xfail, results.values()))
    expected = expectation(findings, trouble.ranks) if trouble else None
    if xfailed or expected is not None:  # one rank's failure is the whole test's
        for report in filter(_is_strict_xpass, results.values()):
            report.outcome, report.longrepr = "passed", None
    result = _worst(results, size) or own_report(item, "setup")
    teardown = _worst(teardowns, size) or own_report(item, "teardown")
    result.sections += unreported
    if trouble is not None:
        if result.failed or (xfailed and (trouble.follows or expected is not None)):
            result.sections.append(("The other ranks", trouble.text))
        else:
            result = _overruled(item, result, trouble, expected)
    if result.when == "setup":
        return [result, teardown]
    setups = {rank: own["setup"] for rank, own in phases.items() if "setup" in own}
    setup = own_report(item, "setup")
    setup.duration = max((r.duration for r in setups.values() if r is not result), default=0)
    return [setup, result, teardown]


def _overruled(
    item: pytest.Item, result: pytest.TestReport, trouble: Trouble, expected: str | None
) -> pytest.TestReport:
    """Make the trouble the test's result, in place of a pass or a skip."""
    report = own_report(item, "call", trouble.text)
    report.sections, report.duration = result.sections, result.duration
    if result.skipped:
        why = f"Xfailed: {result.wasxfail}" if _is_xfail(result) else reason(result)
        advice = "If the others need that rank, leave the test on all ranks." * trouble.follows
        report.longrepr = f"{trouble.text}\n\n{why}\n{advice}"
    elif expected is not None:
        report.outcome, report.wasxfail = "skipped", expected
    return report


def _by_phase(item: pytest.Item, own: list[pytest.TestReport]) -> dict[str, pytest.TestReport]:
    """Sort a rank's reports by phase. The failures of its subtests become that of the call."""
    phases: dict[str, pytest.TestReport] = {r.when: r for r in own if not _is_subtest(r)}
    for report in own:
        if _is_subtest(report) and report.failed:
            call = phases.setdefault("call", own_report(item, "call"))
            fail(call, f"{report.head_line}\n{report.longreprtext}")
    return phases


def _worst(found: Mapping[int, pytest.TestReport], size: int) -> pytest.TestReport | None:
    if not found:
        return None
    failed = sorted(rank for rank, report in found.items() if report.failed)
    xfailed = sorted(rank for rank, report in found.items() if _is_xfail(report))
    skipped = xfailed or sorted(rank for rank, report in found.items() if report.skipped)
    report = found[(failed or skipped or sorted(found))[0]]
    report.duration = max(other.duration for other in found.values())
    report.sections = [
        (f"{title} on rank {rank}", text)
        for rank in sorted(found)
        for title, text in found[rank].sections
    ]
    if failed:
        for rank in failed[1:]:
            if _last_line(found[rank]) != _last_line(report):
                report.sections.append((f"Failure on rank {rank}", found[rank].longreprtext))
        _sign(report, f"{name_ranks(failed)} of {size}", failed[0])
    elif 0 < len(skipped) < size:
        if xfailed:
            report.wasxfail += f" [{name_ranks(skipped)} of {size}]"
        elif isinstance(report.longrepr, tuple):
            path, line, reason = report.longrepr
            report.longrepr = path, line, f"{reason} [{name_ranks(skipped)} of {size}]"
    return report


def _last_line(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return report.longreprtext if crash is None else f"{crash.path}:{crash.lineno} {crash.message}"


def _sign(report: pytest.TestReport, ranks: str, shown: int) -> None:
    """Put the ranks both under the traceback and in the summary's one line."""
    details: Any = report.longrepr
    if getattr(details, "reprcrash", None) is None or not hasattr(details, "addsection"):
        report.longrepr = f"Failed on {ranks}: {report.longreprtext}"
        return
    details.addsection(f"Failed on {ranks}", f"The traceback above is from rank {shown}.")
    details.reprcrash.message = f"[{ranks}] {details.reprcrash.message}"


def own_report(item: pytest.Item, phase: Any, failure: str | None = None) -> pytest.TestReport:
    """Make a report in this process, for a phase that no rank has reported."""
    outcome: Any = "passed" if failure is None else "failed"
    keywords: Any = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, failure, phase)


def fail(report: pytest.TestReport, failure: str) -> None:
    """Add a failure to a report, whatever its outcome was."""
    report.longrepr = f"{report.longreprtext}\n{failure}" if report.failed else failure
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)  # pytest would not count it


def tear_down(session: pytest.Session, nextitem: pytest.Item | None) -> str | None:
    """End this process's fixtures that the next test does not need. Returns any failure."""
    state = session._setupstate
    ending = pytest.CallInfo.from_call(lambda: state.teardown_exact(nextitem), "teardown")
    return None if ending.excinfo is None else str(ending.excinfo.getrepr(style="short"))


def publish(item: pytest.Item, reports: Iterable[pytest.TestReport]) -> None:
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
