import numpy as np
import pytest
from numpy.testing import assert_allclose

import deuteron as lbann


def sgd(w, gradients, rate=0.0, momentum=0.0, nesterov=False):
    v = 0
    for g in gradients:
        v = momentum * v + g
        w = w - rate * (momentum * v + g if nesterov else v)
    return w


def adam(w, gradients, rate=1e-3, b1=0.9, b2=0.999, eps=1e-8, decay=0.0):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        w = w - rate * (1 - b2**t) ** 0.5 / (1 - b1**t) * m / (v**0.5 + eps) - rate * decay * w
    return w


def adamw(w, gradients, rate=1e-3, b1=0.9, b2=0.999, eps=1e-8, decay=0.01):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        w = w * (1 - rate * decay) - rate * m / (1 - b1**t) / ((v / (1 - b2**t)) ** 0.5 + eps)
    return w


def rmsprop(w, gradients, rate, kept, added, eps=1e-8):
    cache = 0
    for g in gradients:
        cache = kept * cache + added * g**2
        w = w - rate * g / (cache**0.5 + eps)
    return w


def hypergradient_adam(w, gradients, rate, hyper, b1=0.9, b2=0.999, eps=1e-8):
    m = v = u = 0
    for t, g in enumerate(gradients, 1):
        rate += hyper * np.sum(g * u)
        m, v = b1 * m + (1 - b1) * (g + eps), b2 * v + (1 - b2) * (g + eps) ** 2
        u = (1 - b2**t) ** 0.5 / (1 - b1**t) * m / (v**0.5 + eps)
        w = w - rate * u
    return w


CASES = [
    (lbann.AdaGrad(learn_rate=0.1, eps=0.2), rmsprop, (0.1, 1, 1, 0.2)),
    (lbann.RMSprop(0.1, 0.8), rmsprop, (0.1, 0.8, 0.2)),
    (lbann.HypergradientAdam(0.1, 0.01), hypergradient_adam, (0.1, 0.01)),
    (lbann.SGD(), sgd, ()),
    (lbann.SGD(learn_rate=0.1), sgd, (0.1,)),
    (lbann.SGD(learn_rate=0.1, momentum=0.9), sgd, (0.1, 0.9)),
    (lbann.SGD(learn_rate=0.1, momentum=0.9, nesterov=True), sgd, (0.1, 0.9, True)),
    (lbann.Adam(), adam, ()),
    (lbann.AdamW(), adamw, ()),
    (lbann.AdamW(0.1, 0.5, 0.8, 0.3, weight_decay=0.2), adamw, (0.1, 0.5, 0.8, 0.3, 0.2)),
    (
        lbann.Adam(learn_rate=0.1, beta1=0, beta2=0.5, eps=0.3, adamw_weight_decay=0.2),
        adam,
        (0.1, 0, 0.5, 0.3, 0.2),
    ),
]


def optimized(optimizer, w, gradients):
    """The loss is Σ w·g for a sample g, so that is its gradient."""
    weights = lbann.WeightsLayer(dims=w.size, weights=lbann.Weights(name="w"))
    loss = lbann.Reduction(lbann.Multiply(weights, lbann.Input(data_field="g", dims=w.size)))
    model = lbann.Model(objective_function=loss)
    model.setup(1, optimizer=optimizer, dtype="float64")
    model.set_weights({"w": w.ravel()})
    for gradient in gradients:
        model.train_step({"g": gradient.reshape(1, -1)})
    return model.get_weights()["w"].reshape(w.shape)


@pytest.mark.parametrize(
    ("optimizer", "reference", "arguments"), CASES, ids=[repr(c[0]) for c in CASES]
)
def test_optimizers_follow_their_formulas(backend, rng, optimizer, reference, arguments):
    w, gradients = rng.normal(size=(5, 3)), rng.normal(size=(4, 5, 3))
    assert_allclose(
        optimized(optimizer, w, gradients), reference(w, gradients, *arguments), rtol=1e-12
    )


def test_adam_without_an_epsilon_leaves_weights_that_have_no_gradient(backend):
    found = optimized(lbann.Adam(eps=0), np.ones((1, 2)), np.array([[[0, 1.0]]]))
    assert_allclose(found, [[1, 0.999]])


@pytest.mark.parametrize(
    "bad", [lbann.Adam(beta1=1), lbann.SGD(learn_rate=-1), lbann.Adam(eps=np.nan)]
)
def test_senseless_hyperparameters_are_refused(bad):
    with pytest.raises(ValueError, match="must be"):
        bad.check_arguments()
