"""A small CosmoFlow: a 3-D network that reads two parameters off a volume, split in depth.

deuteron run -n 2 examples/cosmoflow.py
"""

import argparse

import numpy as np

import deuteron as lbann
from distmat import world


def generate(count, side, seed):
    """Random fields at four times. The parameters set their amplitude, and how smooth they are."""
    rng = np.random.default_rng(seed)
    parameters = rng.uniform(-1, 1, (count, 2))
    waves = np.meshgrid(*[np.fft.fftfreq(side)] * 2, np.fft.rfftfreq(side), indexing="ij")
    squared = sum(wave**2 for wave in waves)
    volumes = np.empty((count, 4, side, side, side), np.float32)
    for volume, (amplitude, smoothness) in zip(volumes, parameters, strict=True):
        noise = np.fft.rfftn(rng.normal(size=(side,) * 3))
        for time in range(4):
            blur = np.exp(-(1.5 + smoothness) * 3 * (1 + time) * squared)
            field = np.fft.irfftn(noise * blur, (side,) * 3, (0, 1, 2))
            volume[time] = (1 + amplitude / 2) * field / field.std()
    return {"samples": volumes, "responses": parameters}


def regressor(side, strategy, widths=(16, 32, 32), epochs=0):
    """Blocks of convolution, batch norm and pooling, each halving the volume, and a dense head."""
    h = lbann.Input(data_field="samples", dims=(4, side, side, side))
    for width in widths:
        h = lbann.Convolution(h, out_channels=width, kernel_size=3, padding=1, has_bias=False)
        h = lbann.LeakyRelu(lbann.BatchNormalization(h))
        h = lbann.Pooling(h, pool_mode="average", pool_dims_i=3, pool_pads_i=1, pool_strides_i=2)
    h = lbann.LeakyRelu(
        lbann.FullyConnected(lbann.ChannelwiseMean(h), num_neurons=32, has_bias=True)
    )
    guess = lbann.FullyConnected(h, num_neurons=2, has_bias=True)
    loss = lbann.MeanSquaredError(guess, lbann.Input(data_field="responses"))
    model = lbann.Model(epochs, objective_function=loss, callbacks=lbann.CallbackProgressBar())
    # The dense head has no depth, so it runs data-parallel, behind a shuffle.
    for layer in model.layers:
        layer.parallel_strategy = strategy
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=16, help="of a volume (default: 16)")
    parser.add_argument("--samples", type=int, default=256, help="to train on (default: 256)")
    parser.add_argument("--epochs", type=int, default=8, help="default: 8")
    options = parser.parse_args()
    model = regressor(options.side, {"depth_groups": world().size}, epochs=options.epochs)
    data = {
        "train": generate(options.samples, options.side, 0),
        "test": generate(64, options.side, 1),
    }
    lbann.run(lbann.Trainer(mini_batch_size=8), model, data, lbann.Adam(learn_rate=1e-3))
    if world().rank == 0:
        variance = data["test"]["responses"].var(axis=0).mean()
        print(f"Always guessing the mean would give {variance:.4f}.")


if __name__ == "__main__":
    main()
