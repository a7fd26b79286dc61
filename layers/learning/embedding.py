"""Looking vectors up in a table."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

import dnnlib
from distmat import STAR, VC, DistTensor, copy, entrywise_map
from distmat.layout.distribution import Pair
from distmat.layout.layout import WHOLE, Layout, as_slices
from dnnlib import fn
from dnnlib.core.placeholder import Array
from dnnlib.kernels.lookup import gather, scatter, scatter_add
from layers.dims import require_dims
from layers.indices import is_index, refuse_strays
from layers.initializers import NormalInitializer
from layers.layer import Dims, Form
from layers.pretrained import SafetensorsInitializer
from layers.strategy import REPLICA, Blocked, split_matrix, within_sample
from layers.tensors import TensorLayer, writing_block
from layers.weights import Spread


class _BaseEmbedding(TensorLayer):
    """The table has a column for each entry. The ranks that divide them get the same indices.

    Each rank looks up the entries that it has, and gives zeros for all others. So its result is
    partial over those ranks, and its gradient over the ranks that divide the samples.
    """

    num_embeddings: int
    embedding_dim: int

    def setup_dims(self) -> Dims:
        if self.num_embeddings < 1:
            raise ValueError(f"num_embeddings must be at least 1, not {self.num_embeddings}")
        return (*self.input_dims[0], self.embedding_dim)

    def index_inputs(self) -> dict[int, int]:
        return {0: self.num_embeddings}

    def _check(self, indices: Array) -> None:
        refuse_strays(self, indices, self.num_embeddings)

    def _declare_table(self, dist: Spread) -> None:
        dims = (self.embedding_dim,), (self.num_embeddings,)
        self.table = self.declare_weights(
            "weights", *dims, initializer=NormalInitializer(), dist=dist, transposed=True
        )

    def forward(self, x: DistTensor, y: DistTensor) -> None:
        self._check(x.local)
        table = self.table.array
        self._columns = table.indices[1]
        found = y.like(replace(_beside(x), partial=x.layout.redundant_dims))
        gather(table.local.T[None], self._local_entries(x), _vectors(found))
        copy(found, y)

    def _signals(self, x: DistTensor, dy: DistTensor, skipped: int | None) -> tuple[Array, Array]:
        """What `scatter` takes."""
        return _vectors(dy.read_proxy(_beside(x))), self._local_entries(x, skipped)

    def _local_entries(self, x: DistTensor, skipped: int | None = None) -> Array:
        """Turn each index into a local column of the table, or into -1."""
        own = self._columns

        def local(index: Any) -> Any:
            offset = fn.to_int(index) - own.start
            here = (index >= own.start) & (index < own.stop) & (offset % own.step == 0)
            here = here if skipped is None else here & (index != skipped)
            return fn.where(here, offset // own.step, -1)

        entries = dnnlib.empty((1, x.local.size), np.int64)
        dnnlib.entrywise(local, x.local.reshape(entries.shape), out=entries)
        return entries


def _beside(indices: DistTensor) -> Layout:
    """Return the layout of vectors that lie where their indices do."""
    return replace(indices.layout, axes=(*indices.layout.axes, WHOLE))


def _vectors(tensor: DistTensor) -> Array:
    return tensor.local.reshape(1, math.prod(tensor.local.shape[:-1]), tensor.shape[-1])


class Embedding(_BaseEmbedding):
    """y[i] = table[x[i]]. A negative index is padding, and gives zeros.

    The entry `padding_idx` gets no gradient, and starts as zeros unless it comes from a file. With
    `check_indices`, a negative index is an error too.

    Every rank has the table, unless a `parallel_strategy` splits y. Those ranks then divide the
    vocabulary, as in Megatron-LM: y is reduce-scattered, and dy all-gathered.
    """

    padding_idx: int | None = None
    check_indices: bool = False

    def setup_data(self) -> None:
        mesh, entries = self.mesh, [self.num_embeddings]
        self._declare_table(
            split_matrix(mesh, within_sample(mesh), 1, entries) if mesh else (STAR, STAR)
        )

    def input_form(self, index: int) -> Form | None:
        if self.mesh is None:
            return self.dist
        return Blocked(self.mesh.merged(within_sample(self.mesh), REPLICA), self.input_dims[0])

    def finish_weights(self) -> None:
        is_pretrained = isinstance(self.weights[0].initializer, SafetensorsInitializer)
        if self.padding_idx is not None and not is_pretrained:
            table = self.weights[0].values
            entrywise_map(
                lambda w, j: fn.where(j == self.padding_idx, 0.0, w),
                *(table, table.global_cols),
                out=table,
            )

    def _check(self, indices: Array) -> None:
        count = self.num_embeddings
        if self.check_indices:
            complaint = f"an index is not from 0 to {count - 1}; check the tokenizer"
            self.refuse(complaint, lambda i: ~is_index(i, count), indices)
        else:
            refuse_strays(self, indices, count, self.padding_idx)

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        dnnlib.fill(dx.local, 0)
        with self.table.growing_gradient() as term:
            scatter_add(*self._signals(x, dy, self.padding_idx), term.T[None])


class DistEmbedding(_BaseEmbedding):
    """An Embedding whose entries are dealt out over all ranks, as [STAR,VC].

    The indices are all-gathered and the vectors reduce-scattered; backprop all-gathers dy. With
    `sparse_sgd` the layer itself takes a step of `learning_rate`, and no optimizer is involved.
    """

    can_split_samples = False

    sparse_sgd: bool = False
    learning_rate: float = 0.0
    barrier_in_forward_prop: bool = False

    def setup_data(self) -> None:
        self._declare_table((STAR, VC))
        self.weights[0].trainable &= not self.sparse_sgd
        self.mixes_samples = self.sparse_sgd

    def input_dist(self, index: int) -> Pair:
        return STAR, STAR

    @property
    def learns(self) -> bool:
        return super().learns or (self.sparse_sgd and not self.freeze)

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        dnnlib.fill(dx.local, 0)
        gradient = self.table.like_values()
        scatter(*self._signals(x, dy, None), gradient.local.T[None])
        if not self.sparse_sgd:
            self.table.add_gradient(gradient)
        elif self.step.updates and not self.freeze:
            if self.step.batch_size < self.step.whole_size:
                raise ValueError(
                    "sparse_sgd would update between micro-batches; leave one of them out"
                )
            self.table.update(lambda w, g: w - self.learning_rate * g, gradient.local)


class PositionEmbedding(TensorLayer):
    """y[i] = x[i] + table[i], for an input of [tokens, features]. Every rank has the table."""

    num_positions: int

    def setup_dims(self) -> Dims:
        (dims,) = self.input_dims
        fits = len(dims) == 2 and dims[0] <= self.num_positions
        require_dims("its input", dims, fits, f"[at most {self.num_positions} tokens, features]")
        return dims

    def setup_data(self) -> None:
        dims = self.input_dims[0][1:], (self.num_positions,)
        self.table = self.declare_weights(
            "weights", *dims, initializer=NormalInitializer(), transposed=True
        )

    def forward(self, x: DistTensor, y: DistTensor) -> None:
        own = self.table.tensor[as_slices(y.owned[1:])]
        dnnlib.entrywise(lambda x, p: x + p, x.local, own, out=y.local)

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        copy(dy, dx)
        with (
            self.table.gradient_term() as term,
            writing_block(term.T, as_slices(dy.owned[1:])) as own,
        ):
            dnnlib.reduce(lambda dy: dy, dy.local, out=own[None])
