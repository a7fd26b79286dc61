"""How far `explain`'s estimate of a step is from the real step, on 1 and 2 ranks of one thread."""

from functools import partial

import numpy as np

from benchmarks import gpt2
from benchmarks.harness import Contender, Work, compare
from benchmarks.reference_step import SIZES, deuteron_model


def cosmoflow(ranks):
    import deuteron as lbann
    from examples.cosmoflow import generate, regressor

    model = regressor(64, {"depth_groups": ranks})
    model.setup(2, {"responses": 2}, lbann.SGD(1e-4))
    return model, generate(2, 64, seed=0)


def distilgpt2(ranks):
    import deuteron as lbann

    model = lbann.models.gpt2(gpt2.NAME, gpt2.TOKENS, ranks, dropout=0)
    model.setup(gpt2.BATCH, optimizer=lbann.Adam(gpt2.RATE))
    ids = gpt2.token_ids(gpt2.TOKENS, 50257)
    return model, {"samples": ids[:, :-1], "labels": ids[:, 1:]}


def perceptron(size, layout, ranks):
    return deuteron_model(SIZES[size], f"{layout}_parallel")


MODELS = {
    **{
        f"Reference step, {size}, {layout}-parallel": partial(perceptron, size, layout)
        for size in SIZES
        for layout in ("model", "data")
    },
    "CosmoFlow on two 64³ samples, split in depth": cosmoflow,
    "distilgpt2, tensor-parallel": distilgpt2,
}


def real_step(name, ranks):
    model, batch = MODELS[name](ranks)
    return Work(lambda: model.train_step(batch))


def main():
    from deuteron.explanation import Machine

    errors = []
    for name, build in MODELS.items():
        machine = Machine.measure()  # anew, since a shared machine's speed drifts
        jobs = [
            Contender(f"{p} rank(s)", real_step, {"name": name, "ranks": p}, p, 1) for p in (1, 2)
        ]
        for ranks, result in enumerate(compare(name, jobs).values(), 1):
            estimate = build(ranks)[0].explain(grid=ranks).estimate(machine).seconds
            errors.append(estimate / result.seconds - 1)
            print(f"  estimate for {ranks} rank(s): {estimate * 1e3:.3f} ms ({errors[-1]:+.0%})")
    print(f"\n{machine}\nThe median error is {np.median(np.abs(errors)):.0%}.")
