"""All 196 redistributions, shard by shard, and what they cost."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnlib
from distmat import (
    CIRC,
    MC,
    MD,
    MR,
    PAIRS,
    STAR,
    VC,
    VR,
    DistMatrix,
    Grid,
    axpy_contract,
    contract,
    copy,
    trace,
)
from distmat.layout.layout import box_size
from tests.support.grids import on_grid, shape_id
from tests.support.ownership import (
    assert_holds,
    numbered,
    placed,
    placed_view,
    random_placement,
    shard,
)

GRIDS = [(1, 1), (1, 3), (2, 2), (2, 3), (2, 4)]
SIZES = [(0, 0), (0, 5), (4, 0), (1, 1), (1, 9), (9, 1), (5, 7), (11, 13)]


def check(rng, grid, size, source_pair, target_pair, strided):
    array = numbered(*size)
    if strided:
        source, _ = placed_view(rng, array, grid, source_pair)
        target, parent = placed_view(rng, 0 * array, grid, target_pair)
        copy(source, target)
        assert (parent.local == -1).sum() == parent.local.size - target.local.size
    else:
        source = placed(rng, array, grid, source_pair)
        placement = random_placement(rng, target_pair, grid)
        target = source.redistribute(target_pair, **placement)
        assert (target.col_align, target.row_align) == placement["align"]
        assert target.root == placement["root"]
        assert target.local.flags.f_contiguous
    assert target.dist == target_pair
    assert_holds(source, array)
    assert_holds(target, array)


def sweep(grid):
    rng = np.random.default_rng(grid.size)
    for pairs in itertools.product(PAIRS, repeat=2):
        check(rng, grid, SIZES[-1], *pairs, strided=False)
        check(rng, grid, SIZES[rng.integers(len(SIZES))], *pairs, strided=rng.random() < 0.7)


@pytest.mark.parametrize("shape", GRIDS, ids=shape_id)
@pytest.mark.sweep
def test_all_pairs_on_simulated_ranks(shape, reference_backend):
    assert len(set(PAIRS)) == 14
    on_grid(shape, sweep)


@pytest.mark.parametrize("backend", ["numpy", "openmp"])
@pytest.mark.parametrize("shape", [(2, 5), (11, 1)], ids=shape_id)
@pytest.mark.sweep(every=4)
def test_among_many_ranks_evenly_spaced_pieces_are_packed_together(shape, backend):
    def work(grid):
        rng = np.random.default_rng(0)
        with dnnlib.using(backend):
            for _ in range(30):
                pairs = (PAIRS[k] for k in rng.integers(len(PAIRS), size=2))
                check(rng, grid, (37, 25), *pairs, strided=rng.random() < 0.5)

    on_grid(shape, work)


@pytest.mark.ranks(1, 3, 4, 6, 8)
@pytest.mark.drill
def test_all_pairs_under_mpi(grid):
    sweep(Grid(height={4: 2, 6: 2, 8: 2}.get(grid.size, 1)))


@settings(max_examples=300)
@given(
    shape=st.sampled_from([*GRIDS, (3, 2), (4, 1), (3, 3), (4, 6)]),
    order=st.sampled_from(["column", "row"]),
    size=st.tuples(st.integers(0, 14), st.integers(0, 14)),
    pairs=st.tuples(st.sampled_from(PAIRS), st.sampled_from(PAIRS)),
    strided=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_any_redistribution(shape, order, size, pairs, strided, seed):
    on_grid(shape, lambda g: check(np.random.default_rng(seed), g, size, *pairs, strided), order)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "uint64", "float32", "complex128"])
@pytest.mark.sweep
def test_every_dtype_and_memory_order_arrives_unchanged(grid, dtype):
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2 if dtype == "bool" else 100, (10, 21 * np.dtype(dtype).itemsize))
    wide = bits.astype(np.uint8).view(dtype)
    swapped = wide.astype(wide.dtype.newbyteorder())
    for array in (wide, np.asfortranarray(wide), wide[::-2, 1::3], swapped):
        moved = placed(rng, array, grid, (MC, MR)).redistribute((STAR, VR))
        assert_holds(moved, array)
        assert np.array_equal(moved.redistribute((CIRC, CIRC), root=3).to_numpy(), array)


def sheet_words(target, m, n, grid):
    """What Elemental's routes from [MC,MR] bring to a rank, at most."""
    r, c, p = grid.height, grid.width, grid.size

    def up(extent, stride):
        return math.ceil(extent / stride)

    to_star_vr = (r - 1) * up(m, r) * up(n, p)
    own_width = len(range(grid.vc_rank, n, p))
    return {
        (MC, STAR): (c - 1) * up(m, r) * up(n, c),
        (STAR, MR): (r - 1) * up(m, r) * up(n, c),
        (STAR, STAR): (p - 1) * up(m, r) * up(n, c),
        (VC, STAR): (c - 1) * up(m, p) * up(n, c),
        (STAR, VR): to_star_vr,
        (STAR, VC): to_star_vr + m * own_width * (grid.vc_rank != grid.vr_rank),
    }[target]


