"""Layers that see a mini-batch as an N-D tensor, of which a rank may hold just a block."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray

import dnnlib
from distmat import DistMatrix, DistTensor
from distmat.maps import Distributed
from distmat.tensor.tensor import as_tensor
from dnnlib.core.placeholder import Array
from dnnlib.kernels.maps import copied
from layers.layer import Dims, Layer, Matrices


class TensorLayer(Layer):
    """A layer that sees its mini-batches as N-D tensors.

    `forward(*xs, y)` and `backward(*xs, dy, *dxs)` get DistTensors of (samples, *dims).

    Under a `parallel_strategy` those are split in blocks. Otherwise they are views of
    data-parallel matrices, whose blocks are whole samples. The same code serves both.
    """

    can_split_samples = True

    forward: ClassVar[Callable[..., object]]
    backward: ClassVar[Callable[..., object]]

    def whole_axes(self) -> Sequence[int]:
        return range(len(self.output_dims[0]))

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        self.forward(*map(self._view, (*inputs, *outputs), self.input_dims + self.output_dims))

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        dims = self.input_dims + self.output_dims + self.input_dims
        self.backward(*map(self._view, (*inputs, *output_grads, *input_grads), dims))

    def _view(self, x: DistMatrix, dims: Dims) -> Any:
        return as_tensor(x, dims)


class WholeSampleLayer(TensorLayer):
    """A layer that runs data-parallel, whatever its `data_layout`, and so sends nothing itself.

    `forward(*xs, y)` and `backward(*xs, dy, *dxs)` get this rank's samples as (samples, *dims)
    arrays. There may be no samples at all.
    """

    can_split_samples = False

    def _view(self, x: DistMatrix, dims: Dims) -> Array:
        return samples(x, dims)


def samples(matrix: DistMatrix, dims: Dims) -> Array:
    """A view of the local matrix, which must hold whole samples, with the samples first."""
    return matrix.local.T.reshape(matrix.local_width, *dims)


def as_tensors(layer: Layer, *batches: Distributed) -> list[DistTensor]:
    """View mini-batches as tensors, with the input's dims if the layer has whole samples."""
    dims = layer.input_dims[0] if layer.whole_axes() else None
    return [as_tensor(x, dims) for x in batches]


def input_tensors(layer: Layer, batches: Matrices) -> list[DistTensor]:
    """View a layer's inputs, or their gradients, as tensors with its `tensor_dims`."""
    return [as_tensor(x, layer.tensor_dims(index)) for index, x in enumerate(batches)]


def gathered(x: Distributed, dims: Dims) -> NDArray[Any]:
    """Gather the whole mini-batch as a (B, *dims) array, on every rank."""
    return x.gather() if isinstance(x, DistTensor) else x.gather().T.reshape(x.width, *dims)


def global_indices(x: Distributed, first_sample: int = 0) -> tuple[Array, ...]:
    """Return entry-wise operands: each entry's sample, then terms that add up to its feature."""
    if not isinstance(x, DistTensor):
        return x.global_cols + first_sample, x.global_rows
    features = (x.index(k) * math.prod(x.shape[k + 1 :]) for k in range(1, x.ndim))
    return x.index(0) + first_sample, *features


def counters(seed: Any, stream: Any, step: Any, sample: Any, *terms: Any) -> tuple[Any, ...]:
    """Make the arguments of `fn.uniform` from a layer's `random_key` and `global_indices`."""
    return seed, stream, step, sample, sum(terms[1:], terms[0])


def block_of(whole: Array, where: tuple[slice, ...]) -> Array:
    """The part of some weights that goes with a rank's block, packed unless it is all of them."""
    part = whole[where]
    return part if part.size == whole.size or part.flags.c_contiguous else copied(part, "C")


@contextlib.contextmanager
def writing_block(whole: Array, where: tuple[slice, ...]) -> Iterator[Array]:
    """The adjoint of `block_of`: what is written goes into that part, and zeros into the rest."""
    if (part := whole[where]).size == whole.size:
        yield part
        return
    yield (packed := dnnlib.empty(part.shape, part.dtype, "C"))
    dnnlib.fill(whole, 0)
    dnnlib.copy(packed, part)
