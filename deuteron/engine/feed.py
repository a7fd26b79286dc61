"""Checking a mini-batch, and copying this rank's part of it into the Input layers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from distmat import DistTensor
from distmat.generic import Distributed
from distmat.layout import as_slices
from dnnlib.memory import as_array, assign
from layers import Input
from layers.layer import Dims
from layers.tensors import as_tensor

Batch: TypeAlias = Mapping[str, Any]
"""Maps each field to the whole (B, *dims) mini-batch, as anything with `len` and slices."""


def by_position(name: str, field: Any) -> Any:
    """Lists as arrays, since they may be ragged, and pandas objects, since they index by label."""
    if not isinstance(field, list | tuple) and not hasattr(field, "iloc"):
        return field
    try:
        return np.asarray(field)
    except ValueError as error:
        raise ValueError(
            f"the samples of the field {name!r} must have one shape ({error})"
        ) from None


def field_shape(name: str, field: Any) -> tuple[int, ...]:
    """(B, *dims), from the field's first sample if it has no `shape`."""
    field = by_position(name, field)
    try:
        probe = field if hasattr(field, "shape") and hasattr(field, "dtype") else None
        probe = np.asarray(field[:1]) if probe is None else probe
        shape = (len(field), *probe.shape[1:])
    except (TypeError, KeyError, IndexError, ValueError) as error:
        raise TypeError(
            f"the field {name!r} must be an array with a row for each sample, "
            f"not a {type(field).__name__} ({error})"
        ) from None
    if getattr(probe.dtype, "kind", "f") not in "biuf":
        raise TypeError(f"the field {name!r} must hold real numbers, not {probe.dtype}")
    return shape


def count_samples(
    batch: Batch, inputs: Iterable[Input], input_dims: Mapping[str, Dims]
) -> int | None:
    """The batch size, once the fields that `inputs` read have passed every check.

    The checks look at what all ranks see alike, so all fail together.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"a batch maps each field to an array, as in {{'samples': x}}; "
            f"this one is a {type(batch).__name__}"
        )
    sizes = {}
    for layer in inputs:
        name, dims = layer.data_field, layer.output_dims[0]
        if name not in batch:
            raise ValueError(
                f"{layer.label} reads the field {name!r}, but the data has only {list(batch)}"
            )
        sizes[name], *found = field_shape(name, batch[name])
        if not _fits(tuple(found), dims) and tuple(found) != input_dims.get(name):
            raise ValueError(
                f"{layer.label} expects samples with the dims {list(dims)}, but the field "
                f"{name!r} has the shape {(sizes[name], *found)}, whose first axis counts samples"
            )
    sizes = sizes or {name: len(field) for name, field in batch.items()}
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        raise ValueError(
            f"all fields must have the same number of samples, at least 1, not {sizes}"
        )
    return next(iter(sizes.values()), None)


def _fits(found: Dims, dims: Dims) -> bool:
    """Flattening is harmless, but other axes of the same total size are likely transposed."""
    if found == dims:
        return True
    ours, theirs = ([n for n in shape if n != 1] for shape in (dims, found))
    is_flat = min(len(ours), len(theirs)) <= 1
    return ours == theirs or (is_flat and math.prod(ours) == math.prod(theirs))


class Inlet:
    """Fills one Input layer's output. It reads only the samples or blocks of this rank."""

    def __init__(self, field: str, output: Distributed, first_sample: int) -> None:
        tensor, self._first_sample = as_tensor(output), first_sample
        self._field, self._target, self._samples = field, tensor.local, tensor.owned[0]
        self._dims, self._block = tensor.shape[1:], as_slices(tensor.owned[1:])
        self._reads_block = isinstance(output, DistTensor)

    def fill(self, batch: Batch, first: int) -> None:
        """Take the mini-batch that starts at sample `first` of the batch."""
        if self._target.size:
            own, first = self._samples, first + self._first_sample
            rows = slice(first + own.start, first + own.stop, own.step)
            field: Any = getattr(batch[self._field], "iloc", batch[self._field])
            if self._reads_block:
                assign(self._target, read_block(field, rows, self._dims, self._block))
            else:
                assign(self._target, as_array(field[rows]).reshape(len(own), -1)[:, self._block[0]])


def read_block(field: Any, rows: Any, dims: Dims, block: tuple[slice, ...]) -> Any:
    """That block of each of these samples. The rest is not read, if the field can avoid it."""
    if hasattr(field, "read_block"):
        return field.read_block(rows, dims, block)
    if isinstance(field, np.ndarray) and field.flags.c_contiguous:
        field = field.reshape(len(field), *dims)
    if tuple(getattr(field, "shape", ())[1:]) == dims:
        with contextlib.suppress(Exception):  # it may take rows only; a real fault recurs below
            return as_array(field[(rows, *block)])
    return as_array(field[rows]).reshape(-1, *dims)[(slice(None), *block)]
