"""What stops a run early and on all ranks: ranks that differ, a NaN loss, too little memory."""

import re

import numpy as np
import pytest
from numpy.testing import assert_equal

import deuteron as lbann
from distmat import CommunicationError, simulate
from tests.support import mlp
from tests.support.grids import message_on_all_ranks

pytestmark = pytest.mark.usefixtures("reference_backend")


def linear(width=2, activation=lbann.Relu, initializer=None, scale=1.0, epochs=1, **options):
    weights = lbann.Weights(initializer or lbann.HeNormalInitializer(), name="w")
    x = lbann.Input(data_field="samples", name="x")
    y = lbann.FullyConnected(x, num_neurons=width, weights=weights, name="fc", **options)
    term = lbann.LayerTerm(lbann.L2Norm2(activation(y, name="f"), name="loss"), scale)
    return lbann.Model(epochs, objective_function=term)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"width": 3}, '"fc" has num_neurons = 2 in rank 0, but 3 in rank 2'),
        ({"activation": lbann.Tanh}, '"f" has kind = Relu in rank 0, but Tanh in rank 2'),
        ({"data_layout": "model_parallel"}, '"fc" has distribution ='),
        ({"initializer": lbann.ValueInitializer(range(14))}, '"w" has initializer ='),
        ({"scale": 2}, "objective has terms ="),
        ({"epochs": 2}, "run has epochs = 1 in rank 0, but 2 in rank 2"),
        ({"count": 9}, "run has train samples = 8 in rank 0, but 9 in rank 2"),
        ({"rate": 0.5}, "optimizer = SGD() in rank 0, but SGD(learn_rate=0.5) in rank 2"),
    ],
)
def test_ranks_that_differ_are_caught_before_the_first_step(change, phrase):
    def train(count=8, rate=0.0, **options):
        lbann.run(
            lbann.Trainer(4), linear(**options), {"train": mlp.samples(count)}, lbann.SGD(rate)
        )

    message = message_on_all_ranks(ValueError, lambda c: train(**change if c.rank == 2 else {}))
    assert phrase in message


def test_automatic_names_may_differ_between_ranks():
    def work(comm):
        for _ in range(comm.rank):
            lbann.Weights(), lbann.Input(data_field="unused")
        model = mlp.classifier()
        model.setup(4, mlp.DIMS, lbann.Adam())
        return model.train_step(mlp.samples(4))

    assert len(set(simulate(3, work))) == 1


def test_a_simulated_rank_that_skips_a_step_is_named():
    def work(comm):
        model = linear(64, data_layout="model_parallel")
        model.setup(4, mlp.DIMS, lbann.Adam())
        if comm.rank == 0:
            model.train_step(mlp.samples(4))

    with pytest.raises(
        CommunicationError, match=r'rank 0 waits in .* for "comparing.*\n.*1 has returned'
    ):
        simulate(2, work)


@pytest.mark.parametrize(
    ("activation", "entry", "phrase"),
    [
        (lbann.Relu, np.nan, "step 2: the field 'samples' of the Input layer \"x\" has a NaN"),
        (lbann.Sqrt, -99, 'step 2: the Sqrt layer "f" is the first to give a NaN. Its inputs are'),
        (lbann.Sin, 3e38, '"fc" is the first to give an infinity, which becomes a NaN in the Sin'),
    ],
)
def test_a_nan_loss_names_the_first_layer_and_leaves_the_weights(activation, entry, phrase):
    class Spoil(lbann.Callback):
        def on_epoch_end(self, run):
            run.model.kept = run.model.get_weights()
            run.splits["train"].fields["samples"][1] = entry

    def work(comm):
        model, x = linear(2, activation, lbann.ConstantInitializer(1), epochs=2), np.ones((2, 7))
        model.callbacks.append(Spoil())
        try:
            lbann.run(lbann.Trainer(2), model, {"train": {"samples": x}}, lbann.SGD(1e-3))
        finally:
            assert_equal(model.get_weights(), model.kept)

    assert phrase in message_on_all_ranks(FloatingPointError, work)


def test_a_batch_that_does_not_fit_is_refused_with_one_that_does(monkeypatch):
    def setup(size):
        (model := linear(1000)).setup(size, {"samples": 100}, lbann.Adam())
        return model

    monkeypatch.setenv("DEUTERON_MEMORY_LIMIT", "20MiB")
    message = message_on_all_ranks(MemoryError, lambda comm: setup(10**10))
    assert "on a node with 3 rank(s), which has 20.0 MiB" in message
    size = int(re.search(r"A mini-batch of ([\d,]+) would fit", message)[1].replace(",", ""))
    assert 500 < size < 20 * 2**20 / 4000
    assert all(simulate(3, lambda comm: setup(size).is_set_up))
    assert "would fit" in message_on_all_ranks(MemoryError, lambda comm: setup(2 * size + 1))


def test_weights_that_do_not_fit_are_refused_before_they_are_allocated(monkeypatch):
    def setup(width, layout):
        linear(width, data_layout=layout).setup(1, {"samples": width}, lbann.Adam())

    assert "3.6 PiB as [STAR,STAR]" in message_on_all_ranks(
        MemoryError, lambda comm: setup(32 * 10**6, "data_parallel")
    )
    monkeypatch.setenv("DEUTERON_MEMORY_LIMIT", "18MiB")
    simulate(3, lambda comm: setup(1024, "data_parallel"))  # 4 MiB, and twice that for Adam
    monkeypatch.setenv("DEUTERON_SHARED_MEMORY", "0")
    message = message_on_all_ranks(MemoryError, lambda comm: setup(1024, "data_parallel"))
    assert "need 20.0 MiB" in message
    assert "would fit on 1 such node" in message
    simulate(3, lambda comm: setup(1024, "model_parallel"))
