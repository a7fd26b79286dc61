"""A variational autoencoder that learns to draw 8×8 digits.

deuteron run -n 2 examples/vae.py
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import deuteron as lbann
from deuteron.data.digits import all_digits
from distmat import world

LATENT = 8


def vae(epochs):
    dense = lbann.modules.FullyConnectedModule
    hidden, to_logits = dense(128, activation=lbann.Relu), dense(64)
    x = lbann.Input(data_field="samples", dims=64) / 16
    code = dense(2 * LATENT)(dense(128, activation=lbann.Relu)(x))
    mean, log_variance = code[:LATENT], code[LATENT:]
    z = mean + lbann.Exp(log_variance / 2) * lbann.Gaussian(neuron_dims=LATENT)
    error = lbann.SigmoidBinaryCrossEntropy(to_logits(hidden(z)), x).sum()
    divergence = (mean**2 + lbann.Exp(log_variance) - log_variance - 1).sum() / 2
    # The same decoder, on codes from the prior.
    drawn = lbann.Sigmoid(to_logits(hidden(lbann.Gaussian(neuron_dims=LATENT))), name="drawn")
    return lbann.Model(
        epochs,
        layers=drawn,
        objective_function=error + 0.25 * divergence,  # pixels this coarse need a weaker prior
        metrics=[lbann.Metric(error, "error"), lbann.Metric(divergence, "divergence")],
        callbacks=[
            lbann.CallbackProgressBar(),
            lbann.CallbackLambdaLearningRate(decay, "progress"),
        ],
    )


def decay(progress):
    return 1 - progress**2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40, help="default: 40")
    parser.add_argument("--output", default="vae.png", help="for 100 new digits (default: vae.png)")
    options = parser.parse_args()
    digits, model = all_digits().samples.reshape(-1, 64), vae(options.epochs)
    data = {"train": {"samples": digits[300:]}, "test": {"samples": digits[:300]}}
    optimizer = lbann.AdamW(5e-3, groups=[lbann.WeightsGroup("*bias*", weight_decay=0)])
    lbann.run(lbann.Trainer(mini_batch_size=64), model, data, optimizer)
    drawn = model.predict({"samples": digits[:100]}, "drawn")  # the batch only says how many
    if world().rank == 0:
        tiles = np.pad(drawn.reshape(10, 10, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
        plt.imsave(options.output, np.hstack(np.hstack(tiles)), vmin=0, vmax=1, cmap="gray_r")


if __name__ == "__main__":
    main()
