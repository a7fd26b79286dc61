"""From a user's model to its session, with the checks that make all ranks fail together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from numpy.typing import DTypeLike

import dnnlib
from deuteron.callbacks.callback import recorded_hooks
from deuteron.compat.options import refuse_amp
from deuteron.engine import memory
from deuteron.engine.network import Network
from deuteron.engine.progress import Progress
from deuteron.engine.session import Session
from deuteron.engine.signature import require_same_model
from deuteron.objective import ObjectiveFunction
from deuteron.optimizers import Optimizer
from distmat import Grid
from distmat.comm.verdict import failing_together
from dnnlib import Backend
from operators import Operator
from operators.arguments import Argument, checked_count
from operators.datatype import as_dtype

if TYPE_CHECKING:
    from deuteron.model import Model

DEFAULT_SEED = 42

InputDims: TypeAlias = Mapping[str, int | Iterable[int]]


class Settings(NamedTuple):
    """The arguments of `Model.setup`, in its order."""

    batch_size: int
    input_dims: InputDims
    optimizer: Optimizer | None
    grid: Grid | None
    dtype: DTypeLike
    seed: int
    backend: str | Backend | None


class ModelSession(Session):
    """A session, with what one `run` of its model leaves for the next."""

    def __init__(
        self, model: Model, network: Network, batch_size: int, seed: int, backend: Backend
    ) -> None:
        super().__init__(network, batch_size, seed, backend, checked_micro_batch_size(model))
        self.snapshot = snapshot(model)
        self.progress = Progress()  # of a run that has not ended
        self.loaded_from: set[str] = set()  # by callbacks, which do so once

    @property
    def settings(self) -> Settings:
        return Settings(
            self.batch_size,
            self.network.input_dims,
            self.optimizer,
            self.network.grid,
            self.network.dtype,
            self.seed,
            self.backend,
        )


def new_session(model: Model, settings: Settings, one_dtype: bool = False) -> ModelSession:
    """With initial weights and a recorded step. The model itself stays as it is."""
    grid, optimizer = grid_or_default(settings.grid), settings.optimizer
    with failing_together(grid.comm):
        batch_size = checked_count("batch_size", settings.batch_size, least=1)
        micro_batch_size = checked_micro_batch_size(model)
        seed = checked_count("seed", settings.seed, least=None) % 2**63
        backend = dnnlib.get_backend(settings.backend)
        network = new_network(model, settings.input_dims, settings.dtype, backend, grid, one_dtype)
        recorded = [type(c).__name__ for c in model.callbacks if any(recorded_hooks([c]))]
    require_same_model(
        network,
        batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        seed=seed,
        device=backend.device,
        optimizer=optimizer,
        callbacks=recorded,
    )
    memory.check_weights(network, optimizer, backend.device)
    with failing_together(grid.comm):
        session = ModelSession(model, network, batch_size, seed, backend)
        session.initialize_weights()
        session.set_optimizer(optimizer)
        session.set_hooks(recorded_hooks(model.callbacks))
    memory.check_step(session, batch_size)
    return session


def new_network(
    model: Model,
    input_dims: InputDims,
    dtype: DTypeLike,
    backend: Backend,
    grid: Grid,
    one_dtype: bool = False,
) -> Network:
    refuse_amp(model.amp)
    dims = {
        field: Argument(f"input_dims[{field!r}]", int, repeated=True).convert(value) or (1,)
        for field, value in input_dims.items()
    }
    graph = model.layers, ObjectiveFunction(model.objective_function), model.metrics
    with dnnlib.using(backend):
        return Network(*graph, dims, grid, as_dtype(dtype), one_dtype)


def grid_or_default(grid: Grid | None) -> Grid:
    if grid is not None and not isinstance(grid, Grid):
        raise TypeError(f"grid must be a distmat.Grid, such as Grid(height=2), not {grid!r}")
    return grid or Grid.tall()


def checked_micro_batch_size(model: Model) -> int | None:
    size = model.micro_batch_size
    return None if size is None else checked_count("micro_batch_size", size, least=1)


def snapshot(model: Model) -> list[Any]:
    """All that a user may edit between two runs."""
    terms = ObjectiveFunction(model.objective_function).terms
    parts: list[object] = [*model.layers, *terms, *model.metrics]
    parts += [weights for layer in model.layers for weights in layer.weights]
    return [model.micro_batch_size] + [
        [_comparable(value) for name, value in vars(part).items() if name != "children"]
        for part in parts
    ]


def _comparable(value: Any) -> Any:
    """Plain values as they are now, and any other object by its identity."""
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if isinstance(value, Operator):
        return type(value), _comparable(list(vars(value).values()))
    return value if isinstance(value, int | float | str) else id(value)
