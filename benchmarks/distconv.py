"""A training step of the small CosmoFlow on one 128³ sample, split in depth."""

import tempfile

import numpy as np

from benchmarks import floors, peers
from benchmarks.convnets import MOMENTUM, RATE, Parameters, initial, torch_contenders
from benchmarks.harness import CORES, Contender, compare, fastest, report_ratio, stepping

SIDE, WIDTHS = 128, (16, 32, 64, 64)
TARGET = np.float32([[0.5, -0.5]])


def deuteron_step(file, overlaps=True):
    import deuteron as lbann
    from distmat import Communicator, world
    from examples.cosmoflow import regressor

    if not overlaps:
        start = Communicator.alltoall
        Communicator.alltoall = lambda *arguments, **_: start(*arguments[:5], wait=True)
    volume = np.load(file, mmap_mode="r")
    model = regressor(volume.shape[-1], {"depth_groups": world().size}, WIDTHS)
    for layer in model.layers:
        if isinstance(layer, lbann.BatchNormalization):
            layer.no_bessel_correction = True  # as PyTorch normalizes
    model.setup(1, {"responses": 2}, lbann.SGD(RATE, MOMENTUM))
    model.set_weights({name: initial(w.shape) for name, w in model.get_weights().items()})
    return floors.training(model, {"samples": volume, "responses": TARGET})


def torch_step(file, channels_last, compiled):
    import torch
    from torch.nn import functional as F

    def place(array):
        tensor = torch.from_numpy(array)
        moves = channels_last and tensor.ndim == 5
        return tensor.contiguous(memory_format=torch.channels_last_3d) if moves else tensor

    weights, running = Parameters(lambda w: place(w).requires_grad_()), Parameters(place)
    volume, target = place(np.load(file)), place(TARGET)

    def loss():
        weights.used, running.used, x = 0, 0, volume
        for width in WIDTHS:
            x = F.conv3d(x, weights.take(width, x.shape[1], 3, 3, 3), padding=1)
            arrays = (source.take(width) for source in (running, running, weights, weights))
            x = F.avg_pool3d(F.leaky_relu_(F.batch_norm(x, *arrays, training=True)), 3, 2, 1)
        x = F.leaky_relu(F.linear(x.mean((2, 3, 4)), weights.take(32, width), weights.take(32)))
        return F.mse_loss(F.linear(x, weights.take(2, 32), weights.take(2)), target)

    with torch.no_grad():
        loss()
    optimizer = torch.optim.SGD(weights.all, RATE, MOMENTUM, fused=True)
    return stepping(peers.torch_training(loss, optimizer, compiled))


def measure(side, with_peers):
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(
            file.name, np.random.default_rng(0).standard_normal((1, 4, *[side] * 3), np.float32)
        )
        options = {"file": file.name}
        contenders = [
            Contender(f"Deuteron, {count} rank(s) of 1 thread", deuteron_step, options, count, 1)
            for count in (1, 2, 4)
        ]
        others = [
            Contender(
                "The same 2, waiting for halos at once",
                deuteron_step,
                options | {"overlaps": False},
                2,
                1,
            ),
            Contender(f"Deuteron, 1 rank of {CORES} threads", deuteron_step, options),
            *torch_contenders(torch_step, options),
            *floors.RATES,
        ]
        title = f"CosmoFlow, one sample of 4×{side}³"
        return compare(title, contenders + others * with_peers, rtol=5e-3, seconds_per_round=0.01)


def main():
    """A tiny sample shows what the interpreter, its libraries and the compiled kernels take."""
    tiny, results = measure(32, with_peers=False), measure(SIDE, with_peers=True)
    one, two, four = tiny
    share = 1 - (32 / SIDE) ** 3  # of a step's memory, beyond that of the tiny one
    memory = {name: (results[name].peak_bytes - tiny[name].peak_bytes) / share for name in tiny}
    print(
        "  beyond the interpreter's own:",
        ", ".join(f"{m / 2**20:.0f} MiB" for m in memory.values()),
    )
    floors.report_floor(results, two, one)
    report_ratio("1 rank / 2 ranks", results[one].seconds / results[two].seconds, at_least=1.8)
    report_ratio(
        "PyTorch / 2 ranks", fastest(results, "PyTorch") / results[two].seconds, at_least=3
    )
    report_ratio("memory, 2 ranks / 1", memory[two] / memory[one], at_most=0.55)
    report_ratio("memory, 4 ranks / 1", memory[four] / memory[one], at_most=0.3)
