"""Another algorithm can drive the training loop, a step or an epoch at a time."""

import contextlib

import pytest
from numpy.testing import assert_equal

import deuteron as lbann
from deuteron.training.loop import Loop
from deuteron.training.tasks import Training
from tests.support import mlp
from tests.support.grids import on_grid

pytestmark = pytest.mark.usefixtures("reference_backend")
DATA = {"train": mlp.samples(21), "validate": mlp.samples(5, 1), "test": mlp.samples(11, 2)}
RIVALS = [(8, 1, 3), (5, 2, 2)]  # each has a mini-batch size, a seed and a number of epochs


class Log(lbann.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda run: self.seen.append((name, run.epoch, run.step))
        return super().__getattribute__(name)


def experiment(size, seed, epochs):
    callbacks = [Log(), lbann.CallbackStepLearningRate(step=1, amt=0.5)]
    model = mlp.classifier("model_parallel", 0.8, epochs=epochs, callbacks=callbacks)
    return lbann.Trainer(size, random_seed=seed), model, DATA, lbann.Adam(learn_rate=0.01)


def started(*settings):
    trainer, model, data, optimizer = experiment(*settings)
    return Training(trainer, trainer.random_seed, None, None, None, data, optimizer).started(model)


def outcome(model):
    return list(model.get_weights().values()), model.history, model.callbacks[0].seen


def plain(*settings):
    lbann.run(*(parts := experiment(*settings)))
    return outcome(parts[1])


@pytest.mark.parametrize(
    ("moves", "counts"),
    [(["step"], [9, 10]), (["epoch"], [3, 2]), (["step", "epoch"], [6, 4])],
    ids=["steps", "epochs", "both"],
)
@pytest.mark.parametrize("shape", [(1, 1), (2, 1)], ids=str)
@pytest.mark.sweep
def test_two_runs_that_take_turns_equal_two_plain_runs(shape, moves, counts):
    def work(grid):
        with contextlib.ExitStack() as running:
            loops = [running.enter_context(started(*rival)) for rival in RIVALS]
            taken = [[getattr(loop, move)() for loop in loops] for move in moves * 12]
        assert [sum(own) for own in zip(*taken, strict=True)] == counts
        for loop, rival in zip(loops, RIVALS, strict=True):
            assert_equal(outcome(loop.run.model), plain(*rival))

    on_grid(shape, work)


def test_leaving_early_finishes_the_epoch_and_tests():
    with started(8, 1, 3) as loop:
        assert loop.step()
        assert (loop.run.step, loop.run.model.history) == (1, {})
    assert_equal(outcome(loop.run.model), plain(8, 1, 1))
    with pytest.raises(RuntimeError, match="the loop is not running"):
        loop.step()


def test_a_loop_of_a_bare_model_says_how_to_make_one():
    with pytest.raises(TypeError, match=r"Training\(...\).started\(model\)"):
        Loop(lbann.Model())


def test_a_step_that_fails_loses_no_samples():
    class Fails(lbann.Callback):
        def before_step(self, model):
            raise StopIteration

    with started(8, 1, 1) as loop:
        model = loop.run.model
        loop.step()
        model.callbacks.append(Fails())
        with pytest.raises(StopIteration):
            loop.step()
        model.callbacks.pop()
        assert [loop.step() for _ in range(3)] == [True, True, False]
    assert_equal(outcome(model)[:2], plain(8, 1, 1)[:2])
