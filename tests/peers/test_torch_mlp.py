import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional as F

import deuteron as lbann
from tests.support import mlp
from tests.support.grids import SHAPES, on_grid, shape_id

LAYOUTS = ["data_parallel", "model_parallel"]


def torch_loss(w, batch):
    x, labels = map(torch.tensor, batch.values())
    h = F.relu(F.linear(x, w["a_linearity_weights"], w["a_bias_weights"]))
    h = F.linear(h, w["b_linearity_weights"])
    return F.cross_entropy(F.linear(h, w["c_linearity_weights"], w["c_bias_weights"]), labels)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=shape_id)
def test_losses_and_gradients_match_pytorch(shape, layout):
    batches = [mlp.samples(size, seed=size) for size in (8, 7, 1)]

    def work(grid):
        model = mlp.classifier(layout)
        model.setup(8, mlp.DIMS, lbann.SGD(learn_rate=0.1, momentum=0.9), grid, "float64")
        return model.get_weights(), [(model.gradients(b)[1], model.train_step(b)) for b in batches]

    initial, steps = on_grid(shape, work)[-1]
    w = {name: torch.tensor(array, requires_grad=True) for name, array in initial.items()}
    optimizer = torch.optim.SGD(w.values(), lr=0.1, momentum=0.9)
    for batch, (gradients, loss) in zip(batches, steps, strict=True):
        optimizer.zero_grad()
        (expected := torch_loss(w, batch)).backward()
        assert loss == pytest.approx(expected.item(), abs=1e-12)
        for name in w:
            assert_allclose(gradients[name], w[name].grad, atol=1e-12)
        optimizer.step()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_logits_match_cross_entropy_when_the_softmax_has_other_children(layout, dtype):
    logits = np.array([[1e4, -1e4, 0, 3], [-1e4, -1e4, -1e4, -1e4], [1e4, 1e4 - 1, 0, -1e4]], dtype)
    classes = [1, 2, 1]

    def work(grid):
        same = {"data_layout": layout}
        x, t = lbann.Input(data_field="x", dims=3), lbann.Input(data_field="t", dims=4)
        z = lbann.FullyConnected(
            x, num_neurons=4, transpose=True, weights=lbann.Weights(name="z"), **same
        )
        y = lbann.Softmax(z, **same)
        model = lbann.Model(objective_function=[lbann.CrossEntropy(y, t, **same), lbann.L2Norm2(y)])
        model.setup(3, grid=grid, dtype=dtype)
        model.set_weights({"z": logits})
        return model.gradients({"x": np.eye(3), "t": np.eye(4)[classes]})

    loss, gradients = on_grid((2, 2), work)[0]
    z = torch.tensor(logits, requires_grad=True)
    expected = F.cross_entropy(z, torch.tensor(classes)) + z.softmax(1).square().sum(1).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-6)
    assert_allclose(gradients["z"], z.grad, atol=1e-6)
