"""Fields whose samples come from a function of their index."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.naming import blaming
from operators.arguments import Argument, checked_count

_WHOLE = (0, 1)


def sample_by_sample(
    count: Any,
    dims: Mapping[str, Any],
    read: Callable[..., Mapping[str, Any]],
    in_parts: bool = False,
) -> dict[str, Any]:
    """`read(index)` gives all fields of a sample at once, and is called once for each in a batch.

    With `in_parts`, `read(index, k, n)` may give just the k-th of n slabs of the large fields.
    """
    samples = _Samples(checked_count("the number of samples", count, least=1), read, in_parts)
    return {name: _Field(samples, name, field_dims) for name, field_dims in dims.items()}


class _Samples:
    def __init__(self, count: int, read: Callable[..., Mapping[str, Any]], in_parts: bool) -> None:
        self.count, self._read, self.in_parts = count, read, in_parts
        self.slab = _WHOLE  # the last that was asked for, which the small fields come with too
        self._held: dict[tuple[int, ...], Mapping[str, Any]] = {}

    def at(self, index: int, slab: tuple[int, int]) -> Mapping[str, Any]:
        key = (index,) if slab == _WHOLE else (index, *slab)
        if key not in self._held:
            # The function may fill and return the same array on every call.
            self._held[key] = {name: _array(value) for name, value in self._read(*key).items()}
        return self._held[key]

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

    def read_block(
        self, indices: NDArray[Any], dims: tuple[int, ...], block: tuple[slice, ...]
    ) -> NDArray[Any]:
        thickness = block[1].stop - block[1].start if len(dims) > 1 else 0
        may_slice = self._samples.in_parts and dims == self.shape[1:] and thickness
        if may_slice and dims[1] % thickness == block[1].start % thickness == 0:
            self._samples.slab = slab = block[1].start // thickness, dims[1] // thickness
            shape = dims[0], thickness, *dims[2:]
            parts: list[Any] = [self._samples.at(k, slab).get(self._name) for k in indices.tolist()]
            if all(part is not None and part.size == math.prod(shape) for part in parts):
                return np.reshape(parts, (-1, *shape))[:, block[0], :, *block[2:]]
        return self[indices].reshape(-1, *dims)[:, *block]

    def _one(self, index: int) -> NDArray[Any]:
        dims = self.shape[1:]
        with blaming(f"sample {index}"):
            values = self._samples.at(index, self._samples.slab).get(self._name)
            if values is not None and values.size != math.prod(dims):
                values = self._samples.at(index, _WHOLE)[self._name]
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
