"""A run with every kind of state that a checkpoint must hold. A stored fixture is of this model."""

import deuteron as lbann
from tests.support import mlp

DATA = {"train": mlp.samples(11), "validate": mlp.samples(7, seed=1)}


class Interrupt(lbann.Callback):
    at: int = -1

    def on_batch_begin(self, run):
        if run.step == self.at:
            raise InterruptedError


def network(layout, callbacks=(), keep_prob=0.8, width=11):
    x, t = lbann.Input(data_field="samples"), lbann.Input(data_field="labels")
    same = {"data_layout": layout}
    sharded = lbann.Weights(lbann.HeNormalInitializer(), name="sharded", sharded=True)
    h = lbann.FullyConnected(x, num_neurons=width, weights=sharded, **same)
    h = lbann.Tanh(lbann.EntrywiseBatchNormalization(h, name="norm", **same), **same)
    h = lbann.Dropout(h, keep_prob=keep_prob, name="drop", **same)
    h = lbann.FullyConnected(h, num_neurons=2, name="narrow", **same)
    y = lbann.Softmax(lbann.FullyConnected(h, num_neurons=3, has_bias=True, name="last", **same))
    steering = [
        lbann.CallbackStepLearningRate(step=1, amt=0.5),
        lbann.CallbackAdaptiveLearningRate(patience=1, amt=0.3),
        lbann.CallbackClipGradientNorm(global_norm=True, value=0.5),
    ]
    return lbann.Model(
        3,
        objective_function=[lbann.CrossEntropy(y, t), lbann.L2WeightRegularization(scale=0.01)],
        metrics=[lbann.Metric(lbann.CategoricalAccuracy(y, t), name="accuracy", unit="%")],
        callbacks=[*callbacks, *steering],
    )


def train(folder, grid=None, layout="model_parallel", at=-1, extra=(), **options):
    saving = lbann.CallbackCheckpoint(checkpoint_dir=str(folder), **options)
    model = network(layout, [*extra, saving, Interrupt(at)])
    lbann.run(lbann.Trainer(4), model, DATA, lbann.Adam(0.05), grid=grid, dtype="float64")
    return model.history, model.get_weights()
