"""A small GAN whose noise is data, so that another framework can take the same steps."""

import numpy as np

import deuteron as lbann

DIMS = {"noise": 3, "samples": 5}
GENERATOR, CRITIC = "g*", "d*"


def gan(layout="data_parallel", bound=False, normalized=False, width=6, epochs=0, **options):
    """With `bound`, each objective knows its weights. The critic is applied twice."""
    made = {}

    def weights(name, *parts):
        return [made.setdefault((name, p), lbann.Weights(name=f"{name}.{p}")) for p in parts]

    def network(name, x, outputs):
        same = {"has_bias": True, "data_layout": layout}
        own = weights(f"{name}1", "weight", "bias")
        h = lbann.FullyConnected(x, num_neurons=width, weights=own, **same)
        if normalized:
            own = weights(f"{name}norm", "scale", "bias", "mean", "variance")
            h = lbann.BatchNormalization(h, weights=own, statistics_group_size=-1)
        own = weights(f"{name}2", "weight", "bias")
        return lbann.FullyConnected(lbann.Tanh(h), num_neurons=outputs, weights=own, **same)

    fake = network("g", lbann.Input(data_field="noise"), 5)
    on_real, on_fake = network("d", lbann.Input(data_field="samples"), 1), network("d", fake, 1)
    critic = [lbann.Softplus(lbann.Negative(on_real)), lbann.Softplus(on_fake)]
    generator = lbann.Softplus(lbann.Negative(on_fake))
    if bound:
        critic = lbann.ObjectiveFunction(critic, only=CRITIC)
        generator = lbann.ObjectiveFunction(generator, only=GENERATOR)
    objectives = {"critic": critic, "generator": generator}
    score = lbann.Metric(lbann.Identity(on_real, name="score"))
    return lbann.Model(epochs, objective_function=objectives, metrics=score, **options)


def batch(count, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=(count, size)) for name, size in DIMS.items()}


def alternate(model, batches):
    """Two steps of the critic for each of the generator, so that their counts differ."""
    losses = []
    for k, one in enumerate(batches):
        losses.append(model.train_step(one, "critic", CRITIC))
        if k % 2:
            losses.append(model.train_step({"noise": one["noise"]}, "generator", GENERATOR))
    return losses
