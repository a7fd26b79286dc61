"""Walking a graph of layers, without recursion, so that depth is no limit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from layers.naming import as_list

Layer = TypeVar("Layer", bound=Any)  # a layer works its shape out with this module


def traverse_layer_graph(layers: Layer | Iterable[Layer]) -> Iterator[Layer]:
    """Yield every layer that parents or children connect to these. Parents come first."""
    connected = list(dict.fromkeys(as_list(layers)))
    seen = set(connected)
    for layer in connected:  # grows as it goes
        if not hasattr(layer, "children"):
            raise TypeError(f"expected a layer, not {layer!r}")
        for other in layer.parents + layer.children:
            if other not in seen:
                seen.add(other)
                connected.append(other)
    connected.sort(key=lambda layer: layer.serial)
    yield from after_dependencies(connected, lambda layer: layer.parents, allow_cycles=True)


def dependencies(layer: Layer) -> list[Layer]:
    """The layers that must be set up before this one."""
    return [*layer.parents, *as_list(layer.hint_layer)]


def after_dependencies(
    roots: Iterable[Layer],
    needs: Callable[[Layer], list[Layer]] = dependencies,
    allow_cycles: bool = False,
) -> list[Layer]:
    """The roots and all they need, depth first: each layer comes after those it needs."""
    ordered: dict[Layer, None] = {}
    for root in roots:
        path = {} if root in ordered else {root: iter(needs(root))}
        while path:
            layer = next(reversed(path))
            needed = next(path[layer], None)
            if needed is None:
                del path[layer]
                ordered[layer] = None
            elif needed in path:
                if not allow_cycles:
                    raise ValueError(_describe_cycle(list(path), needed))
            elif needed not in ordered:
                path[needed] = iter(needs(needed))
    return list(ordered)


def _describe_cycle(path: list[Layer], start: Layer) -> str:
    names = [f'"{layer.name}"' for layer in (start, *reversed(path[path.index(start) :]))]
    shown = names if len(names) <= 12 else [*names[:6], "...", *names[-5:]]
    return f"the layer graph has a cycle: {' → '.join(shown)}; remove one of these links"
