"""Running a parser in a child process, where a damaged file cannot take the job down with it."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import resource
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

Result = TypeVar("Result")


def confined(work: Callable[[], Result], size: int) -> Result:
    """`work()`, with only the memory and processor time that `size` bytes can honestly need."""
    outcome: Result | Exception
    ours, theirs = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # of threads, which the child does not need
        child = os.fork()
    if not child:
        try:
            os.close(ours)
            _limit(seconds=2 + size // 2**20, memory=2**27 + 4 * size)
            try:
                outcome = work()
            except Exception as error:
                outcome = error
            with open(theirs, "wb") as pipe:
                pickle.dump(outcome, pipe, pickle.HIGHEST_PROTOCOL)
        finally:
            os._exit(0)
    os.close(theirs)
    try:
        with open(ours, "rb") as pipe:
            outcome = pickle.load(pipe)  # our own child's, not the file's
    except (EOFError, pickle.UnpicklingError):
        outcome = ValueError("its parser crashed on it, or ran out of time")
    finally:
        os.waitpid(child, 0)
    if isinstance(outcome, Exception):
        raise outcome
    return cast(Result, outcome)


def _limit(seconds: int, memory: int) -> None:
    faulthandler.disable()
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = {
        resource.RLIMIT_CPU: seconds,
        resource.RLIMIT_AS: mapped + memory,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        with contextlib.suppress(ValueError):  # there is a tighter one already
            resource.setrlimit(kind, (most, most))
