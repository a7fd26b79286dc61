import copy as copy_module

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from distmat import (
    MC,
    MR,
    PAIRS,
    STAR,
    VC,
    DistMatrix,
    DistTensor,
    Grid,
    copy,
    entrywise_map,
    partial_sums,
    reduce,
    simulate,
    trace,
)
from distmat.layout.layout import as_slices
from layers import LayerNormalization
from tests.support.grids import on_grid
from tests.support.splits import random_groups

pytestmark = pytest.mark.usefixtures("reference_backend")


def random_tensor(rng, ranks, shape=None):
    """Often with empty blocks, and halos wider than a neighbour's block."""
    shape = shape or tuple(rng.integers(1, 6, rng.integers(2, 6)).tolist())
    halo = [tuple(pair) for pair in rng.integers(0, 4, (len(shape), 2)).tolist()]
    return rng.normal(size=shape), random_groups(rng, ranks, len(shape)), halo


def test_blocks_are_distconvs():
    def work(grid):
        tensor = DistTensor(grid, (3, 2, 7, 5), {"height": 3}, halo=2)
        return tensor.owned[0], tensor.owned[2], tensor.indices[2], tensor.local.shape

    found = on_grid((2, 3), work)
    assert found[1] == (range(2), range(3, 5), range(1, 7), (2, 2, 6, 5))
    assert found[3] == (range(2, 3), range(3), range(5), (1, 2, 5, 5))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6])
def test_shuffles_between_any_two_splits_and_any_matrix(ranks):
    def work(grid):
        rng = np.random.default_rng(ranks)
        for dist in PAIRS:
            array, groups, halo = random_tensor(rng, ranks)
            tensor = DistTensor.from_numpy(array, grid, groups, halo)
            _, *other = random_tensor(rng, ranks, array.shape)
            moved = tensor.redistribute(*other)
            assert_array_equal(moved.local, array[as_slices(moved.indices)], strict=True)
            assert_array_equal(moved.to_numpy(), array)
            matrix = tensor.to_matrix(dist)
            assert matrix.dist == dist
            assert_array_equal(matrix.to_numpy(), array.reshape(len(array), -1).T)
            assert_array_equal(
                DistTensor.from_matrix(matrix, array.shape[1:], *other).local, moved.local
            )

    on_grid((1 + (ranks > 3), ranks // (1 + (ranks > 3))), work)


def check_halos(grid, trials):
    rng = np.random.default_rng(grid.size)
    own = np.random.default_rng(grid.rank)
    for _ in range(trials):
        array, groups, halo = random_tensor(rng, grid.size)
        x = DistTensor(grid, array.shape, groups, halo=halo)
        x.local[...] = np.nan
        x.interior[...] = array[as_slices(x.owned)]
        x.exchange_halos()
        assert_array_equal(x.local, array[as_slices(x.indices)])

        y = x.like()
        y.local[...] = own.normal(size=y.local.shape)
        there = np.vdot(x.local, y.local)
        y.reduce_halos()
        sums = np.sum(grid.comm.allgather_object([there, np.vdot(x.interior, y.interior)]), axis=0)
        assert sums[0] == pytest.approx(sums[1], abs=1e-10)
        assert np.count_nonzero(y.local) == y.interior.size


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6])
def test_the_halo_exchange_fills_corners_and_passes_the_adjoint_identity(ranks):
    on_grid((ranks, 1), lambda grid: check_halos(grid, 25))


@pytest.mark.ranks(4)
def test_halos_under_mpi(grid):
    check_halos(grid, 25)


def test_a_halo_exchange_sends_just_the_halos():
    def work(grid):
        x = DistTensor.from_numpy(np.zeros((2, 3, 8, 5)), grid, {"height": 2}, halo=1)
        with trace() as traced:
            x.exchange_halos()
        assert "halo exchange" in str(x.route({"height": 2}, halo=1))
        return [(event.op, event.comm, event.bytes_sent) for event in traced.events]

    assert on_grid((4, 1), work) == [[("alltoall", "height", 3 * 5 * 8)]] * 4


