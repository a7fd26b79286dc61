"""Which function converts which class of layer."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from layers import Layer

Converter: TypeAlias = Callable[..., Any]
Registered = TypeVar("Registered", bound=Converter)

_CONVERTERS: dict[type, Converter] = {}

# A subclass that overrides only these still computes what its base does.
_HARMLESS = {"__init__", "backward", "bp_compute", "check_arguments", "finish_weights", "_check"}


def converter(*kinds: type[Layer]) -> Callable[[Registered], Registered]:
    """Make a function the one that exports these classes of layer to ONNX.

    It gets a `Graph`, the layer as it is set up, and a Value for each input. It returns the output,
    or a list if there are several. To refuse a layer, it raises NotImplementedError with the
    reason. A subclass inherits it, unless that overrides a method of the forward pass.

    >>> import deuteron as lbann
    >>> class Cube(lbann.Layer): ...
    >>> @converter(Cube)
    ... def cube(graph, layer, x):
    ...     return graph.map(lambda x: x**3, x)
    """
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Layer)):
            raise TypeError(
                f"converter takes classes of layer, as in @converter(Mine), not {kind!r}"
            )

    def register(function: Registered) -> Registered:
        _CONVERTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


def converter_for(kind: type[Layer]) -> Converter:
    base = next((base for base in kind.__mro__ if base in _CONVERTERS), None)
    if base is None:
        raise NotImplementedError("it has no converter")
    for name, method in inspect.getmembers(base, inspect.isfunction):
        if name not in _HARMLESS | kind.arguments.keys() and getattr(kind, name) is not method:
            raise NotImplementedError(f"it has no converter, and overrides {base.__name__}.{name}")
    return _CONVERTERS[base]
