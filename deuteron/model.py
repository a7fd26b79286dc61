"""The model: a graph with its objective, and the calls that take it one step at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import dnnlib
from deuteron.callbacks.callback import Callback, recorded_hooks
from deuteron.compat.options import model_options, refuse_amp
from deuteron.engine import memory
from deuteron.engine.feed import Batch
from deuteron.engine.handover import hand_over
from deuteron.engine.network import Network
from deuteron.engine.progress import Progress
from deuteron.engine.session import Session
from deuteron.engine.signature import require_same_model
from deuteron.engine.step import Purpose, Results, StepKind
from deuteron.objective import BaseMetric, Metric, ObjectiveFunction, PythonMetric, reported_layers
from deuteron.optimizers import Optimizer
from distmat import Grid
from distmat.comm.verdict import failing_together
from dnnlib import Backend
from layers import Layer, Weights, traverse_layer_graph
from layers.layer import Dims
from layers.naming import as_list
from layers.tensors import gathered
from operators import Operator
from operators.arguments import Argument, checked_count
from operators.datatype import as_dtype

if TYPE_CHECKING:
    from deuteron.explanation import Explanation

DEFAULT_SEED = 42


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
        self.progress = Progress()  # of a run that has not ended
        self.loaded_from: set[str] = set()  # by callbacks, which do so once
        self._session: Session | None = None
        self._stored: tuple[int, Callable[..., None]] | None = None

    def setup(
        self,
        batch_size: int,
        input_dims: Mapping[str, int | Iterable[int]] | None = None,
        optimizer: Optimizer | None = None,
        grid: Grid | None = None,
        dtype: DTypeLike = "float32",
        seed: int = DEFAULT_SEED,
        backend: str | Backend | None = None,
    ) -> None:
        """Check the graph, initialize the weights and record a step. Training starts afresh.

        `input_dims` gives the dims of each data field. The default grid is `Grid.tall()`.
        """
        self._session = self.new_session(
            batch_size, input_dims, optimizer, grid, dtype, seed, backend
        )
        self._as_set_up, self.history, self.loaded_from = self._snapshot(), {}, set()
        self.progress = Progress()

    def carry_on(
        self,
        batch_size: int,
        input_dims: Mapping[str, Dims],
        grid: Grid,
        dtype: np.dtype[Any],
        seed: int,
        backend: Backend,
        afresh: bool = False,
    ) -> None:
        """Take up these settings, and any edits to the model, without losing what was trained.

        Fields keep the dims that they had. With `afresh`, the weights move to new memory anyway.
        """
        old = self.session
        current = old.network.grid, old.network.dtype, old.seed, old.backend, self._as_set_up
        if afresh or (grid, dtype, seed, backend, self._snapshot()) != current:
            dims = {**input_dims, **old.network.input_dims}
            new = self.new_session(batch_size, dims, old.optimizer, grid, dtype, seed, backend)
            hand_over(old, new)
            self._session, self._as_set_up = new, self._snapshot()
        elif batch_size > old.batch_size:
            memory.check_step(old, batch_size)
        self.session.batch_size = max(batch_size, old.batch_size)

    def _snapshot(self) -> list[Any]:
        """All that a user may edit between two runs."""
        terms = ObjectiveFunction(self.objective_function).terms
        parts: list[object] = [*self.layers, *terms, *self.metrics]
        parts += [weights for layer in self.layers for weights in layer.weights]
        return [self.micro_batch_size] + [
            [_comparable(value) for name, value in vars(part).items() if name != "children"]
            for part in parts
        ]

    def new_session(
        self,
        batch_size: int,
        input_dims: Mapping[str, int | Iterable[int]] | None,
        optimizer: Optimizer | None,
        grid: Grid | None,
        dtype: DTypeLike,
        seed: int,
        backend: str | Backend | None,
        one_dtype: bool = False,
    ) -> Session:
        """A session of this model, which the model itself does not take up."""
        if grid is not None and not isinstance(grid, Grid):
            raise TypeError(f"grid must be a distmat.Grid, such as Grid(height=2), not {grid!r}")
        grid = grid or Grid.tall()
        with failing_together(grid.comm):
            batch_size, micro = self._checked_sizes(batch_size)
            seed = checked_count("seed", seed, least=None) % 2**63
            backend = dnnlib.get_backend(backend)
            network = self._new_network(input_dims, grid, dtype, backend, one_dtype)
            hooks = [type(c).__name__ for c in self.callbacks if any(recorded_hooks([c]))]
        require_same_model(
            network,
            batch_size=batch_size,
            micro_batch_size=micro,
            seed=seed,
            device=backend.device,
            optimizer=optimizer,
            callbacks=hooks,
        )
        memory.check_weights(network, optimizer, backend.device)
        with failing_together(grid.comm):
            session = Session(network, batch_size, seed, backend, micro)
            session.initialize_weights()
            session.set_optimizer(optimizer)
            session.set_hooks(recorded_hooks(self.callbacks))
        memory.check_step(session, batch_size)
        return session

    def _checked_sizes(self, batch_size: int) -> tuple[int, int | None]:
        micro = self.micro_batch_size
        return (
            checked_count("batch_size", batch_size, least=1),
            None if micro is None else checked_count("micro_batch_size", micro, least=1),
        )

    def _new_network(
        self,
        input_dims: Mapping[str, int | Iterable[int]] | None,
        grid: Grid,
        dtype: DTypeLike,
        backend: Backend,
        one_dtype: bool = False,
    ) -> Network:
        refuse_amp(self.amp)
        dims = {
            field: Argument(f"input_dims[{field!r}]", int, repeated=True).convert(value) or (1,)
            for field, value in (input_dims or {}).items()
        }
        graph = self.layers, ObjectiveFunction(self.objective_function), self.metrics
        with dnnlib.using(backend):
            return Network(*graph, dims, grid, as_dtype(dtype), one_dtype)

    def explain(
        self,
        batch_size: int | None = None,
        input_dims: Mapping[str, int | Iterable[int]] | None = None,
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
        sizes, backend = self._checked_sizes(batch_size), dnnlib.get_backend(backend)
        network = partial(self._new_network, input_dims, dtype=as_dtype(dtype), backend=backend)
        planner = Planner(network, *sizes, optimizer, recorded_hooks(self.callbacks), backend)
        return planner.explain(planned_grid(grid, rank))

    def put_away(self, revive: Callable[[Model, Mapping[str, Dims]], None]) -> None:
        """Drop the session. `revive` makes it again, once the next run knows its data's dims."""
        self._stored, self._session = (self.seed, revive), None

    def revive(self, input_dims: Mapping[str, Dims]) -> None:
        stored, self._stored = self._stored, None
        if stored is not None:
            stored[1](self, input_dims)

    @property
    def seed(self) -> int:
        if self._stored is not None:
            return self._stored[0]
        return self.session.seed if self.is_set_up else DEFAULT_SEED

    @property
    def is_set_up(self) -> bool:
        return self._session is not None

    @property
    def session(self) -> Session:
        if self._session is None:
            raise RuntimeError("the model is not set up; call model.setup(...) or run(...) first")
        return self._session

    @property
    def grid(self) -> Grid:
        return self.session.network.grid

    def train_step(self, batch: Batch) -> float:
        """Update the weights once. Returns the objective before the update."""
        return self.step("train", batch)[0]["objective"]

    def gradients(self, batch: Batch) -> tuple[float, dict[str, NDArray[Any]]]:
        """The objective, and its whole gradient for all weights that are trained, by name.

        This is the next `train_step` without its update: even the dropout masks are the same.
        """
        statistics, results = self.step("gradients", batch)
        trained = [w for w in self.session.network.weights if w.trainable]
        return statistics["objective"], {w.name: w.gathered(results.gradients[w]) for w in trained}

    def step(self, purpose: Purpose, batch: Batch) -> tuple[dict[str, float], Results]:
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint into this folder, for `load`. It replaces an earlier `save`."""
        from deuteron import checkpoint

        if reason := checkpoint.save(self, Path(path)):
            warnings.warn(
                f"the weights are saved, but not the graph ({reason}); so `load` cannot open "
                f"{path}, and CallbackCheckpoint(restart_dir=...) can",
                stacklevel=2,
            )

    def export_weights(self, file: str | os.PathLike[str]) -> None:
        """Write `get_weights()` as one safetensors file, which PyTorch can load."""
        from deuteron import checkpoint

        checkpoint.export_weights(self, Path(file))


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
    from deuteron import checkpoint

    return checkpoint.load(path, grid, backend, batch_size)


def _comparable(value: Any) -> Any:
    """Plain values as they are now, and any other object by its identity."""
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if isinstance(value, Operator):
        return type(value), _comparable(list(vars(value).values()))
    return value if isinstance(value, int | float | str) else id(value)
