"""The model: a graph with its objective, and the calls that take it one step at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from deuteron.callbacks.callback import Callback
from deuteron.compat.options import model_options
from deuteron.engine.feed import Batch
from deuteron.engine.step import Purpose, Results, StepKind
from deuteron.objective import BaseMetric, Metric, ObjectiveFunction, PythonMetric, reported_layers
from deuteron.optimizers import Optimizer
from deuteron.setting_up import DEFAULT_SEED, InputDims, ModelSession, Settings, new_session
from distmat import Grid
from dnnlib import Backend
from layers import Layer, Weights, traverse_layer_graph
from layers.naming import as_list
from layers.tensors import gathered
from operators.datatype import as_dtype

if TYPE_CHECKING:
    from deuteron.explanation import Explanation


class Model:
    """A graph of layers, what to minimize and what to report (`lbann::model`).

    `layers` is expanded to all that is connected to it. Every rank builds the same model, and
    makes the same calls on it with the same whole mini-batches. `history[mode][name]` lists the
    objective or a metric for each epoch of "train" and "validate", and each pass of "test".
    `data_info` is plain JSON on how the data was prepared, which checkpoints keep. Its "classes"
    are the names of the labels, if those were text.

    With a `micro_batch_size`, a step takes that many samples at a time, and accumulates gradients.
    """

    def __init__(
        self,
        epochs: int = 0,
        layers: Layer | Iterable[Layer] = (),
        weights: Weights | Iterable[Weights] = (),
        objective_function: Any = None,
        metrics: BaseMetric | Iterable[BaseMetric] = (),
        callbacks: Callback | Iterable[Callback] = (),
        name: str | None = None,
        *,
        micro_batch_size: int | None = None,
        **lbann_options: Any,
    ) -> None:
        self.amp = None
        vars(self).update(model_options(lbann_options))
        self.epochs, self.name = epochs, name or "model0"
        self.micro_batch_size = micro_batch_size
        # As in LBANN, a script may still add to the objective and the lists that it has passed.
        is_whole = isinstance(objective_function, ObjectiveFunction)
        self.objective_function = (
            objective_function if is_whole else ObjectiveFunction(objective_function)
        )
        self.metrics: list[BaseMetric] = metrics if isinstance(metrics, list) else as_list(metrics)
        self.callbacks: list[Callback] = (
            callbacks if isinstance(callbacks, list) else as_list(callbacks)
        )
        for metric in self.metrics:
            if not isinstance(metric, Metric | PythonMetric):
                raise TypeError(
                    f"metrics must be Metric objects, as in Metric(layer), not {metric!r}"
                )
        reported = reported_layers(self.objective_function.layer_terms, self.metrics)
        self.layers = list(traverse_layer_graph(as_list(layers) + reported))
        used = (w for layer in self.layers for w in layer.weights)
        self.weights: list[Weights] = list(dict.fromkeys([*used, *as_list(weights)]))
        self.history: dict[str, dict[str, list[float]]] = {}
        self.data_info: dict[str, Any] = {}
        self._session: ModelSession | None = None

    def setup(
        self,
        batch_size: int,
        input_dims: InputDims | None = None,
        optimizer: Optimizer | None = None,
        grid: Grid | None = None,
        dtype: DTypeLike = "float32",
        seed: int = DEFAULT_SEED,
        backend: str | Backend | None = None,
    ) -> None:
        """Check the graph, initialize the weights and record a step. Training starts afresh.

        `input_dims` gives the dims of each data field. The default grid is `Grid.tall()`.
        """
        settings = Settings(batch_size, input_dims or {}, optimizer, grid, dtype, seed, backend)
        self._session, self.history = new_session(self, settings), {}

    @property
    def is_set_up(self) -> bool:
        return self._session is not None

    @property
    def grid(self) -> Grid:
        return self.session.network.grid

    def train_step(self, batch: Batch) -> float:
        """Update the weights once. Returns the objective before the update."""
        return self._step("train", batch)[0]["objective"]

    def gradients(self, batch: Batch) -> tuple[float, dict[str, NDArray[Any]]]:
        """The objective, and its whole gradient for all weights that are trained, by name.

        This is the next `train_step` without its update: even the dropout masks are the same.
        """
        statistics, results = self._step("gradients", batch)
        trained = [w for w in self.session.network.weights if w.trainable]
        return statistics["objective"], {w.name: w.gathered(results.gradients[w]) for w in trained}

    def predict(self, batch: Batch, layer: Layer | str, training: bool = False) -> NDArray[Any]:
        """A layer's output, by default outside training, as a (B, *dims) array on every rank.

        The batch may have any size, and needs only the fields that the layer depends on.
        """
        session = self.session
        layer = session.network.find(layer)
        size = session.count_samples(batch, "predict", (layer,))
        prediction = np.empty((size, *layer.output_dims[0]), layer.output_dtype)
        for turn, first in enumerate(range(0, size, session.batch_size)):
            part = prediction[first : first + session.batch_size]
            kind = StepKind("predict", len(part), (layer,), training)
            output = session.run(kind, batch, first, turn).outputs[layer][0]
            part[...] = gathered(output, layer.output_dims[0])
        return prediction

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """`deuteron.evaluate(self, inputs)`."""
        from deuteron.experiment import evaluate

        return evaluate(self, inputs, **options)

    def get_weights(self) -> dict[str, NDArray[Any]]:
        """A copy of all weights on every rank, by name and in PyTorch's shapes."""
        return {w.name: w.gathered(w.values) for w in self.session.network.weights}

    def set_weights(self, arrays: Mapping[str, Any]) -> None:
        """Overwrite the named weights. If any name or shape is wrong, none is changed."""
        known = {w.name: w for w in self.session.network.find_weights(list(arrays))}
        matrices = {name: known[name].as_matrix(array) for name, array in arrays.items()}
        for name, matrix in matrices.items():
            known[name].values.assign(matrix)

    def explain(
        self,
        batch_size: int | None = None,
        input_dims: InputDims | None = None,
        optimizer: Optimizer | None = None,
        grid: Grid | tuple[int, int] | int | None = None,
        dtype: DTypeLike | None = None,
        backend: str | Backend | None = None,
        rank: int | None = None,
    ) -> Explanation:
        """What one training step costs a rank, on any grid. Nothing is run, sent or allocated.

        `grid` may be (rows, columns) or a number of ranks, and need not exist. `rank` is 0, which
        has the largest shards, or for a Grid this rank. What is left out is as at `setup`.
        """
        from deuteron.explanation.planning import Planner, planned_grid

        if (old := self._session) is not None:
            batch_size = old.batch_size if batch_size is None else batch_size
            input_dims = {**old.network.input_dims, **(input_dims or {})}
            optimizer, backend = optimizer or old.optimizer, backend or old.backend
            grid = old.network.grid if grid is None else grid
            dtype = as_dtype(dtype, old.network.dtype)
        if batch_size is None:
            raise TypeError("the model is not set up, so explain needs a batch_size")
        planner = Planner(self, batch_size, input_dims or {}, optimizer, as_dtype(dtype), backend)
        return planner.explain(planned_grid(grid, rank))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint into this folder, for `load`. It replaces an earlier `save`."""
        from deuteron.checkpoint import state

        if reason := state.save(self, Path(path)):
            warnings.warn(
                f"the weights are saved, but not the graph ({reason}); so `load` cannot open "
                f"{path}, and CallbackCheckpoint(restart_dir=...) can",
                stacklevel=2,
            )

    def export_weights(self, file: str | os.PathLike[str]) -> None:
        """Write `get_weights()` as one safetensors file, which PyTorch can load."""
        from deuteron.checkpoint import state

        state.export_weights(self, Path(file))

    @property
    def session(self) -> ModelSession:
        """The engine's side of the model. It is internal, and may change in any release."""
        if self._session is None:
            raise RuntimeError("the model is not set up; call model.setup(...) or run(...) first")
        return self._session

    @session.setter
    def session(self, session: ModelSession | None) -> None:
        self._session = session

    def _step(self, purpose: Purpose, batch: Batch) -> tuple[dict[str, float], Results]:
        """The objective and metrics of one mini-batch, and what else its step leaves behind."""
        if "classes" in self.data_info:
            from deuteron.data.classes import numbered

            batch = numbered({"given": batch}, self.data_info)["given"]
        session = self.session
        size = session.count_samples(batch, purpose)
        if size > session.batch_size:
            raise ValueError(
                f"the batch has {size} samples, but the model was set up with batch_size="
                f"{session.batch_size}; pass fewer, or set it up for more"
            )
        results = session.run(StepKind(purpose, size), batch)
        return session.statistics(results.totals, size), results


def load(
    path: str | os.PathLike[str],
    grid: Grid | None = None,
    backend: str | Backend | None = None,
    batch_size: int | None = None,
) -> Model:
    """The model of the latest checkpoint in `path`, set up on any grid and ready for its next step.

    A class of yours is found by its name, so import it first. A smaller `batch_size` than the
    saved one needs less memory.
    """
    from deuteron.checkpoint import state

    return state.load(path, grid, backend, batch_size)
