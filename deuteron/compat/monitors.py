"""LBANN's callbacks that only watch its own workings. They take any arguments, and do nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from deuteron.callbacks.callback import Callback
from deuteron.compat.options import notice

if TYPE_CHECKING:
    from deuteron.trainer import Run

_NAMES = (
    "GPUMemoryUsage Profiler MemoryProfiler SyncLayers Timeline Debug DebugIO DispIOStats Summary"
)


class _Monitor(Callback):
    def __init__(self, **arguments: Any) -> None:
        super().__init__()

    def setup(self, run: Run) -> None:
        notice(callback.label for callback in run.callbacks if isinstance(callback, _Monitor))


CALLBACKS = {
    name: type(name, (_Monitor,), {"__module__": __name__})
    for name in (f"Callback{name}" for name in _NAMES.split())
}
globals().update(CALLBACKS)
