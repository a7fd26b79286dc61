"""The table of C++ names and ours names things that exist, and says the same in both directions."""

import pkgutil
import re

import distmat
from tests.support import jobs

PAGE = (jobs.ROOT / "docs" / "names.md").read_text("utf-8")


def pairs_in(text):
    """Each row's first name, with each name in its second cell."""
    rows = re.findall(r"(?m)^\| `([^`]+)` \|([^|]*)\|", text)
    assert len(rows) == len(re.findall(r"(?m)^\| (?!C\+\+ \||Ours \|)", text)), "a row is malformed"
    return [(first, name) for first, cell in rows for name in re.findall(r"`([^`]+)`", cell)]


TO_OURS, TO_CPP = map(pairs_in, PAGE.split("\n## From ours to C++\n"))


def test_our_names_exist():
    (grid,) = distmat.simulate(1, distmat.Grid)  # the class lacks what its constructor sets

    def missing(name):
        path, _, attribute = name.rpartition(".")
        owner = grid if path == "distmat.Grid" else pkgutil.resolve_name(path)
        return not hasattr(owner, attribute)

    assert ("El::Grid", "distmat.Grid") in TO_OURS
    assert [ours for _, ours in TO_OURS if missing(ours)] == []


def test_both_directions_hold_the_same_pairs():
    assert sorted(TO_OURS) == sorted((cpp, ours) for ours, cpp in TO_CPP)


def test_a_cpp_name_has_one_row():
    names = [cpp for cpp, _ in TO_OURS]
    assert sorted(names) == sorted(set(names))


def test_our_names_are_in_alphabetical_order():
    names = [ours for ours, _ in TO_CPP]
    assert names == sorted(names, key=str.lower)