@pytest.mark.parametrize("shape", GRIDS, ids=shape_id)
@pytest.mark.parametrize("size", [(5, 7), (24, 48), (1, 13), (25, 3)])
def test_traffic_is_within_elementals_word_counts(shape, size, reference_backend):
    def work(grid):
        a = DistMatrix.from_numpy(numbered(*size), grid)
        for target in (MC, STAR), (STAR, MR), (STAR, STAR), (VC, STAR), (STAR, VR), (STAR, VC):
            with trace() as t:
                a.redistribute(target)
            assert t.bytes_received <= 8 * sheet_words(target, *size, grid)

    on_grid(shape, work)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ((STAR, STAR), (MC, MR), []),
        ((MC, STAR), (VC, STAR), []),
        ((MC, MR), (MC, MR), []),
        ((STAR, STAR), (CIRC, CIRC), []),
        ((STAR, STAR), (MD, STAR), []),
        ((MD, STAR), (STAR, STAR), [("allgather", "MD")]),
        ((MC, MR), (MD, STAR), [("alltoall", "all")]),
        ((MC, MR), (MC, STAR), [("allgather", "MR")]),
        ((MC, MR), (STAR, MR), [("allgather", "MC")]),
        ((MC, MR), (STAR, STAR), [("allgather", "VC")]),
        ((VC, STAR), (MC, STAR), [("allgather", "MR")]),
        ((MC, MR), (VC, STAR), [("alltoall", "MR")]),
        ((STAR, VR), (MC, MR), [("alltoall", "MC")]),
        ((VC, STAR), (VR, STAR), [("sendrecv", "VC")]),
    ],
)
def test_routes_use_elementals_collectives(source, target, expected, reference_backend):
    def work(grid):
        a = placed(np.random.default_rng(1), numbered(7, 9), grid, source)
        with trace() as t:
            a.redistribute(target)
        return [(event.op, event.comm) for event in t.events]

    assert on_grid((2, 3), work) == [expected] * 6


@pytest.mark.parametrize("shape", [(2, 3), (2, 4)], ids=shape_id)
@pytest.mark.sweep
def test_routes_hold_no_more_than_their_ends_and_cost_what_they_say(shape, reference_backend):
    size = (48, 24)

    def largest(layout):
        return max(box_size(layout.stored(size, rank)) for rank in layout.mesh.ranks)

    def work(grid):
        rng = np.random.default_rng(0)
        for source, target in itertools.product(PAIRS, repeat=2):
            a = placed(rng, numbered(*size), grid, source)
            placement = random_placement(rng, target, grid)
            route = a.route(target, **placement)
            with trace() as t:
                b = a.redistribute(target, **placement)
            assert t.bytes_received == 8 * route.words_to(grid.rank)
            assert t.bytes_received <= b.local.nbytes or len(route.moves) > 1
            for move in route.moves:
                assert largest(move.target) <= max(largest(a.layout), largest(b.layout))

    on_grid(shape, work)


def test_a_route_prints_its_moves_and_sends_nothing():
    def work(grid):
        with trace() as t:
            text = str(DistMatrix(grid, (MC, MR), shape=(6, 6)).route((VC, STAR)))
        assert not t.events
        return text

    assert on_grid((2, 3), work)[0].splitlines() == [
        "[MC,MR] → [VC,STAR], 6×6: 4 words per rank",
        "  all-to-all to [VC,STAR]: on MR, 4 words",
    ]


def test_a_route_between_meshes_prints_its_collective():
    route = on_grid((2, 3), lambda grid: DistMatrix(grid, shape=(6, 6)).route((MD, STAR)))[0]
    (_, move) = str(route).splitlines()
    assert move == "  all-to-all to [MD,STAR] at MDPerp=0: on all ranks, 4 words"


@pytest.mark.parametrize(
    ("source", "align", "target", "taken"),
    [
        ((MC, MR), (1, 2), (MC, MR), (1, 2)),
        ((MC, MR), (1, 2), (STAR, MR), (0, 2)),
        ((MC, STAR), (1, 0), (VC, STAR), (1, 0)),
        ((STAR, VR), (0, 5), (STAR, MR), (0, 2)),
        ((VC, STAR), (3, 0), (VR, STAR), (0, 0)),
        ((MD, STAR), (4, 0), (MD, STAR), (4, 0)),
    ],
)
def test_free_alignments_follow_the_source_and_stay_free(source, align, target, taken):
    def work(grid):
        a = DistMatrix.from_numpy(numbered(5, 7), grid, source, align)
        free, fixed = DistMatrix(grid, target), DistMatrix(grid, target, align=(0, 0))
        copy(a, free)
        copy(a, fixed)
        assert (free.col_align, free.row_align, free.col_constrained) == (*taken, False)
        assert (fixed.col_align, fixed.row_align) == (0, 0)
        assert_holds(fixed, numbered(5, 7))

    on_grid((2, 3), work)


