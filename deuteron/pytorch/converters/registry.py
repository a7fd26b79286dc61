"""The table of converters. Names have no underscores at their ends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}

SIZED: set[str] = set()
"""The operations whose arguments may hold the batch's size."""

RANDOM = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
"""Operations that draw random numbers, if PyTorch does not tag them so."""

SHAPE_ONLY = {
    **dict.fromkeys(["zeros_like", "ones_like", "full_like", "empty_like", "zero", "fill"], 0),
    **dict.fromkeys(["new_zeros", "new_ones", "new_full", "new_empty", "copy"], 0),
    **dict.fromkeys(["type_as", "expand_as", "view_as", "reshape_as"], 1),
}
"""For some operations, the argument whose values they do not read."""


def converts(names: str, sized: bool = False) -> Callable[[Function], Function]:
    def register(converter: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        SIZED.update(names.split() if sized else ())
        return converter

    return register
