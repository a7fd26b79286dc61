"""A layer that makes an error signal visible."""

import deuteron as lbann
from distmat import entrywise_map, partial_sums


class Offset(lbann.Layer):
    """Adds weights to its input, so that their gradient shows the error signal."""

    def setup_data(self):
        self.offset = self.declare_weights("offset", self.input_dims[0])

    def fp_compute(self, inputs, outputs):
        entrywise_map(lambda x, b: x + b, *inputs, self.offset.values, out=outputs)

    def bp_compute(self, inputs, output_grads, input_grads):
        self.offset.add_gradient(partial_sums(lambda dy: dy, *output_grads, axis=1))
        entrywise_map(lambda dy: dy, *output_grads, out=input_grads)
