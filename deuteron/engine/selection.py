"""Finding the weights that a user means by Weights objects, layers, names and patterns."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from layers import Layer, Weights
from layers.naming import as_list
from operators.declared.arguments import unknown

Member: TypeAlias = Weights | Layer | str


def checked_members(given: Any) -> tuple[Member, ...]:
    for member in (members := tuple(as_list(given))):
        if not isinstance(member, Weights | Layer | str):
            raise TypeError(
                f'it takes Weights objects, layers, names and patterns such as "*.bias", not '
                f"{member!r}"
            )
    return members


def selected(
    members: Iterable[Member],
    copies: Mapping[Any, Any],
    weights: Mapping[str, Weights],
    layers: Mapping[str, Layer],
) -> frozenset[Weights]:
    """Return a network's weights that these stand for. `copies` maps the user's objects to its own.

    A layer stands for its own weights. Text is the name of weights, or else of a layer, or else a
    shell's pattern for the names of weights.
    """
    found: list[Weights] = []
    for member in members:
        if isinstance(member, str):
            for name in member.split() or [member]:
                found += _named(name, weights, layers)
        elif member not in copies:
            raise ValueError(f"{member.label} is not part of this model; pass its own, or a name")
        else:
            found += [copies[member]] if isinstance(member, Weights) else copies[member].weights
    if not found:
        raise ValueError(
            "it names no weights. A layer stands for its own weights, and not for those of the "
            "layers before it; list those too"
        )
    return frozenset(found)


def _named(name: str, weights: Mapping[str, Weights], layers: Mapping[str, Layer]) -> list[Weights]:
    if name in weights:
        return [weights[name]]
    if name in layers and layers[name].weights:
        return layers[name].weights
    if matches := [weights[known] for known in weights if fnmatch.fnmatchcase(known, name)]:
        return matches
    for wider in (f"{name}*", f"*{name}", f"*{name}*") if name else ():
        if any(fnmatch.fnmatchcase(known, wider) for known in weights):
            raise ValueError(f"{name!r} matches no whole name of weights; did you mean {wider!r}?")
    if name in layers:
        return []
    raise ValueError(unknown("weights", name, weights))
