"""Plain data-parallel classifiers: dense layers with biases and ReLU, cross entropy, and Adam."""

import itertools
from pathlib import Path

import numpy as np

from benchmarks import floors, peers
from benchmarks.convnets import initial
from benchmarks.harness import (
    CORES,
    Contender,
    Work,
    compare,
    fastest,
    rank_and_size,
    report_ratio,
    run_once,
    stepping,
)

WIDTHS = [(784, 512, 256, 10), (784, 1024, 1024, 1024, 10), (1000, 2000, 2000, 2000, 100)]
BATCHES, RATE = (32, 256), 1e-6  # so that the one batch is never learnt


def problem(widths, batch):
    rng = np.random.default_rng(0)
    shapes = [shape for n, m in itertools.pairwise(widths) for shape in ((m, n), (m,))]
    weights = [initial(shape) / (1 if len(shape) > 1 else 10) for shape in shapes]
    x = rng.standard_normal((batch, widths[0]), np.float32)
    return weights, x, rng.integers(widths[-1], size=batch)


def deuteron_model(widths, batch):
    import deuteron as lbann

    h = lbann.Input(data_field="samples", dims=widths[0])
    for k, width in enumerate(widths[1:]):
        h = lbann.FullyConnected(lbann.Relu(h) if k else h, num_neurons=width, has_bias=True)
    loss = lbann.CrossEntropy(lbann.Softmax(h), lbann.Input(data_field="labels", dims=1))
    model = lbann.Model(objective_function=loss)
    model.setup(batch, optimizer=lbann.Adam(RATE))
    return model


def deuteron_step(widths, batch):
    model, (weights, x, labels) = deuteron_model(widths, batch), problem(widths, batch)
    model.set_weights(dict(zip(model.get_weights(), weights, strict=True)))
    return floors.training(model, {"samples": x, "labels": labels})


def torch_step(widths, batch, compiled=False):
    import torch
    from torch import nn

    (rank, size), (weights, *data) = rank_and_size(), problem(widths, batch)
    x, labels = (torch.from_numpy(array[rank::size].copy()) for array in data)
    pairs = ((nn.ReLU(inplace=True), nn.Linear(n, m)) for n, m in itertools.pairwise(widths))
    net = nn.Sequential(*[*itertools.chain(*pairs)][1:])
    for parameter, values in zip(net.parameters(), weights, strict=True):
        parameter.data = torch.from_numpy(values)
    if size > 1:
        peers.torch_mesh()
        net = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    adam = torch.optim.Adam(net.parameters(), RATE, fused=True)
    step = peers.torch_training(lambda: nn.functional.cross_entropy(net(x), labels), adam, compiled)

    def mean_over_ranks():
        torch.distributed.all_reduce(total := torch.tensor(step()))
        return total.item() / size

    return Work(step, stepping(mean_over_ranks).evidence) if size > 1 else stepping(step)


def jax_step(widths, batch, devices):
    import jax

    place, (weights, *data) = peers.jax_placer(devices), problem(widths, batch)

    def loss(weights, x, labels):
        for k, (w, b) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
            x = (jax.nn.relu(x) if k else x) @ w + b
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(x), labels[:, None], axis=1).mean()

    parameters, data = [place(w.T.copy()) for w in weights], [place(x, axis=0) for x in data]
    return stepping(peers.jax_adam_step(loss, parameters, data, RATE))


def resident(width):
    """Print the memory that one large layer and its step add to all ranks together."""
    from distmat import world

    def in_use(width):
        model = deuteron_model((width, width, 2), 8)
        model.train_step({"samples": np.ones((8, width), np.float32), "labels": np.zeros(8, int)})
        world().barrier()
        kib = Path("/proc/self/smaps_rollup").read_text().partition("Pss:")[2].split()[0]
        return 1024 * sum(world().allgather_object(int(kib)))

    copies = -(in_use(512) - in_use(width)) / (3 * 4 * (width**2 - 512**2))
    if world().rank == 0:
        report_ratio(
            f"{world().size} rank(s): copies of the weights and moments", copies, None, 1.2
        )
    return Work(lambda: None)


def main():
    ours, threaded = f"Deuteron, {CORES} ranks", f"Deuteron, 1 rank of {CORES} threads"
    for widths, batch in itertools.product(WIDTHS, BATCHES):
        options = {"widths": widths, "batch": batch}
        count = sum((n + 1) * m for n, m in itertools.pairwise(widths))
        results = compare(
            f"A classifier of {count / 1e6:.1f} million weights, batch {batch}",
            [
                Contender(ours, deuteron_step, options, ranks=CORES),
                Contender(threaded, deuteron_step, options),
                Contender("PyTorch", torch_step, options),
                Contender("PyTorch, compiled", torch_step, options | {"compiled": True}),
                Contender("PyTorch DDP", torch_step, options, ranks=CORES),
                Contender("JAX, 1 device", jax_step, options | {"devices": 1}),
                Contender(f"JAX, {CORES} devices", jax_step, options | {"devices": CORES}),
            ],
            rtol=5e-3,
            seconds_per_round=0.1,
        )
        seconds = results[ours].seconds
        report_ratio("fastest peer / ours", fastest(results, "PyTorch", "JAX") / seconds, 1.2)
        report_ratio("threads / ranks", results[threaded].seconds / seconds, 1)
    print("\nMemory of a node, for 67 million weights with Adam", flush=True)
    for ranks in (1, 2, 4):
        run_once(Contender("Deuteron", resident, {"width": 8192}, ranks))
