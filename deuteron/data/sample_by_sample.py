"""Fields whose samples come from a function of their index."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.naming import blaming
from operators.arguments import Argument, checked_count


def sample_by_sample(
    count: Any, dims: Mapping[str, Any], read: Callable[[int], Mapping[str, Any]]
) -> dict[str, Any]:
    """`read` gives all fields of a sample at once, and is called once for each in a mini-batch."""
    samples = _Samples(checked_count("the number of samples", count, least=1), read)
    return {name: _Field(samples, name, field_dims) for name, field_dims in dims.items()}


class _Samples:
    def __init__(self, count: int, read: Callable[[int], Mapping[str, Any]]) -> None:
        self.count, self._read = count, read
        self._held: dict[int, Mapping[str, Any]] = {}

    def at(self, index: int) -> Mapping[str, Any]:
        if index not in self._held:
            # The function may fill and return the same array on every call.
            self._held[index] = {name: _array(value) for name, value in self._read(index).items()}
        return self._held[index]

    def release(self) -> None:
        self._held.clear()


class _Field:
    dtype = np.dtype(np.float64)

    def __init__(self, samples: _Samples, name: str, dims: Any) -> None:
        self._samples, self._name, self.release = samples, name, samples.release
        dims = Argument(f"the dims of the {name}", int, repeated=True).convert(dims)
        self.shape = (samples.count, *(dims or (1,)))

    def __len__(self) -> int:
        return self._samples.count

    def __getitem__(self, indices: NDArray[Any]) -> NDArray[Any]:
        return np.stack([self._one(index) for index in indices.tolist()])

    def _one(self, index: int) -> NDArray[Any]:
        with blaming(f"sample {index}"):
            values, dims = self._samples.at(index).get(self._name), self.shape[1:]
            if values is None or values.size != math.prod(dims) or values.dtype.kind not in "biuf":
                found = "missing" if values is None else f"{values.size} of {values.dtype}"
                raise ValueError(
                    f"its {self._name} must be {math.prod(dims)} number(s), as the dims "
                    f"{list(dims)} say, but are {found}"
                )
        shaped: NDArray[Any] = values.reshape(dims)
        return shaped


def _array(value: Any) -> NDArray[Any]:
    return np.array(list(value) if hasattr(value, "__next__") else np.asarray(value))
