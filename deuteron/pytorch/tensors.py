"""What stands for one of PyTorch's tensors while a module is converted."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch

import layers
from deuteron.pytorch.parameters import Parameter
from deuteron.pytorch.sizes import BatchAxis, Known, MixesSamples, Unsupported
from layers import Layer, Weights
from layers.arrays.shapes import dims_of
from layers.dims import Dims


class Origin(NamedTuple):
    """The operation that made a tensor. Patterns such as attention are found by following these."""

    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None


@dataclass(eq=False)
class Tensor:
    """A tensor for a batch of one: a view, by `strides`, of a layer, a parameter or a constant.

    Permuting and expanding change only the strides, and layers are made when one is asked for. So
    the transposes around an attention cancel, and a Linear's `weight.T` is still its weights.
    The conversion fills in `batch`, `dtype` and `origin`; a view has none of them.
    """

    source: Any  # a Layer, a Parameter, an array, or None for a constant that differs by sample
    shape: Dims
    strides: Dims
    batch: BatchAxis | None = None
    dtype: Any = None
    origin: Origin = Origin("")  # noqa: RUF009
    known: Known | None = None
    _layers: dict[Dims | None, Layer] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Any, shape: Iterable[int]) -> Tensor:
        """View the source's entries in C order."""
        shape = tuple(shape)
        return cls(source, shape, tuple(math.prod(shape[k + 1 :]) for k in range(len(shape))))

    @classmethod
    def constant(cls, values: Any) -> Tensor:
        """Keep only one index of each axis along which the values do not change."""
        array = whole = np.asarray(values, np.float64)
        for axis in range(array.ndim):
            first = array[(slice(None),) * axis + (slice(1),)]
            array = first if (array == first).all() else array
        return cls.of(np.ascontiguousarray(array), array.shape).expanded(whole.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dims(self) -> Dims:
        """The shape without the batch's axis."""
        axis = self.batch.axis if self.batch and self.shape[self.batch.axis] == 1 else None
        return tuple(n for k, n in enumerate(self.shape) if k != axis) or (1,)

    @property
    def array(self) -> Any:
        """The values of a constant, and otherwise None."""
        if not isinstance(self.source, np.ndarray):
            return None
        strides = [stride * self.source.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(self.source, self.shape, strides)

    @property
    def number(self) -> float | None:
        """The value of a constant whose entries are all the same."""
        is_uniform = isinstance(self.source, np.ndarray) and self.source.size == 1
        return float(self.source.item()) if is_uniform else None

    @property
    def stored_order(self) -> list[int]:
        """The axes along which the source has entries, from its slowest to its fastest."""
        stored = (k for k, n in enumerate(self.shape) if n > 1 and self.strides[k])
        return sorted(stored, key=lambda k: -self.strides[k])

    @property
    def is_contiguous(self) -> bool:
        return self.stored_order == _long_axes(self.shape)

    def is_same(self, other: Any) -> bool:
        same_view = isinstance(other, Tensor) and other.strides == self.strides
        return same_view and other.source is self.source and other.shape == self.shape

    def within_sample(self, *axes: int) -> list[int]:
        """Count these axes from 0, and refuse the batch's."""
        counted = [axis % max(self.ndim, 1) for axis in axes]
        if self.batch and self.batch.axis in counted:
            raise MixesSamples
        return counted

    def weights(self, shape: Sequence[int]) -> Weights | None:
        """The weights, if this is a parameter of that shape as the module has it."""
        is_own = isinstance(self.source, Parameter) and self.source.shape == tuple(shape)
        return self.source.weights() if is_own and self.is_contiguous else None

    def permuted(self, axes: Iterable[int]) -> Tensor:
        axes = list(axes)
        shape, strides = (tuple(values[k] for k in axes) for values in (self.shape, self.strides))
        return Tensor(self.source, shape, strides)

    def swapped(self, first: int, second: int) -> Tensor:
        axes = list(range(self.ndim))
        if axes:
            axes[first], axes[second] = axes[second], axes[first]
        return self.permuted(axes)

    def expanded(self, shape: Sequence[int]) -> Tensor:
        own = (s if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))
        return self._view(shape, (*[0] * (len(shape) - self.ndim), *own))

    def compact(self) -> Tensor:
        """Undo `expanded`, but keep the number of axes."""
        shape = [n if s else 1 for n, s in zip(self.shape, self.strides, strict=True)]
        return self._view(shape, self.strides)

    def reshaped(self, shape: Iterable[int]) -> Tensor:
        shape = tuple(shape)
        if [n for n in shape if n > 1] == [n for n in self.shape if n > 1]:
            strides = (self.strides[k] for k in _long_axes(self.shape))
            return self._view(shape, [next(strides) if n > 1 else 0 for n in shape])
        return Tensor.of(self.source if self.is_contiguous else self._whole(), shape)

    def _view(self, shape: Iterable[int], strides: Iterable[int]) -> Tensor:
        """Make a view with the same order of entries, and share the layers if it has as many."""
        view = Tensor(self.source, tuple(shape), tuple(strides))
        view._layers = self._layers if view.size == self.size else {}
        return view

    def layer(self, *dims: int) -> Layer:
        """A layer that has the entries in C order, with these dims or else with its own."""
        if (dims := dims or self.dims) not in self._layers:
            self._layers[dims] = with_dims(self._whole(), dims)
        return self._layers[dims]

    def _whole(self) -> Layer:
        if None not in self._layers:
            y, stored, long = self._source_layer(), self.stored_order, _long_axes(self.shape)
            if stored != sorted(stored):
                y = with_dims(y, [self.shape[k] for k in stored])
                y = layers.TensorPermute(y, axes=map(stored.index, sorted(stored)))
            if len(stored) < len(long):
                y = with_dims(y, [self.shape[k] if k in stored else 1 for k in long])
                y = layers.Broadcast(y, dims=[self.shape[k] for k in long])
            self._layers[None] = y
        return self._layers[None]

    def _source_layer(self) -> Layer:
        if self.source is None:
            raise MixesSamples
        if isinstance(self.source, np.ndarray):
            values = {"values": self.source} if self.number is None else {"value": self.number}
            return layers.Constant(num_neurons=self.source.size, **values)
        return self.source.layer if isinstance(self.source, Parameter) else self.source


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [k for k, n in enumerate(shape) if n > 1]


def known_dims(layer: Layer) -> Dims:
    """Return `layer.shape`, without looking for edits."""
    return cast(Dims, dims_of(layer))


def with_dims(layer: Layer, dims: Iterable[int]) -> Layer:
    dims = tuple(dims) or (1,)
    if type(layer) is layers.Reshape and known_dims(layer) != dims:
        layer = layer.parents[0]
    return layer if known_dims(layer) == dims else layers.Reshape(layer, dims=dims)


def from_known(known: Known, places: Sequence[BatchAxis]) -> Tensor:
    """Make a constant of a tensor that is the same for every sample."""
    if known.one.is_complex():
        raise Unsupported("layers have no complex numbers; use their real and imaginary parts")
    tensor = Tensor.of(None, known.one.shape)
    for place in places or (None,):
        samples = place.by_sample(known.many) if place and known.one.numel() else known.many
        if torch.allclose(samples.double(), known.one.double(), 0, 0, equal_nan=True):
            tensor = Tensor.constant(known.one.double().numpy())
            break
    tensor.batch, tensor.dtype, tensor.known = place, known.one.dtype, known
    return tensor


def entrywise(function: Callable[..., Any], *operands: Any) -> Tensor:
    """Apply a function of layers and numbers to tensors that broadcast, in their stored order."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    varying = [x for x in tensors if x.number is None] or tensors[:1]
    compact = {x: x.expanded(shape).compact() for x in varying}
    full = np.broadcast_shapes(*(x.shape for x in compact.values()))
    first = max(compact.values(), key=lambda x: x.size)
    long = first.stored_order if first.shape == full else _long_axes(full)
    order = [*long, *(k for k in range(len(full)) if k not in long)]
    is_alike = isinstance(first.source, Layer) and all(x.shape == full for x in compact.values())

    def layer(x: Tensor) -> Layer:
        dims: Any = known_dims(first.source) if is_alike else [x.shape[k] for k in long] or [1]
        return (x if x.is_contiguous and long == sorted(long) else x.permuted(order)).layer(*dims)

    given = (layer(compact[x]) if x in varying else getattr(x, "number", x) for x in operands)
    result = Tensor.of(function(*given), (full[k] for k in order))
    return result.permuted(np.argsort(order)).expanded(shape)
