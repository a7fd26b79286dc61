"""Files that take a graph and its data to new ranks.

cloudpickle sends the classes of a script or a notebook by value. Large arrays go into files of
their own, which all ranks map instead of holding a copy each.
"""

from __future__ import annotations

import itertools
import mmap
import pickle
from pathlib import Path
from typing import Any

import cloudpickle

from layers import Layer

_LARGE = 2**20  # bytes


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves each layer empty, to be filled later. Following its links would recurse too deep."""

    pending: list[Layer]

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Layer):
            return super().reducer_override(value)
        self.pending.append(value)
        return object.__new__, (type(value),)


def dump(value: Any, path: Path) -> None:
    buffers: list[pickle.PickleBuffer] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE:
            return True
        buffers.append(buffer)
        return False

    with path.open("wb") as file:
        pickler = _Pickler(file, 5, stays_inside)
        pickler.pending = []
        try:
            pickler.dump(value)
            while pickler.pending:
                layer = pickler.pending.pop()
                pickler.dump((layer, vars(layer)))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"the model or its data cannot be sent to new ranks ({error}); start the script "
                "with `deuteron run -n RANKS` instead"
            ) from error
        pickler.dump(None)
    for number, buffer in enumerate(buffers):
        path.with_suffix(f".{number}.raw").write_bytes(buffer.raw())


def load(path: Path) -> Any:
    def mapped(number: int) -> mmap.mmap:
        with path.with_suffix(f".{number}.raw").open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    with path.open("rb") as file:
        unpickler = pickle.Unpickler(file, buffers=map(mapped, itertools.count()))
        value = unpickler.load()
        for layer, attributes in iter(unpickler.load, None):
            vars(layer).update(attributes)
    return value
