"""The slips that people make in a layer of their own end in an error, and not in a wrong number."""

import numpy as np
import pytest

import deuteron as lbann
from distmat import entrywise_map, partial_sums, simulate
from dnnlib import fn


class Gain(lbann.Layer):
    slip: str = ""

    def setup_dims(self):
        return self.input_dims if self.slip == "dims" else self.input_dims[0][0]

    def setup_data(self):
        self.gain = self.declare_weights("gain", 3, initializer=lbann.ConstantInitializer(2))

    def fp_compute(self, inputs, outputs):
        (x,), (y,), gain = inputs, outputs, self.gain.values
        if self.slip == "late":
            self.declare_weights("bias", 3)
        if self.slip == "part":
            x, y, gain = x[:1, :], y[:1, :], 2
        entrywise_map(lambda x, g, y: g * x + (y if self.slip == "y" else 0), x, gain, y, out=y)

    def bp_compute(self, inputs, output_grads, input_grads):
        (x,), (dy,), (dx,) = inputs, output_grads, input_grads
        operands = dy, self.gain.values, dx
        entrywise_map(
            lambda dy, g, dx: g * dy + (dx if self.slip == "dx" else 0), *operands, out=dx
        )
        if self.slip != "forgets":
            self.gain.add_gradient(partial_sums(lambda x, dy: x * dy, x, dy, axis=1))


def gradient(slip):
    x = Gain(lbann.Input(data_field="x", dims=3), name="first")
    model = lbann.Model(objective_function=lbann.L2Norm2(Gain(x, slip=slip)))
    model.setup(1, optimizer=lbann.SGD())  # so that the second rank has no sample
    return model.gradients({"x": np.array([[1.0, 2.0, 3.0]])})[1]["first_gain"]


def test_without_a_slip_it_is_right(reference_backend):
    for found in simulate(2, lambda _: gradient("")):
        assert found.tolist() == [16, 64, 144]


@pytest.mark.parametrize(
    ("slip", "complaint"),
    [
        ("y", "fp_compute reads an output before"),
        ("dx", "bp_compute reads the gradient of an input before"),
        ("part", "leaves entries of an output unwritten"),
        ("forgets", "no gradient; call their add_gradient"),
        ("late", "do that in setup_data"),
        ("dims", "each must be a count"),
    ],
)
def test_a_slip_is_refused_on_all_ranks(slip, complaint, reference_backend):
    def work(_):
        with pytest.raises(ValueError, match=complaint):
            gradient(slip)

    simulate(2, work)


def test_only_a_layer_that_is_set_up_has_a_placement():
    with pytest.raises(ValueError, match="use explain"):
        Gain().placement()


class Twice:
    def forward(self, x):
        return 2 * fn.tanh(x)

    def backward(self, x, dy):
        return 2 * dy * (1 - fn.tanh(x) ** 2)


class MixedTanh(Twice, lbann.ops.Tanh):
    pass


@pytest.mark.parametrize(("operator", "factor"), [(lbann.ops.Tanh, 1), (MixedTanh, 2)])
def test_only_the_inherited_function_differentiates_from_its_output(operator, factor):
    w = lbann.WeightsLayer(dims=1, weights=lbann.Weights(lbann.ConstantInitializer(1), name="w"))
    model = lbann.Model(objective_function=lbann.OperatorLayer(w, ops=[operator()]))
    model.setup(1, backend="numpy")
    assert model.gradients({})[1]["w"] == pytest.approx(factor / np.cosh(1) ** 2)
    assert (operator.backward_from_output is None) == (operator is MixedTanh)
