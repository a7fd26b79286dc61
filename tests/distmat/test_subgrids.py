"""A copy between two sub-grids keeps every entry, whatever their ranks, shapes and layouts."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from distmat import MC, MR, STAR, VC, DistMatrix, DistTensor, Grid, copy, simulate, trace
from distmat.layout.distribution import PAIRS
from distmat.layout.mesh import divisors
from tests.support.grids import message_on_all_ranks


def random_subgrid(grid, rng):
    ranks = rng.sample(range(grid.size), rng.randint(1, grid.size))
    return rng.choice([grid, *[grid.subgrid(ranks, rng.choice(divisors(len(ranks))))] * 4])


@pytest.mark.parametrize("seed", range(4))
def test_any_pair_goes_to_any_pair_on_any_ranks(seed):
    def work(comm):
        grid, rng = Grid(comm), random.Random(seed)
        for _ in range(25):
            x = np.arange(1.0, 36).reshape(5, 7)[: rng.randint(0, 5), : rng.randint(1, 7)]
            a = DistMatrix.from_numpy(x, random_subgrid(grid, rng), rng.choice(PAIRS))
            copy(a, b := DistMatrix(random_subgrid(grid, rng), rng.choice(PAIRS), "float32"))
            rows, cols = b.indices
            assert_array_equal(b.local, x[np.ix_(rows, cols)])
            assert b.grid.in_grid or not b.local.size
            assert_array_equal(b.gather(), x)

    simulate(6, work)


def test_tensors_get_their_halos_and_partial_matrices_their_sum():
    x = np.arange(60.0).reshape(2, 1, 5, 6)

    def work(comm):
        grid = Grid(comm)
        left, right = grid.subgrid([0, 1]), grid.subgrid([2, 3, 4])
        target = DistTensor(right, x.shape, {"height": 3}, halo=1)
        copy(DistTensor.from_numpy(x, left, {"width": 2}), target)
        assert_array_equal(target.local, x[np.ix_(*target.indices)])
        terms = DistMatrix.from_numpy(x[0, 0], left, (STAR, STAR))
        terms.partial = VC
        copy(terms, total := DistMatrix(right, (MC, MR)))
        assert_array_equal(total.gather(), 2 * x[0, 0])

    simulate(6, work)


def test_between_equal_grids_each_rank_sends_its_block_once():
    def work(comm):
        grid = Grid(comm)
        a = DistMatrix.from_numpy(np.ones((4, 6)), grid.subgrid([0, 1]))
        with trace() as traced:
            copy(a, DistMatrix(grid.subgrid([2, 3])))
        return traced.bytes_sent, traced.bytes_received

    assert simulate(5, work) == [(96, 0)] * 2 + [(0, 96)] * 2 + [(0, 0)]


def test_members_compute_by_themselves_and_others_are_told_that_they_cannot():
    def work(comm):
        a = DistMatrix.from_numpy(np.eye(3), half := Grid(comm).subgrid([1, 2]))
        if half.in_grid:
            return (a @ a).to_numpy().trace()
        for call in (a.to_numpy, a.sum, lambda: np.linalg.norm(a), lambda: a.get(0, 0)):
            with pytest.raises(ValueError, match="outside the sub-grid"):
                call()
        return None

    assert simulate(3, work) == [None, 3, 3]


@pytest.mark.parametrize("ranks", [[], [0, 0], [3], [-1]])
def test_bad_ranks_are_refused(ranks):
    message = message_on_all_ranks(ValueError, lambda comm: Grid(comm).subgrid(ranks))
    assert "distinct ranks from 0 to 2" in message
