"""Looking vectors up in a table."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

import dnnlib
from distmat import STAR, VC, Dist, DistMatrix, copy, entrywise_map, read_proxy
from distmat.distribution import Pair
from dnnlib import fn
from dnnlib.lookup import gather, scatter
from dnnlib.placeholder import Array
from layers.initializers import NormalInitializer
from layers.layer import Dims, Matrices
from layers.whole_samples import WholeSampleLayer


class _BaseEmbedding(WholeSampleLayer):
    """The table has a column for each entry, spread as T, and the samples are spread as S.

    Each rank looks up the entries that it has, and gives zeros for all others. So its result is
    partial over T, and its gradient over S.
    """

    _spread: ClassVar[tuple[Dist, Dist]]  # T and S

    num_embeddings: int
    embedding_dim: int

    def setup_dims(self) -> Dims:
        if self.num_embeddings < 1:
            raise ValueError(f"num_embeddings must be at least 1, not {self.num_embeddings}")
        return (*self.input_dims[0], self.embedding_dim)

    def setup_data(self) -> None:
        self.table = self.declare_weights(
            "weights",
            (self.embedding_dim,),
            (self.num_embeddings,),
            initializer=NormalInitializer(),
            dist=(STAR, self._spread[0]),
            transposed=True,
        )

    def input_dist(self, index: int) -> Pair:
        return STAR, self._spread[1]

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        (x,), (y,), table = inputs, outputs, self.table.values
        found = x.like(shape=y.shape)
        gather(table.local.T[None], self._local_entries(x, table), self._vectors(found))
        found.partial = self._spread[0]
        copy(found, y)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        entrywise_map(lambda: 0.0, out=input_grads)
        self.table.add_gradient(self._gradient(inputs[0], output_grads[0]))

    def _gradient(self, x: DistMatrix, dy: DistMatrix, skipped: int | None = None) -> DistMatrix:
        term = self.table.like_values()
        entries = self._local_entries(x, term, skipped)
        scatter(self._vectors(read_proxy(dy, x.dist)), entries, term.local.T[None])
        term.partial = self._spread[1]
        return term

    def _local_entries(self, x: DistMatrix, table: DistMatrix, skipped: int | None = None) -> Array:
        """Each index as a local column of the table, or -1."""

        def local(index: Any) -> Any:
            offset = fn.to_int(index) - table.row_shift
            here = (index >= 0) & (index < table.width) & (offset % table.row_stride == 0)
            here = here if skipped is None else here & (fn.floor(index) != skipped)
            return fn.where(here, offset // table.row_stride, -1)

        entries = dnnlib.empty((1, x.local.size), np.int64)
        dnnlib.entrywise(local, x.local.T.reshape(entries.shape), out=entries)
        return entries

    def _vectors(self, matrix: DistMatrix) -> Array:
        count = matrix.local.size // self.embedding_dim
        return matrix.local.T.reshape(1, count, self.embedding_dim)


class Embedding(_BaseEmbedding):
    """y[i] = table[⌊x[i]⌋], and zeros for an index out of range. Every rank has the table.

    The entry `padding_idx` starts as zeros, and gets no gradient.
    """

    _spread = STAR, VC

    padding_idx: int | None = None

    def finish_weights(self) -> None:
        if self.padding_idx is not None:
            table = self.table.weights.values
            entrywise_map(
                lambda w, j: fn.where(j == self.padding_idx, 0.0, w),
                *(table, table.global_cols),
                out=table,
            )

    def _gradient(self, x: DistMatrix, dy: DistMatrix, skipped: int | None = None) -> DistMatrix:
        return super()._gradient(x, dy, self.padding_idx)


class DistEmbedding(_BaseEmbedding):
    """An Embedding whose entries are dealt out over all ranks, as [STAR,VC].

    The indices are all-gathered and the vectors reduce-scattered; backprop all-gathers dy. With
    `sparse_sgd` the layer itself takes a step of `learning_rate`, and no optimizer is involved.
    """

    _spread = VC, STAR

    sparse_sgd: bool = False
    learning_rate: float = 0.0
    barrier_in_forward_prop: bool = False

    def setup_data(self) -> None:
        super().setup_data()
        self.table.weights.trainable &= not self.sparse_sgd

    @property
    def learns(self) -> bool:
        return super().learns or (self.sparse_sgd and not self.freeze)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        if not self.sparse_sgd:
            super().bp_compute(inputs, output_grads, input_grads)
            return
        entrywise_map(lambda: 0.0, out=input_grads)
        if self.step.updates and not self.freeze:
            gradient = self._gradient(inputs[0], output_grads[0])
            self.table.update(lambda w, g: w - self.learning_rate * g, gradient.local)
