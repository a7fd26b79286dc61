"""The backend registry: which code computes a kernel on this machine (LBANN's `dnn_lib`)."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from dnnlib.primitive import Kernel

Task: TypeAlias = Callable[[], object]
"""A kernel bound to its arrays, with all planning done: calling it does only the work."""

Preparer: TypeAlias = Callable[..., Task | None]
"""Takes a kernel's arguments and returns its task, or None to leave them to the next backend."""

# Best first. Each module has a `load()` that returns its Backend or raises BackendUnavailable.
_MODULES = {"onednn": "dnnlib.onednn", "openmp": "dnnlib.openmp", "numpy": "dnnlib.reference"}

_current: ContextVar[Backend | None] = ContextVar("backend", default=None)


class BackendUnavailable(RuntimeError):
    """A backend cannot load here. The message says what is missing."""


@dataclass(frozen=True, eq=False)
class Backend:
    """A set of tuned kernels for one device. What it lacks comes from the next backend."""

    name: str
    device: str
    description: str = field(repr=False)
    preparers: Mapping[Kernel, Preparer] = field(repr=False)

    @cached_property
    def fallback(self) -> Backend | None:
        """The next available backend on the same device."""
        names = list(_MODULES)
        later = map(_load, names[names.index(self.name) + 1 :] if self.name in names else names)
        return next((b for b in later if isinstance(b, Backend) and b.device == self.device), None)

    def prepare(self, kernel: Kernel, arguments: Mapping[str, Any]) -> Task:
        """Bind `kernel` to real arrays. The last resort is the kernel's own NumPy definition."""
        preparer = self.preparers.get(kernel)
        if preparer is not None and (task := preparer(**arguments)) is not None:
            return task
        if self.fallback is not None:
            return self.fallback.prepare(kernel, arguments)
        return partial(kernel.definition, **arguments)


@cache
def _load(name: str) -> Backend | BackendUnavailable:
    try:
        backend: Backend = importlib.import_module(_MODULES[name]).load()
    except BackendUnavailable as reason:
        return reason
    return backend


def available_backends() -> list[str]:
    """The names of the backends that load on this machine, best first."""
    return [name for name in _MODULES if isinstance(_load(name), Backend)]


def backend_report() -> dict[str, str]:
    """For every known backend, what it runs on or why it is unavailable."""
    loaded = {name: _load(name) for name in _MODULES}
    return {
        name: b.description if isinstance(b, Backend) else f"unavailable: {b}"
        for name, b in loaded.items()
    }


def get_backend(name: str | Backend | None = None) -> Backend:
    """The backend called `name`. Without a name: `DEUTERON_BACKEND`, else the best."""
    if isinstance(name, Backend):
        return name
    name = name or os.environ.get("DEUTERON_BACKEND")
    if not name:
        return next(b for b in map(_load, _MODULES) if isinstance(b, Backend))
    if name not in _MODULES:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(_MODULES)}")
    backend = _load(name)
    if not isinstance(backend, Backend):
        raise BackendUnavailable(f"the {name} backend is unavailable: {backend}")
    return backend


def current_backend(name: str | Backend | None = None) -> Backend:
    """The backend called `name`, else the one `using` has set, else the default."""
    return get_backend(name or _current.get())


@contextlib.contextmanager
def using(backend: str | Backend | None) -> Iterator[None]:
    """Run kernels that name no backend on this one."""
    token = _current.set(get_backend(backend))
    try:
        yield
    finally:
        _current.reset(token)
