"""Merging what each rank found in a test into the one set of reports that pytest shows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import pytest

Findings: TypeAlias = dict[int, list[pytest.TestReport]]
"""Each rank's reports so far: of set-up, call and teardown."""


class Trouble(NamedTuple):
    """What kept ranks from finishing a test. It `follows` if they waited for one that had left."""

    text: str
    follows: bool = False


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


def reason(report: pytest.TestReport) -> str:
    return report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext


def is_subtest(report: pytest.TestReport) -> bool:
    return hasattr(report, "context")


def stopped_early(reports: Iterable[pytest.TestReport]) -> bool:
    """Whether a rank left the test by an exception, and so may have left others waiting."""
    return not all(report.passed or is_subtest(report) for report in reports)


def merge(
    item: pytest.Item, findings: Findings, trouble: Trouble | None
) -> list[pytest.TestReport]:
    """The worst outcome of each phase."""
    merged: list[pytest.TestReport] = []
    findings = {rank: _without_subtests(own) for rank, own in findings.items()}
    for phase in ("setup", "call", "teardown"):
        found = {rank: r for rank, own in findings.items() for r in own if r.when == phase}
        settled = any(not report.passed for report in merged)
        if settled and phase == "call":
            continue
        if report := _worst(found, len(findings)):
            merged.append(report)
    if trouble is not None:
        causes = [r for r in merged if r.failed or (r.skipped and trouble.follows)]
        if causes:
            causes[0].sections.append(("The other ranks", trouble.text))
        else:
            merged = [own_report(item, "setup"), own_report(item, "call", trouble.text)]
    if merged[-1].when != "teardown":
        merged.append(own_report(item, "teardown"))
    return merged


def _without_subtests(own: list[pytest.TestReport]) -> list[pytest.TestReport]:
    """Their failures become that of the test."""
    failures = [report.longreprtext for report in own if is_subtest(report) and report.failed]
    own = [report for report in own if not is_subtest(report)]
    for report in own:
        if failures and report.when == "call":
            report.outcome, report.longrepr = "failed", "\n".join([reason(report), *failures])
    return own


def _worst(found: Mapping[int, pytest.TestReport], size: int) -> pytest.TestReport | None:
    failed = sorted(rank for rank, report in found.items() if report.failed)
    skipped = sorted(rank for rank, report in found.items() if report.skipped)
    if not found:
        return None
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
        if hasattr(report, "wasxfail"):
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
    """A report that no rank made."""
    outcome: Any = "passed" if failure is None else "failed"
    keywords: Any = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, failure, phase)


def publish(item: pytest.Item, reports: Iterable[pytest.TestReport]) -> None:
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
