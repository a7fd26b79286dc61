"""Text labels as the numbers of their classes. The model then encodes those one-hot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deuteron.data.converted import Converted
from deuteron.engine.feed import by_position
from operators.arguments import unknown

FIELD = "labels"
_PIECE = 2**20  # labels that are looked at together


def numbered(parts: Mapping[Any, Any], data_info: dict[str, Any]) -> dict[Any, Any]:
    """These parts of the data, with numbers for any text labels. `data_info` has the names."""
    labels = {
        mode: _plain(by_position(FIELD, part[FIELD]))
        for mode, part in parts.items()
        if isinstance(part, Mapping) and FIELD in part
    }
    if texts := {mode: field for mode, field in labels.items() if _is_text(field)}:
        names = data_info["classes"] = _class_names(texts, data_info.get("classes"))
        labels |= {mode: _numbered(field, names) for mode, field in texts.items()}
    return {m: {**part, FIELD: labels[m]} if m in labels else part for m, part in parts.items()}


def _plain(field: Any) -> Any:
    """A table's numbers may come as Python objects."""
    is_boxed = isinstance(field, np.ndarray) and field.dtype == object
    if is_boxed and all(isinstance(x, Real) for x in field.flat):
        return field.astype(float)
    return field


def _is_text(field: Any) -> bool:
    kind = getattr(getattr(field, "dtype", None), "kind", "f")
    return kind in "USOT" and tuple(getattr(field, "shape", (0, 0))[1:]) in ((), (1,))


def _class_names(fields: Mapping[Any, Any], known: list[str] | None) -> list[str]:
    """Those of a model that has trained, or else all that occur, sorted. `fields` are by mode."""
    names: set[str] = set()
    for mode, field in fields.items():
        for first, piece in _pieces(field):
            for row, label in enumerate(piece, first):
                if not isinstance(label, str | bytes):
                    raise ValueError(
                        f'label {row} of the "{mode}" data is {label!r}, among labels that are '
                        "text; give that sample a class, or leave it out"
                    )
            names |= set(map(_decoded, set(piece)))
    if known and (new := names - set(known)):
        raise ValueError(
            f"the model was trained on other labels: {unknown('class', min(new), known)}"
        )
    return known or sorted(names)


def _numbered(field: Any, names: list[str]) -> Any:
    convert = partial(_numbers, {name: number for number, name in enumerate(names)})
    if hasattr(field, "map_blocks"):  # a Dask array stays one
        return field.map_blocks(convert, dtype=np.int64, meta=np.empty((0,) * field.ndim, np.int64))
    return Converted(field, convert, (1,))


def _numbers(numbers: Mapping[str, int], labels: NDArray[Any]) -> NDArray[Any]:
    found = [numbers[_decoded(label)] for label in labels.ravel().tolist()]
    return np.array(found, np.int64).reshape(labels.shape)


def _pieces(field: Any) -> Iterator[tuple[int, list[Any]]]:
    for first in range(0, len(field), _PIECE):
        yield first, np.asarray(field[first : first + _PIECE]).ravel().tolist()


def _decoded(label: str | bytes) -> str:
    return label.decode() if isinstance(label, bytes) else str(label)
