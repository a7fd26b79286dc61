"""A generative adversarial network that learns to draw 8×8 digits.

deuteron run -n 2 examples/gan.py
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import deuteron as lbann
from deuteron.data.digits import all_digits
from distmat import world


def network(name, widths):
    """Dense layers with weights named `name`..., which all calls of the result share."""
    dense = lbann.modules.FullyConnectedModule
    stages = [dense(width, name=f"{name}{k}") for k, width in enumerate(widths)]

    def apply(x):
        for stage in stages[:-1]:
            x = lbann.LeakyRelu(stage(x), negative_slope=0.2)
        return stages[-1](x)

    return apply


def gan():
    generator, critic = network("generator", [128, 128, 64]), network("critic", [128, 128, 1])
    fake = lbann.Sigmoid(generator(lbann.Gaussian(neuron_dims=16)), name="fake")
    real = lbann.Input(data_field="samples", dims=64) / 16
    on_real, on_fake = critic(real), critic(fake)  # the logits of being real
    critic_loss = lbann.Softplus(-on_real) + lbann.Softplus(on_fake)
    generator_loss = lbann.Softplus(-on_fake)
    return lbann.Model(objective_function={"critic": critic_loss, "generator": generator_loss})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000, help="of each network (default: 4000)")
    parser.add_argument("--output", default="gan.png", help="for 100 new digits (default: gan.png)")
    options = parser.parse_args()
    digits, rng = all_digits().samples.reshape(-1, 64), np.random.default_rng(0)
    model = gan()
    model.setup(64, optimizer=lbann.Adam(1e-3, beta1=0.5))
    for step in range(1, options.steps + 1):
        batch = {"samples": rng.choice(digits, 64)}
        critic_loss = model.train_step(batch, objective="critic", only="critic*")
        generator_loss = model.train_step(batch, objective="generator", only="generator*")
        if step % 500 == 0 and world().rank == 0:
            print(f"step {step}: critic {critic_loss:.3f}, generator {generator_loss:.3f}")
    drawn = model.predict({"samples": digits[:100]}, "fake")  # the batch only says how many
    if world().rank == 0:
        tiles = np.pad(drawn.reshape(10, 10, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
        plt.imsave(options.output, np.hstack(np.hstack(tiles)), vmin=0, vmax=1, cmap="gray_r")


if __name__ == "__main__":
    main()