def test_maps_and_reductions_take_any_splits(rng):
    a, b, row = rng.normal(size=(3, 2, 5)), rng.normal(size=(3, 1, 5)), rng.normal(size=(1, 3))

    def work(grid):
        x, y = (
            DistTensor.from_numpy(a, grid, (1, 2, 3), halo=1),
            DistTensor.from_numpy(b, grid, (2, 1, 3)),
        )
        z, scale = (
            DistTensor(grid, a.shape, {"channel": 3}),
            DistMatrix.from_numpy(row, grid, (STAR, VC)),
        )
        entrywise_map(lambda x, y, s, i: s * x + y + i, x, y, scale, z.index(2), out=z)
        assert_allclose(z.to_numpy(), row.T[:, None] * a + b + np.arange(5))
        assert_array_equal(
            reduce(lambda x: x, x, axis=(0, 2), op="max").to_numpy(), a.max((0, 2), keepdims=True)
        )
        copy(partial_sums(np.multiply, x, y, axis=1), y)
        assert_allclose(y.to_numpy(), (a * b).sum(axis=1, keepdims=True))
        assert_array_equal(x.view(-1, 1, 3).to_numpy(), a[..., 1:3])
        with pytest.raises(ValueError, match="no indices from 3 up to 6"):
            x.view(2, 3, 6)
        moment = reduce(np.multiply, x, x.index(-1), axis=np.int64(2))
        assert_allclose(moment.to_numpy()[..., 0], a @ np.arange(5))
        entrywise_map(np.add, x, x.to_matrix((MC, MR)), out=z)
        assert_array_equal(z.to_numpy(), 2 * a)

    on_grid((2, 3), work)


def test_the_four_phases_of_layer_normalization(rng):
    array, signal = rng.normal(size=(2, 3, 2, 4, 3))
    centred = array - array.mean((2, 3), keepdims=True)
    t = 1 / np.sqrt(array.var((2, 3), keepdims=True) + 0.1)
    along = (signal * centred).mean((2, 3), keepdims=True)

    def work(grid):
        x, dy = (DistTensor.from_numpy(a, grid, (1, 2, 3, 1)) for a in (array, signal))
        norm, y, dx = LayerNormalization(epsilon=0.1), x.like(), x.like()
        stats, dstats = norm.new_statistics(x, 1), norm.new_statistics(x, 1)
        with trace() as traced:
            norm.calculate_forward_stats(x, stats)
            norm.apply_normalization(x, stats, y)
            norm.calculate_backward_stats(x, dy, stats, dstats)
            norm.apply_grad(x, dy, stats, dstats, dx)
        assert [event.comm for event in traced.events] == ["height"] * 2
        assert_allclose(y.to_numpy(), centred * t)
        assert_allclose(
            dx.to_numpy(),
            t * (signal - signal.mean((2, 3), keepdims=True) - centred * t * t * along),
        )

    on_grid((2, 3), work)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"groups": (1, 1, 2)}, "2 width groups do not fit 1 rank"),
        ({"groups": {"depth": 1}}, "axes sample, channel, width"),
        ({"groups": 4}, "groups must be counts"),
        ({"groups": (1, 0, 1)}, "at least 1"),
        ({"groups": (1, 1, 1), "halo": [1]}, "each of the 3 axes"),
    ],
)
def test_bad_arguments(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        DistTensor(Grid(), (2, 3, 4), **arguments)


@pytest.mark.parametrize("duplicate", [copy_module.copy, copy_module.deepcopy, DistTensor.copy])
def test_a_copy_has_memory_of_its_own(duplicate):
    def work(comm):
        whole = np.arange(10.0).reshape(1, 1, 5, 2)
        tensor = DistTensor.from_numpy(whole, Grid(comm), {"height": 2}, halo=1)
        twin = duplicate(tensor)
        tensor.local[...] = 0
        np.testing.assert_array_equal(twin.to_numpy(), whole)
        with pytest.raises(AttributeError, match="no height or width"):
            _ = twin.height

    simulate(2, work)
