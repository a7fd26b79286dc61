"""The training, validation or test part of the data, and its mini-batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from deuteron.data.shuffle import Shuffle
from deuteron.engine.feed import Batch, by_position, field_shape, read_block
from layers.naming import blaming
from operators.arguments import unknown

Mode: TypeAlias = Literal["train", "validate", "test"]
MODES: tuple[Mode, ...] = get_args(Mode)


class Split:
    """Fields that have a row for each sample, or those of their rows that `samples` lists."""

    def __init__(
        self, fields: Mapping[str, Any], samples: NDArray[Any] | None = None, shuffles: bool = True
    ) -> None:
        if not isinstance(fields, Mapping) or not fields:
            raise TypeError("it must map each field to an array, as in {'samples': x, 'labels': y}")
        self.fields = {name: by_position(name, field) for name, field in fields.items()}
        shapes = {name: field_shape(name, field) for name, field in self.fields.items()}
        sizes = {name: shape[0] for name, shape in shapes.items()}
        if len(set(sizes.values())) > 1 or 0 in sizes.values():
            raise ValueError(f"all fields need the same number of samples, at least 1, not {sizes}")
        self._size = max(sizes.values()) if samples is None else len(samples)
        self._samples, self._shuffles = samples, shuffles
        self.dims = {name: shape[1:] or (1,) for name, shape in shapes.items()}
        self._shuffle: Shuffle | None = None

    def __len__(self) -> int:
        return self._size

    def batch(self, first: int, stop: int, shuffle_key: tuple[int, ...] | None) -> Batch:
        """The samples at these places of a pass. Nothing is read until a rank takes its part."""
        if shuffle_key is None or not self._shuffles:
            indices = np.arange(first, stop)
        else:
            if self._shuffle is None or self._shuffle.key != shuffle_key:
                self._shuffle = Shuffle(self._size, shuffle_key)
            indices = self._shuffle.samples(first, stop)
        indices = indices if self._samples is None else self._samples[indices]
        for field in self.fields.values():  # one that holds the last mini-batch's samples
            getattr(field, "release", lambda: None)()
        return {name: _Rows(field, indices, self.dims[name]) for name, field in self.fields.items()}


class _Rows:
    """Some rows of a field, read when sliced."""

    dtype = None

    def __init__(self, field: Any, indices: NDArray[Any], dims: tuple[int, ...]) -> None:
        self._field, self._indices, self.shape = field, indices, (len(indices), *dims)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, part: slice) -> Any:
        return self._read(part, lambda rows: self._field[rows])

    def read_block(self, part: slice, dims: tuple[int, ...], block: tuple[slice, ...]) -> Any:
        return self._read(part, lambda rows: read_block(self._field, rows, dims, block))

    def _read(self, part: slice, read: Callable[[Any], Any]) -> Any:
        if isinstance(self._field, np.ndarray):
            return read(self._indices[part])
        # Files such as HDF5 take their indices in ascending order only.
        ascending, places = np.unique(self._indices[part], return_inverse=True)
        try:
            return np.asarray(read(ascending))[places]
        except (TypeError, AttributeError):  # it takes slices only
            return np.concatenate([read(slice(k, k + 1)) for k in ascending.tolist()])[places]


def as_splits(data: Any) -> dict[Mode, Split]:
    if not isinstance(data, Mapping) or not data:
        raise TypeError(
            'the data must map "train", "validate" or "test" to its fields, as in '
            "{'train': {'samples': x, 'labels': y}}"
        )
    for mode in data:
        if mode not in MODES:
            raise ValueError(unknown("part of the data", mode, MODES))
    splits = {}
    for mode in (mode for mode in MODES if mode in data):
        with blaming(f'the "{mode}" data'):
            splits[mode] = data[mode] if isinstance(data[mode], Split) else Split(data[mode])
    return splits
