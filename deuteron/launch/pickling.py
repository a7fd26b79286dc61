"""Files that take a graph and its data to new ranks.

cloudpickle sends the classes of a script or a notebook by value. Large arrays go into files of
their own, which all ranks map instead of holding a copy each.
"""

from __future__ import annotations

import itertools
import mmap
import pickle
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import cloudpickle

_LARGE = 2**20  # bytes


def send(
    value: Any,
    file: IO[bytes],
    known: Sequence[Any] = (),
    stays_inside: Callable[[pickle.PickleBuffer], bool] | None = None,
) -> None:
    """Pickle into a stream. The `known` objects are left out: the reader has their counterparts."""
    places = {id(part): place for place, part in enumerate(known)}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            return places.get(id(value))

    try:
        Pickler(file, 5, stays_inside).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"the model or its data cannot be sent to new ranks ({error}); start the script "
            "with `deuteron run -n RANKS` instead"
        ) from error


def receive(file: IO[bytes], known: Sequence[Any] = (), buffers: Iterable[Any] = ()) -> Any:
    """Unpickle what `send` wrote."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return known[place]

    return Unpickler(file, buffers=buffers).load()


def dump(value: Any, path: Path) -> None:
    """Pickle into a file, with each large array in another beside it."""
    numbers = itertools.count()

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE:
            return True
        path.with_suffix(f".{next(numbers)}.raw").write_bytes(buffer.raw())
        return False

    with path.open("wb") as file:
        send(value, file, (), stays_inside)


def load(path: Path) -> Any:
    """Unpickle what `dump` wrote."""

    def mapped(number: int) -> mmap.mmap:
        with path.with_suffix(f".{number}.raw").open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    with path.open("rb") as file:
        return receive(file, (), map(mapped, itertools.count()))