def test_copying_between_overlapping_views():
    def work(grid):
        array = numbered(8, 8)
        a = DistMatrix.from_numpy(array, grid)
        copy(a[:6, :5], a[2:, 3:])
        array[2:, 3:] = array[:6, :5].copy()
        assert_holds(a, array)
        copy(a[1:, 2:].T, a)
        assert_holds(a, array[1:, 2:].T)

    on_grid((2, 3), work)


@pytest.mark.parametrize("shape", GRIDS, ids=shape_id)
@pytest.mark.parametrize(
    ("source", "target", "summed"),
    [
        ((MC, STAR), (MC, MR), "MR"),
        ((STAR, MR), (MC, MR), "MC"),
        ((MR, STAR), (MR, MC), "MC"),
        ((STAR, STAR), (MC, MR), "VC"),
        ((MC, STAR), (VC, STAR), "MR"),
        ((STAR, STAR), (MD, STAR), "VC"),
        ((MC, MR), (MC, MR), ""),
    ],
)
def test_contract_sums_the_replicas(shape, source, target, summed, reference_backend):
    def work(grid):
        rng, array = np.random.default_rng(0), numbered(5, 7)
        copies = {"MC": grid.height, "MR": grid.width, "VC": grid.size, "": 1}[summed]
        own = {"MC": grid.row, "MR": grid.col, "VC": grid.rank, "": 0}[summed]
        a = placed(rng, array, grid, source)
        a.assign(array * 10.0**own)  # replicas that differ, which from_numpy refuses
        total = array * sum(10.0**k for k in range(copies))
        b = DistMatrix(grid, target)
        with trace() as t:
            contract(a, b)
        assert_holds(b, total)
        if MD not in target:
            assert [event.op for event in t.events] == ["reduce_scatter"] * (copies > 1)
        c = placed(rng, array, grid, target)
        axpy_contract(-2, a, c)
        assert_holds(c, array - 2 * total)

    on_grid(shape, work)


def test_the_oracle_gives_elementals_worked_examples():
    def holders(pair, align=(0, 0), root=0, shape=(2, 3)):
        array = numbered(5, 7)
        shards = on_grid(shape, lambda grid: shard(array, pair, align, root, grid))
        ours = on_grid(shape, lambda g: DistMatrix.from_numpy(array, g, pair, align, root).local)
        assert all(map(np.array_equal, shards, ours))
        return sum(rank * np.isin(array, own) for rank, own in enumerate(ours)), ours

    owners, shards = holders((MC, MR), (1, 2))
    assert owners.tolist() == [[5, 1, 3, 5, 1, 3, 5], [4, 0, 2, 4, 0, 2, 4]] * 2 + [
        [5, 1, 3] * 2 + [5]
    ]
    assert [s.shape for s in shards] == [(2, 2), (3, 2), (2, 2), (3, 2), (2, 3), (3, 3)]
    assert holders((VC, STAR))[0][:, 0].tolist() == [0, 1, 2, 3, 4]
    assert holders((VC, STAR), (4, 0))[0][:, 0].tolist() == [4, 5, 0, 1, 2]
    assert holders((STAR, VR))[0][0].tolist() == [0, 2, 4, 1, 3, 5, 0]
    assert holders((STAR, VR), (0, 2))[0][0].tolist() == [4, 1, 3, 5, 0, 2, 4]
    assert holders((MD, STAR))[0][:, 0].tolist() == [0, 3, 4, 1, 2]
    assert holders((MD, STAR), (1, 0))[0][:, 0].tolist() == [3, 4, 1, 2, 5]
    owners, shards = holders((MD, STAR), root=1, shape=(2, 4))
    assert owners[:, 0].tolist() == [2, 5, 6, 1, 2]
    assert [rank for rank, s in enumerate(shards) if s.shape == (0, 0)] == [0, 3, 4, 7]


@pytest.mark.parametrize("shape", [(2, 1), (3, 1), (2, 2), (5, 1)], ids=shape_id)
@pytest.mark.sweep
def test_pieces_large_enough_to_share_a_loop(shape):
    def work(grid):
        rng, array = np.random.default_rng(0), numbered(263, 301, np.float32)
        a = placed(rng, array, grid, (VC, STAR))
        for pair in (STAR, VC), (MC, MR), (STAR, STAR):
            assert_holds(b := a.redistribute(pair), array)
            assert_holds(b.redistribute((VC, STAR)), array)
            assert_holds(a.T.redistribute(pair), array.T)

    on_grid(shape, work)
