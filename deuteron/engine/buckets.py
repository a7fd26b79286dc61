"""Replicated weights, of which each rank updates only a share (ZeRO's first stage).

An all-reduce is a reduce-scatter and then an all-gather. With the update between those two, the
messages are the same, but every entry is updated once, and has its optimizer's state once::

    terms ─reduce-scatter→ a share of the gradient ─update→ a share of the weights ─all-gather→ all

Where the ranks of a node have a `Window`, the weights lie in it, once for them all.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import dnnlib
from deuteron.engine.network import Network
from distmat import MD, VC, DistArray, DistTensor, Grid
from distmat.comm.collective import pieces
from distmat.comm.communicator import Communicator, Request
from distmat.comm.window import Window, open_window
from distmat.layout.distribution import layout_of
from distmat.layout.layout import WHOLE, Blocks, Layout, as_slices
from distmat.maps import add_up, new_matrix
from dnnlib.core.memory import ALIGNMENT, read_only, symbolic
from dnnlib.core.placeholder import Array
from dnnlib.kernels.maps import move
from dnnlib.recording.fusion import JOINT
from dnnlib.recording.tape import Recording
from layers import Weights

Gradients: TypeAlias = dict[Weights, Callable[[], DistArray]]
"""Gradients that need no further message, though one may still have to be multiplied out."""

_LARGE = 2**16  # entries
_FULL = 2**18


class Bucket:
    """Weights that lie end to end, and travel as one message. Each rank has a piece of the run.

    A piece ends between two columns, so that a rank's share of a matrix is a block of it.
    """

    def __init__(self, members: Sequence[Weights]) -> None:
        self.grid = grid = members[0].grid
        self.members, self._comm = members, grid.vc_comm
        self.dtype, others = members[0].dtype, len(members) - 1
        self.name = members[0].name + f"{JOINT}{others} more" * (others > 0)
        *starts, self.size = itertools.accumulate(map(_size, members), initial=0)
        self.nbytes = -(-self.size * self.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        self._starts, self._layouts = dict(zip(members, starts, strict=True)), {}
        even = np.arange(grid.size + 1) * self.size // grid.size
        cuts = np.zeros_like(even)
        for weights, start in self._starts.items():
            rows, cols = weights.shape.matrix
            axis, unit = (1, rows) if cols > 1 else (0, 1)
            bounds = np.clip(even - start, 0, rows * cols) // unit
            split, cuts = Blocks(VC.dims, tuple(bounds.tolist())), cuts + unit * bounds
            self._layouts[weights] = Layout(grid.mesh, (WHOLE, WHOLE)).with_axes({axis: split})
        self._cuts, self._first = cuts, int(cuts[self._comm.rank])
        self._own_size = int(cuts[self._comm.rank + 1]) - self._first
        self.sent_bytes = 0  # the most that its messages take of this rank's part of a window

    def settle(self, values: Array, window: Window | None, offset: int) -> None:
        """Put the weights into this array, which in a window lies at that offset."""
        self._values, self._window, self._offset = values, window, offset
        own = values[self._first :]
        with Recording():  # since only the arrays' layouts are wanted
            wholes = [new_matrix(self.grid, w.dist, w.dtype, w.shape.matrix) for w in self.members]
            shares = [
                DistTensor(self.grid, w.shape.matrix, layout, w.dtype, order="F")
                for w, layout in self._layouts.items()
            ]
        for weights, whole, share in zip(self.members, wholes, shares, strict=True):
            weights.values = whole.with_local(read_only(self._slot(values, weights)))
            weights.share = self._share(share, weights, own)
            weights.gathers_factors = is_large(weights)  # and so is alone here

    @property
    def changed(self) -> list[Weights]:
        """Those of its weights that the step under way changes."""
        return [w for w in self.members if w.trainable or w.staged is not None]

    def start_gather(self, members: Sequence[Weights]) -> Request:
        """Start giving every rank all shares of these weights, and of those between them."""
        span, counts, _ = self._span(members)
        values = symbolic(self._values[span])
        return self._comm.allgather_in_place(values, counts, False, self._window)

    def start_reduction(self) -> Callable[[], Gradients]:
        """Post the sums over ranks. The result waits, and returns this rank's shares of them."""
        span, counts, own_span = self._span([w for w in self.members if w.trainable])
        terms = self._room(self.size)
        others: dict[Weights, Callable[[], DistArray]] = {}  # that are not summed over all ranks
        for weights in (w for w in self.members if span.start <= self._starts[w] < span.stop):
            if (term := weights.take_term_of_each_rank()) is None:
                dnnlib.fill(self._slot(terms, weights), 0)
            else:
                move(term.local, self._slot(terms, weights))
            if weights.has_gradient:
                others[weights] = weights.start_reduction()
        own = dnnlib.empty((self._own_size,), self.dtype)
        request = self._comm.reduce_scatter(terms[span], own[own_span], counts, False, self._window)

        def finish() -> Gradients:
            request.wait()
            shares = {w: self._share(w.share, w, own) for w in self.members if w.trainable}
            for weights, rest in others.items():
                add_up([shares[weights], weights.share_of(rest())], shares[weights])
            return ready(shares)

        return finish

    def start_gathering_factors(self) -> Callable[[], Gradients]:
        """Gather the factors of dW = dy·xᵀ, which are smaller than it, in place of summing it.

        Each rank then multiplies out its own share, over all samples. That takes as many flops.
        """
        (weights,) = self.members
        assert weights.factors is not None
        dy, x, comm = weights.factors[0], weights.factors[1].T, weights.factors[0].row_comm
        split, height = dy.layout.axes[1], dy.height + x.height
        widths = [len(split.owned(dy.width, q, comm.size)) for q in range(comm.size)]
        room, first = self._room(height * dy.width, of_node=True), sum(widths[: comm.rank])
        wholes, requests = [], []
        for factor, run in zip((dy, x), pieces(room, [dy.size, x.size]), strict=True):
            # The samples come in the order of their ranks, which a sum over them does not mind.
            wholes.append(whole := run.reshape(factor.shape, order="F"))
            move(factor.local, whole[:, first : first + widths[comm.rank]])
            counts = [factor.height * width for width in widths]
            requests.append(comm.allgather_in_place(run, counts, False, self._window))

        def multiply() -> DistArray:
            rows, cols = as_slices((gradient := weights.share.like()).indices)
            dnnlib.gemm(1, wholes[0][rows], wholes[1][cols].T, 0, gradient.local)
            return gradient

        def finish() -> Gradients:
            for request in requests:
                request.wait()
            return {weights: multiply}

        return finish

    def _span(self, members: Sequence[Weights]) -> tuple[slice, list[int], slice]:
        """Return the part of the run with these, each rank's count of it, and its place in ours."""
        start, stop = self._starts[members[0]], self._starts[members[-1]] + _size(members[-1])
        counts = np.diff(np.clip(self._cuts, start, stop)).tolist()
        own = min(max(start - self._first, 0), self._own_size)
        return slice(start, stop), counts, slice(own, own + counts[self._comm.rank])

    def _room(self, size: int, of_node: bool = False) -> Array:
        """Memory for a message, which the node's ranks can read if there is a window."""
        if (window := self._window) is None:
            return dnnlib.empty((size,), self.dtype)
        nbytes = size * self.dtype.itemsize
        self.sent_bytes = max(self.sent_bytes, nbytes // window.node.size if of_node else nbytes)
        memory = window.each[0] if of_node else window.own
        return symbolic(memory[self._offset : self._offset + nbytes].view(self.dtype))

    def _slot(self, run: Array, weights: Weights) -> Array:
        start = self._starts[weights]
        return run[start : start + _size(weights)].reshape(weights.shape.matrix, order="F")

    def _share(self, like: DistArray, weights: Weights, piece: Array) -> DistArray:
        """View the part of this rank's piece that belongs to these weights."""
        start, shape = max(self._starts[weights] - self._first, 0), like.local_shape
        return like.with_local(piece[start : start + math.prod(shape)].reshape(shape, order="F"))


def ready(gradients: dict[Weights, DistArray]) -> Gradients:
    return {weights: partial(gradients.__getitem__, weights) for weights in gradients}


class Buckets:
    """The buckets of a network. Making them allocates nothing, and sends nothing.

    `members` are the weights in the buckets of any grid, and `of` maps those on this rank's.
    """

    def __init__(self, network: Network) -> None:
        groups = _grouped(network)
        self.members = {weights for group in groups for weights in group}
        self.all = [Bucket(group) for group in groups if group[0].grid.in_grid]
        self.of = {weights: bucket for bucket in self.all for weights in bucket.members}
        origins = dict(zip(network.weights, network.origins, strict=True))
        self._plan = [[(origins[w], *w.placement) for w in group] for group in groups]
        self._by_grid: dict[Grid, list[Bucket]] = defaultdict(list)
        for bucket in self.all:
            self._by_grid[bucket.grid].append(bucket)
        self.windows: dict[Grid, Window] = {}
        self._memory: dict[int, Array] = {}  # of the buckets that are in no window

    def find_memory(
        self,
        device: str,
        lender: Buckets | None,
        opener: Callable[[Communicator, int, int], Window | None] = open_window,
    ) -> None:
        """Take the memory of a lender with the same buckets, or else open windows if possible."""
        if lender is not None and lender._plan == self._plan:
            self.windows, self._memory = lender.windows, lender._memory
            return
        for grid, buckets in self._by_grid.items() if device == "cpu" else ():
            nbytes = sum(bucket.nbytes for bucket in buckets)
            if window := opener(grid.vc_comm, nbytes, nbytes):
                self.windows[grid] = window

    def shares_memory_with(self, other: Buckets) -> bool:
        return self._memory is other._memory

    def allocate(self) -> None:
        starts = Counter[Grid]()
        for k, bucket in enumerate(self.all):
            window, start = self.windows.get(bucket.grid), starts[bucket.grid]
            if window is None and k not in self._memory:
                self._memory[k] = dnnlib.empty((bucket.size,), bucket.dtype)
            run = self._memory[k] if window is None else window.common[start:].view(bucket.dtype)
            bucket.settle(run[: bucket.size], window, start)
            starts[bucket.grid] += bucket.nbytes

    @property
    def nbytes(self) -> int:
        """This rank's part of the memory that the buckets take on its node."""
        sharers = {grid: window.node.size for grid, window in self.windows.items()}
        return sum(b.nbytes // sharers.get(b.grid, 1) + b.sent_bytes for b in self.all)

    @contextlib.contextmanager
    def changing(self, weights: Collection[Weights] | None = None) -> Iterator[None]:
        """Let the block write the `share` of these weights, or of any. All ranks must enter it."""
        buckets = [b for b in self.all if weights is None or any(w in weights for w in b.members)]
        for grid in dict.fromkeys(b.grid for b in buckets if b.grid in self.windows):
            self.windows[grid].node.barrier()  # a slower rank may still be reading
        yield
        for request in [bucket.start_gather(bucket.members) for bucket in buckets]:
            request.wait()


def _grouped(network: Network) -> list[list[Weights]]:
    """Small running statistics are in no bucket. Frozen weights are, so freezing moves nothing."""
    groups: dict[Any, list[Weights]] = defaultdict(list)
    filled = Counter[Any]()
    for weights in filter(is_replicated, network.weights):
        if is_large(weights):
            groups[weights].append(weights)
        elif weights.is_parameter:
            kind = weights.grid, weights.dtype
            groups[kind, filled[kind] // _FULL].append(weights)
            filled[kind] += _size(weights)
    return list(groups.values())


def is_large(weights: Weights) -> bool:
    """Whether they are worth a message, and so a bucket, of their own."""
    return _size(weights) >= _LARGE


def replicas(weights: Weights) -> int:
    """The number of ranks that hold each entry."""
    dist, grid = weights.dist, weights.grid
    if not isinstance(dist, Layout):
        dist = layout_of(grid.diagonal_mesh if MD in dist else grid.mesh, dist)
    return dist.mesh.size(dist.redundant_dims)


def is_replicated(weights: Weights) -> bool:
    return 1 < weights.grid.size == replicas(weights)


def _size(weights: Weights) -> int:
    return math.prod(weights.shape.matrix)
