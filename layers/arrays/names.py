"""Sharing the names of NumPy's methods with layers' own arguments and attributes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

METHODS: dict[str, Callable[..., Any]] = {}


def shared_name(method: Callable[..., Any]) -> Any:
    """Mark a method whose name a layer may also give to an argument."""
    METHODS[method.__name__] = method
    return method


class Derived:
    """A property that gives way to an attribute, which a user's own layer may have set."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, layer: Any, owner: type) -> Any:
        return self if layer is None else self.compute(layer)


class ArgumentAndMethod:
    """An argument that has a method's name, as FullyConnected's `transpose`. It serves as both."""

    def __init__(self, name: str, default: Any) -> None:
        self.name, self.default = name, default

    def __set__(self, layer: Any, value: Any) -> None:
        vars(layer)[self.name] = getattr(value, "plain", value)

    def __get__(self, layer: Any, owner: type) -> Any:
        value = self.default if layer is None else vars(layer).get(self.name, self.default)
        if layer is None or "input_dims" in vars(layer) or not isinstance(value, int | float):
            return value
        number: Any = (_CallableInt if isinstance(value, int) else _CallableFloat)(value)
        number.plain, number.method = value, partial(METHODS[self.name], layer)
        return number


class _CallableNumber:
    plain: Any
    method: Any

    def __call__(self, *values: Any, **named: Any) -> Any:
        return self.method(*values, **named)

    def __repr__(self) -> str:
        return repr(self.plain)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self.plain), (self.plain,)


class _CallableInt(_CallableNumber, int):
    pass


class _CallableFloat(_CallableNumber, float):
    pass
