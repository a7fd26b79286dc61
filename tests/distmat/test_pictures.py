"""Pictures show who really holds each entry, and what a route really sends."""

import itertools
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextPath

from distmat import MC, MR, PAIRS, STAR, DistMatrix, DistTensor, Grid, pictures, trace
from distmat.comm.world import planned_world
from distmat.pictures.palette import colour
from tests.support.grids import on_grid, shape_id
from tests.support.ownership import numbered, random_placement, shard

pytestmark = pytest.mark.usefixtures("reference_backend")

SVG = "{http://www.w3.org/2000/svg}"
KINDS = {"alltoall": "all-to-all", "allgather": "all-gather", "sendrecv": "permute"}


def words_in(svg):
    return [node.text for node in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def tables_in(svg):
    """Each table's rows of cells, as lists of labels. A label must lie on its rank's colour."""
    root = ElementTree.fromstring(svg)
    stamps = {f"#{node.get('id')}": node for node in root.find(f"{SVG}defs")}

    def used_by(node, place):
        return [stamps[use.get("href")] for use in node if use.get(place)]

    def labels(cell):
        found = [node.text for node in cell.iter(f"{SVG}text")]
        fills = [node.get("fill") for node in cell.iter(f"{SVG}path")]
        assert fills == [colour(int(label.strip("()+"))) for label in found]
        return found

    return [
        [[labels(cell) for cell in used_by(row, "x")] for row in used_by(table, "y")]
        for table in root.iter(f"{SVG}g")
        if table.get("text-anchor")
    ]


def holders(whole, parts):
    """For each entry of a matrix of distinct numbers, the ranks whose part has it."""
    return [[[r for r, part in enumerate(parts) if x in part] for x in row] for row in whole]


def as_ranks(table):
    return [[sorted(map(int, cell)) for cell in row] for row in table]


@pytest.mark.parametrize("order", ["column", "row"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (2, 3), (2, 4)], ids=shape_id)
def test_a_matrix_shows_its_owners(shape, order):
    whole = numbered(5, 6)

    def work(grid):
        rng, results = np.random.default_rng(0), []
        for pair in PAIRS:
            place = random_placement(rng, pair, grid)
            a = DistMatrix(grid, pair, shape=whole.shape, **place)
            with trace() as t:
                drawn = (a._repr_svg_(), pictures.text(a)) if grid.rank == 0 else None
            assert t.events == []
            results.append((drawn, shard(whole, pair, place["align"], place["root"], grid)))
        return results

    for of_ranks in zip(*on_grid(shape, work, order), strict=True):
        ((svg, text), *_), parts = zip(*of_ranks, strict=True)
        printed = [[cell.split(",") for cell in line.split()] for line in text.splitlines()[2:7]]
        assert as_ranks(tables_in(svg)[0]) == as_ranks(printed) == holders(whole, parts)


@pytest.mark.parametrize("halo", [0, 1, 3])
@pytest.mark.parametrize("groups", [{"height": 2, "width": 2}, {"height": 4}], ids=str)
def test_a_tensor_shows_its_blocks_and_halos(groups, halo):
    whole = numbered(7, 5)

    def work(grid):
        x = DistTensor.from_numpy(whole[None, None], grid, groups, halo=halo)
        x.exchange_halos()
        return x._repr_svg_(), x.interior.copy(), np.setdiff1d(x.local, x.interior)

    (svg, *_), blocks, halos = zip(*on_grid((2, 2), work), strict=True)
    (table,) = tables_in(svg)
    assert as_ranks([[cell[:1] for cell in row] for row in table]) == holders(whole, blocks)
    in_brackets = [[[label.strip("()") for label in cell[1:]] for cell in row] for row in table]
    assert as_ranks(in_brackets) == holders(whole, halos)


@pytest.mark.parametrize(("order", "rows"), [("column", "024 135"), ("row", "012 345")])
def test_a_grid_shows_where_its_ranks_stand(order, rows):
    svg = Grid(planned_world(6), 2, order)._repr_svg_()
    assert tables_in(svg) == [[[[rank] for rank in row] for row in rows.split()]]


@pytest.mark.parametrize("shape", [(2, 2), (2, 3)], ids=shape_id)
def test_a_route_shows_what_is_sent_and_where_it_ends(shape):
    whole = numbered(5, 7)

    def work(grid):
        rng, results = np.random.default_rng(0), []
        for source, target in itertools.product(PAIRS, PAIRS):
            a = DistMatrix.from_numpy(whole, grid, source, **random_placement(rng, source, grid))
            with trace() as t:
                b = a.redistribute(target)
            svg = a.route(target)._repr_svg_() if grid.rank == 0 else None
            results.append((svg, t.events, b.local))
        return results

    for of_ranks in zip(*on_grid(shape, work), strict=True):
        (svg, *_), events, parts = zip(*of_ranks, strict=True)
        steps = re.findall(r"\d\. (\S+) on (\w+)[ a-z]*: (\d+) word", " ".join(words_in(svg)))
        busiest = {}
        for event in itertools.chain(*events):
            step = KINDS[event.op], event.comm
            busiest[step] = max(busiest.get(step, 0), event.bytes_received // 8)
        assert {(op, comm): int(words) for op, comm, words in steps} == busiest
        panels = [table for table in tables_in(svg) if len(table) == len(whole)]
        assert as_ranks(panels[-1]) == holders(whole, parts)


@pytest.mark.parametrize(
    ("title", "shown"),
    [
        ("</title><script>alert(1)</script>", None),
        ("a & b &amp; ]]> <!--", None),
        ('"onload="x" \'y\'', None),
        ("a\0b\x1bc\ud800d\uffffe", "a b c d e"),
    ],
    ids=["tags", "entities", "quotes", "controls"],
)
def test_a_title_stays_text(title, shown):
    grid = Grid(planned_world(2))
    svg = pictures.svg(grid, title)
    root, plain = (ElementTree.fromstring(s.encode()) for s in (svg, pictures.svg(grid, "plain")))
    assert root.find(f"{SVG}title").text == (shown or title)
    assert (shown or title) in words_in(svg)
    assert [(n.tag, list(n.attrib)) for n in root.iter()] == [
        (n.tag, list(n.attrib)) for n in plain.iter()
    ]


@pytest.mark.parametrize("word", ["W", "GOOD_NAME", "command ", "0", "[MC,MR] → "])
def test_a_long_title_fits(word):
    root = ElementTree.fromstring(pictures.svg(Grid(planned_world(2)), word * 90))
    title = next(node for node in root.iter(f"{SVG}g") if node.get("font-weight") == "bold")
    wide_font = FontProperties(family="DejaVu Sans", weight="bold", size=title.get("font-size"))
    longest = max(
        TextPath((0, 0), line.text, prop=wide_font).vertices[:, 0].max() for line in title
    )
    margin = 16
    assert margin + longest < int(root.get("width"))


def test_a_large_matrix_shows_a_corner_and_says_so():
    grid = Grid(planned_world(64 * 64), 64)
    split = pictures.text(DistMatrix(grid, (MC, MR), shape=(640, 640)))
    assert "Only the top-left 16×16 corner of 640×640 is drawn." in split
    assert split.splitlines()[3].split()[:3] == ["1", "65", "129"]
    copied = pictures.text(DistMatrix(grid, (STAR, STAR), shape=(640, 640)))
    assert copied.splitlines()[2].split()[0] == "0,1,…,4095"
    assert max(map(len, copied.splitlines()[2:8])) <= 100


def test_an_empty_matrix_says_so():
    assert "There are no entries." in words_in(DistMatrix(Grid(planned_world(2)))._repr_svg_())


def test_an_array_is_refused():
    with pytest.raises(TypeError, match="cannot draw a ndarray; pass a DistMatrix"):
        pictures.svg(np.ones((2, 2)))
