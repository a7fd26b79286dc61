"""What each process has collected, and how that differs between them."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from typing import Any

import pytest

from deuteron.pytest_plugin import marks, reports

_CHILDREN = pytest.StashKey[dict[str, set[str]]]()
_PROBLEMS = pytest.StashKey[dict[pytest.Collector, str]]()
MOST_RANKS_TO_SKIP = 4  # a test may be skipped because this machine is too small for it

ADVICE = (
    "Every process must collect the same tests with the same ids, so these must not depend on the "
    "rank, the number of ranks or chance. Loop inside the test, or skip with a skipif mark."
)


class SkippedModule(pytest.Item):
    """This test stands for a module that skipped itself, to see whether the ranks skip it too."""

    reason: str

    def runtest(self) -> None:
        raise pytest.skip.Exception(self.reason, _use_item_location=True)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


def note(collector: pytest.Collector, report: pytest.CollectReport) -> None:
    """Keep what a file or a class holds, before any option selects from it."""
    if not isinstance(collector, pytest.Module | pytest.Class):
        return
    children = collector.config.stash.setdefault(_CHILDREN, {})
    if not report.passed:
        text = reports.reason(report)
        collector.config.stash.setdefault(_PROBLEMS, {})[collector] = text
        is_first = collector.nodeid not in children  # doctests have a collector of their own
        if is_first and report.skipped and (uses := _uses(collector, "ranks")):
            item = _stand_in(collector, text.removeprefix("Skipped: "), uses)
            report.outcome, report.longrepr, report.result = "passed", None, [item]
    elif type(collector) is pytest.Module and (hidden := _hidden_tests(collector)):
        reason = "it defines tests only for some ranks, or numbers of ranks"
        report.result.append(_stand_in(collector, reason, hidden))
    children.setdefault(collector.nodeid, set()).update(node.nodeid for node in report.result)


def _stand_in(module: pytest.Collector, reason: str, uses: list[str]) -> SkippedModule:
    item = SkippedModule.from_parent(module, name="module")
    item.reason = reason
    counts = [int(count) for count in re.findall(r"\b[1-9]\d*", " ".join(uses))]
    item.add_marker(pytest.mark.ranks(min(max(counts, default=2), MOST_RANKS_TO_SKIP)))
    return item


def _hidden_tests(module: pytest.Module) -> list[str]:
    """Find the counts of marked tests that an `if` on a size or a rank has left undefined."""
    if module.path.suffix != ".py" or not _uses(module, "ranks"):
        return []
    return [
        counts
        for branch in ast.parse(module.path.read_bytes()).body
        if isinstance(branch, ast.If) and re.search("(?i)size|rank", ast.unparse(branch.test))
        for test in branch.body + branch.orelse
        if isinstance(test, ast.FunctionDef | ast.ClassDef) and not hasattr(module.obj, test.name)
        for counts in re.findall(r"mark\.ranks\(([\d, ]*)", ast.unparse(test))
    ]


def _uses(collector: pytest.Collector, mark: str) -> list[str]:
    """Find the counts of each use of a mark in the source, since the module cannot be asked."""
    return re.findall(rf"mark\.{mark}\b\(?([\d, ]*)", collector.path.read_text(errors="replace"))


def may_have_missed(config: pytest.Config, mark: str) -> bool:
    """Tell whether a file that this process could not collect seems to use the mark."""
    return any(_uses(node, mark) for node in config.stash.get(_PROBLEMS, {}))


def problems(config: pytest.Config) -> dict[str, str]:
    """Return the error or the reason for skipping, for each file that has one."""
    return {file_of(node.nodeid): text for node, text in config.stash.get(_PROBLEMS, {}).items()}


def file_of(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def lineages(items: Iterable[pytest.Item], ranks: int) -> list[list[str]]:
    """List, for each test on this many ranks, the ids of its parents and then its own."""
    return [
        [node.nodeid for node in item.listchain()]
        for item in items
        if (setting := marks.setting(item)) and setting.ranks == ranks
    ]


def compare_with_ranks(
    config: pytest.Config,
    wanted: set[str],
    collected: Mapping[int, tuple[list[list[str]], dict[str, str]]],
) -> dict[str, str]:
    """Return an error for each file that the ranks collect otherwise than their controller.

    `collected` has each rank's `lineages` and `problems`. A test that only they have may just be
    deselected here, so it counts only if this process looked into its parent and did not see it.
    """
    children = config.stash.get(_CHILDREN, {})
    missing, extra = set[str](), set[str]()
    for tests, _ in collected.values():
        missing |= wanted - {lineage[-1] for lineage in tests}
        for lineage in tests:
            if any(child not in children.get(node, [child]) for node, child in pairwise(lineage)):
                extra.add(lineage[-1])
    causes = {"Before the ranks start": problems(config)}
    causes |= {f"On rank {rank}": theirs for rank, (_, theirs) in sorted(collected.items())}
    differences = {
        "Missing on one rank or more": missing,
        "On the ranks, but not in the single process that starts them": extra,
    }
    return {
        file: describe(
            {title: [i for i in ids if file_of(i) == file] for title, ids in differences.items()},
            {where: theirs.get(file, "") for where, theirs in causes.items()},
        )
        for file in map(file_of, missing | extra)
    }


def describe(differences: Mapping[str, Collection[str]], causes: Mapping[str, str]) -> str:
    """Make one error from the ids under each title, and from each process's problem."""
    lines = ["The ranks collect different tests."]
    for title, ids in differences.items():
        more = f", and {len(ids) - 5} more" * (len(ids) > 5)
        lines += [f"{title}: {', '.join(sorted(ids)[:5])}{more}"] * bool(ids)
    first = {text: where for where, text in reversed(list(causes.items())) if text}
    return "\n".join([*lines, *(f"{where}: {text}" for text, where in first.items()), ADVICE])
