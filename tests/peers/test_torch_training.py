"""Groups, schedules and several objectives take the steps that PyTorch's optimizers take."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional as F

import deuteron as lbann
from tests.support import gan
from tests.support.grids import on_grid, shape_id

BATCHES = [gan.batch(count, seed) for seed, count in enumerate((5, 5, 2, 5, 5, 3))]
ON_GRIDS = pytest.mark.parametrize("shape", [(1, 1), (1, 3)], ids=shape_id)


def torch_loss(w, batch, objective):
    def network(name, x):
        h = F.linear(x, w[f"{name}1.weight"], w[f"{name}1.bias"]).tanh()
        return F.linear(h, w[f"{name}2.weight"], w[f"{name}2.bias"])

    on_fake = network("d", network("g", torch.tensor(batch["noise"])))
    if objective == "generator":
        return F.softplus(-on_fake).mean()
    return (F.softplus(-network("d", torch.tensor(batch["samples"]))) + F.softplus(on_fake)).mean()


def torch_step(w, optimizer, batch, objective):
    optimizer.zero_grad()
    (loss := torch_loss(w, batch, objective)).backward()
    optimizer.step()
    return loss.item()


def trained(shape, train, optimizer, **options):
    """Our losses and last weights, and the first weights as PyTorch's parameters."""

    def work(grid):
        (model := gan.gan(**options)).setup(5, gan.DIMS, optimizer, grid, "float64")
        return model.get_weights(), train(model), model.get_weights()

    first, losses, last = on_grid(shape, work)[-1]
    return {name: torch.tensor(w, requires_grad=True) for name, w in first.items()}, losses, last


def assert_same_weights(ours, theirs):
    for name, w in theirs.items():
        assert_allclose(ours[name], w.detach(), atol=1e-12, err_msg=name)


@ON_GRIDS
@pytest.mark.parametrize(
    ("kind", "settings"), [("AdamW", {}), ("SGD", {"momentum": 0.9, "weight_decay": 0.1})]
)
def test_groups_and_a_schedule(shape, kind, settings):
    def factor(step):
        return min((step + 1) / 3, 0.8**step)

    groups = lbann.WeightsGroup("*.bias", weight_decay=0), lbann.WeightsGroup("g*", 0.002)
    w, losses, last = trained(
        shape,
        lambda model: [model.train_step(batch, "critic") for batch in BATCHES],
        getattr(lbann, kind)(0.05, groups=groups, **settings),
        callbacks=lbann.CallbackLambdaLearningRate(factor),
    )
    groups = [
        {"params": [w[name]], "lr": 0.002 if name[0] == "g" else 0.05}
        | ({"weight_decay": 0} if name.endswith("bias") else {})
        for name in w
    ]
    optimizer = getattr(torch.optim, kind)(groups, **settings)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for batch, loss in zip(BATCHES, losses, strict=True):
        assert loss == pytest.approx(torch_step(w, optimizer, batch, "critic"), abs=1e-12)
        schedule.step()
    assert_same_weights(last, w)


@ON_GRIDS
def test_alternating_steps_match_two_optimizers(shape):
    w, losses, last = trained(shape, lambda m: gan.alternate(m, BATCHES), lbann.AdamW(0.05))
    critic, generator = (
        torch.optim.AdamW([w[name] for name in w if name[0] == prefix], 0.05) for prefix in "dg"
    )
    expected = []
    for k, batch in enumerate(BATCHES):
        expected.append(torch_step(w, critic, batch, "critic"))
        expected += [torch_step(w, generator, batch, "generator")] if k % 2 else []
    assert_allclose(losses, expected, atol=1e-12)
    assert_same_weights(last, w)
