"""A layer of your own, with weights, in any layout: deuteron run -n 2 examples/custom_layer.py"""

import numpy as np

import deuteron as lbann
from distmat import entrywise_map, partial_sums, world
from operators import fn


class ParametricRelu(lbann.Layer):
    """y = x where x > 0, else a·x, with a learnt slope a for each feature."""

    initial_slope: float = 0.25

    def setup_data(self):
        initializer = lbann.ConstantInitializer(value=self.initial_slope)
        self.slope = self.declare_weights("slope", self.input_dims[0], initializer=initializer)

    def fp_compute(self, inputs, outputs):
        (x,), (y,) = inputs, outputs
        entrywise_map(lambda x, a: fn.where(x > 0, x, a * x), x, self.slope.values, out=y)

    def bp_compute(self, inputs, output_grads, input_grads):
        (x,), (dy,), (dx,) = inputs, output_grads, input_grads
        a = self.slope.values
        entrywise_map(lambda x, a, dy: fn.where(x > 0, dy, a * dy), x, a, dy, out=dx)
        # Each rank sums over its own samples. The weights add the ranks' sums up later.
        self.slope.add_gradient(partial_sums(lambda x, dy: fn.minimum(x, 0) * dy, x, dy, axis=1))


def main():
    """Learn |x|, which is this layer with a slope of -1."""
    x = np.random.default_rng(0).normal(size=(256, 5))
    y = ParametricRelu(
        lbann.Input(data_field="samples"), name="prelu", data_layout="model_parallel"
    )
    loss = lbann.MeanSquaredError(y, lbann.Input(data_field="responses"))
    model = lbann.Model(epochs=20, objective_function=loss)
    data = {"train": {"samples": x, "responses": np.abs(x)}}
    lbann.run(lbann.Trainer(mini_batch_size=32), model, data, lbann.SGD(learn_rate=0.5))
    slopes = model.get_weights()["prelu_slope"]  # a collective: every rank must call it
    if world().rank == 0:
        print("slopes:", slopes.round(3))


if __name__ == "__main__":
    main()
