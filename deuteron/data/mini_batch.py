"""A mini-batch as a view of some rows of each field. A rank reads only the part that it slices.

The next one is read in the background, since kernels and MPI release the interpreter's lock.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from deuteron.data.fields import Block, Field
from layers.layer import Dims

_WORTH_A_THREAD = 5e-4  # seconds; a quicker read costs less than handing it over

# Simulated ranks share the user's objects, whose code never has to be thread-safe.
_one_at_a_time = threading.RLock()
_background = ThreadPoolExecutor(1, "batches")


class MiniBatch(dict[str, Any]):
    """The rows of each field at these indices. `prepare` is called before the first read."""

    def __init__(
        self,
        fields: Mapping[str, Field],
        dims: Mapping[str, Dims],
        indices: NDArray[Any],
        prepare: Callable[[], None],
    ) -> None:
        def read(name: str, part: slice, *block: Any) -> Any:
            return fields[name].take(indices[part], *block)

        self.size, self.reads = len(indices), Reads(read, prepare)
        self._may_draw = any(field.source for field in fields.values())
        self.following: MiniBatch | None = None
        super().__init__(
            {n: _Rows(n, f, (self.size, *dims[n]), self.reads) for n, f in fields.items()}
        )

    def read_ahead(self) -> None:
        """Start reading the next mini-batch. Call this once the rank has taken its part."""
        if self.following is not None:
            self.following.reads.start_like(self.reads)

    def let_draws_end(self) -> None:
        """Wait until no dataset is being read, since that borrows the global generators."""
        if self.following is not None and self._may_draw:
            self.following.reads.wait()


class _Rows(Field):
    """One field of a mini-batch."""

    def __init__(self, name: str, field: Field, shape: Dims, reads: Reads) -> None:
        self._name, self.shape, self.source, self._reads = name, shape, field.source, reads

    def __getitem__(self, part: slice) -> Any:
        return self._reads.get(self._name, part)

    def read_block(self, part: slice, dims: Dims, block: Block) -> Any:
        return self._reads.get(self._name, part, dims, block)


class Reads:
    """The reads of one mini-batch. Those of the next are likely to be the same, and so can start.

    A read that fails in the background is repeated in the caller's thread. There a real fault gets
    its traceback, and an object that is tied to that thread, like an SQLite connection, works.
    """

    def __init__(self, read: Callable[..., Any], prepare: Callable[[], None]) -> None:
        self._read, self._prepare, self._is_prepared = read, prepare, False
        self._requests: dict[str, tuple[Any, ...]] = {}
        self._found: dict[str, Any] = {}  # several objectives ask for the same
        self._ahead: Future[dict[str, Any]] | None = None
        self._seconds, self.has_failed_ahead = 0.0, False

    def get(self, *request: Any) -> Any:
        self._requests[name := repr(request)] = request
        self._found |= self.wait()
        if name not in self._found:
            self._found |= self._perform({name: request})
        return self._found[name]

    def start_like(self, earlier: Reads) -> None:
        if self._ahead is None and earlier._seconds > _WORTH_A_THREAD:
            self._ahead = _background.submit(self._perform, dict(earlier._requests))

    def wait(self) -> dict[str, Any]:
        if self._ahead is not None and self._ahead.exception() is not None:
            self._ahead, self.has_failed_ahead = None, True
        return {} if self._ahead is None else self._ahead.result()

    def _perform(self, requests: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
        with _one_at_a_time:
            began = time.perf_counter()
            if not self._is_prepared:
                self._prepare()
                self._is_prepared = True
            found = {name: self._read(*request) for name, request in requests.items()}
            self._seconds += time.perf_counter() - began
        return found
