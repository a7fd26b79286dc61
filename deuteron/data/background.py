"""Reading in the background, while a step runs. Kernels and MPI release the interpreter's lock."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_WORTH_A_THREAD = 5e-4  # seconds; a quicker read costs less than handing it over

# Simulated ranks share the user's objects, whose code never has to be thread-safe.
_one_at_a_time = threading.RLock()


@cache
def _thread(name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, name)


def in_background(function: Callable[..., T], *arguments: Any) -> Future[T]:
    return _thread("chunks").submit(function, *arguments)


class Reads:
    """The reads of one mini-batch. Those of the next are likely to be the same, and so can start.

    A read that fails in the background is repeated in the caller's thread. There a real fault gets
    its traceback, and an object that is tied to that thread, like an SQLite connection, works.
    """

    def __init__(self, read: Callable[..., Any], prepare: Callable[[], None]) -> None:
        self._read, self._prepare, self._is_prepared = read, prepare, False
        self._requests: dict[str, tuple[Any, ...]] = {}
        self._ahead: Future[dict[str, Any]] | None = None
        self._seconds, self.has_failed_ahead = 0.0, False

    def get(self, *request: Any) -> Any:
        self._requests[name := repr(request)] = request
        ready = self.wait()
        return ready[name] if name in ready else self._perform({name: request})[name]

    def start_like(self, earlier: Reads) -> None:
        if self._ahead is None and earlier._seconds > _WORTH_A_THREAD:
            self._ahead = _thread("batches").submit(self._perform, dict(earlier._requests))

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
