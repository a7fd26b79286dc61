"""What the guards cost: a step and an epoch as they are, and with every guard taken out."""

import argparse
import statistics
from unittest import mock

from benchmarks import reference_step
from benchmarks.harness import CORES, Contender, Work, compare, report_ratio

COPIES = 3  # of each contender, since a process's speed also depends on where its arrays lie
EPOCHS = 20  # the default of `deuteron train`


def remove_guards():
    from deuteron.engine.step import Step

    judge = Step._judge  # which also hands the loss over
    stand_ins = {
        "distmat.comm.alarm.Alarm.watch": lambda *_: None,
        "distmat.comm.communicator.Communicator.agree": lambda *_: True,
        "deuteron.engine.step.Step._judge": lambda step, totals, _: judge(step, totals, 0),
        "deuteron.runtime.intake.digest_of_bytes": lambda *_: 0,
        "deuteron.runtime.watch.Watch.is_unchanged": lambda _: True,
        "deuteron.data.split.Split.require_same": lambda *_: None,
        "deuteron.data.split.Split.glance": lambda *_: {},
        "deuteron.data.split.Split.first_not_finite": lambda _: None,
    }
    for name, stand_in in stand_ins.items():
        mock.patch(name, stand_in).start()


def step(guarded, size):
    if not guarded:
        remove_guards()
    model, batch = reference_step.deuteron_model(size)
    return Work(lambda: model.train_step(batch))


def training(guarded):
    import deuteron as lbann
    from deuteron.cli import experiment_options, train

    if not guarded:
        remove_guards()
    train.add_arguments(parser := argparse.ArgumentParser())
    options = parser.parse_args(["--epochs", str(EPOCHS)])
    (trainer, model, data, optimizer), _ = experiment_options.experiment(options, None)
    return Work(lambda: lbann.run(trainer, model, data, optimizer))


def main():
    works = {
        f"Reference step, {name}": (step, {"size": size})
        for name, size in reference_step.SIZES.items()
    }
    works[f"deuteron train, {EPOCHS} epochs"] = training, {}
    for title, (make, options) in works.items():
        for ranks in (CORES, 1):
            contenders = [
                Contender(f"{side} guards, {k}", make, options | {"guarded": side == "with"}, ranks)
                for k in range(1, COPIES + 1)
                for side in ("with", "without")
            ]
            results = compare(f"{title}, {ranks} rank(s)", contenders, seconds_per_round=0.15)
            times = [result.seconds for result in results.values()]
            guarded, bare = statistics.median(times[::2]), statistics.median(times[1::2])
            report_ratio("the guards' cost, in percent", 100 * (guarded / bare - 1), at_most=2)
