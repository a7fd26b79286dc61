"""SIGTERM, with which a scheduler says that a job's time is nearly up."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

STATUS = 128 + signal.SIGTERM


class Terminated(SystemExit):
    """All ranks raise it together, once a checkpoint is saved. The exit status is 143."""

    def __init__(self, code: int = STATUS) -> None:
        super().__init__(code)


@contextlib.contextmanager
def deferred(on_signal: Callable[[], object]) -> Iterator[None]:
    """Within the block, SIGTERM only calls this. It takes effect if the block ends normally."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived, process = [], os.getpid()

    def handle(*_: object) -> None:
        if os.getpid() == process:
            arrived.append(on_signal())
        else:  # a forked child has inherited this
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
    if arrived:
        signal.raise_signal(signal.SIGTERM)
