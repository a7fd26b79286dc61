"""What a model is to predict: classes, or numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deuteron.data.formats.limits import MOST_CLASSES, DataError, most_names
from deuteron.data.formats.source import Task, listed, lookalikes, loosely, quoted

_TRUTHS = {"false": False, "0": False, "true": True, "1": True}


def encode(
    parts: Sequence[NDArray[Any]], task: Task | None, where: str
) -> tuple[NDArray[Any], list[str] | None]:
    """Encode all parts' rows as class numbers, with the names; or as (n, k) floats, with None."""
    parts = [part.reshape(len(part), -1) for part in parts]
    if task != "regression":
        parts = list(map(_without_one_hot, parts))
    if len({part.shape[1] for part in parts}) > 1:
        raise DataError(f"{where} has another shape in the test data")
    is_text, width = any(part.dtype == object for part in parts), parts[0].shape[1]
    if task is None and not is_text and (width > 1 or not all(map(_is_whole, parts))):
        task = "regression"
    if task == "regression":
        if is_text:
            raise DataError(f"{where} holds text, but a regression needs numbers")
        return np.concatenate(parts, dtype=np.float64), None
    codes, classes = _classes(parts, where)
    _check_tested(codes, len(parts[0]), classes, where)
    _check_plausible(classes, len(codes), task, where)
    return codes, classes


def encode_like(part: NDArray[Any], classes: list[str] | None, where: str) -> NDArray[Any]:
    """Encode targets for a model that has its classes already, or that is a regression."""
    if classes is None:
        return encode([part], "regression", where)[0]
    codes, found = _classes([_without_one_hot(part.reshape(len(part), -1))], where, classes)
    if new := [name for name in found if name not in classes]:
        raise DataError(
            f"{where} has the class {quoted(new[0])}, but the model knows only {listed(classes)}; "
            "remove those rows, or train a new model"
        )
    numbers: NDArray[Any] = np.array(list(map(classes.index, found)), np.int32)[codes]
    return numbers


def _without_one_hot(rows: NDArray[Any]) -> NDArray[Any]:
    is_one_hot = rows.shape[1] > 1 and np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all()
    return rows.argmax(axis=1)[:, None] if is_one_hot else rows


def _is_whole(numbers: NDArray[Any]) -> bool:
    return numbers.dtype.kind != "f" or bool((numbers == np.trunc(numbers)).all())


def _classes(
    parts: Sequence[NDArray[Any]], where: str, known: Sequence[str] = ()
) -> tuple[NDArray[Any], list[str]]:
    """Number the classes by their names alone, whatever the format or the order of the rows."""
    if (width := parts[0].shape[1]) > 1:
        raise DataError(f"{where} must have one class in each row, not {width} numbers")
    parts = [part[:, 0] for part in parts]
    names = [{value: _name(value) for value in set(part.tolist())} for part in parts]
    first = sorted(known or names[0].values())
    if all(name.casefold() in _TRUTHS for own in [first, *map(dict.values, names)] for name in own):
        spelled = {_TRUTHS[name.casefold()]: name for name in reversed(first)}
        for own in names:  # each format spells them in its own way
            own |= {
                value: spelled.get(_TRUTHS[name.casefold()], name)
                for value, name in own.items()
                if name not in known
            }
    classes = sorted({name for own in names for name in own.values()})
    with contextlib.suppress(ValueError):
        classes = sorted(classes, key=float)
    code_of = {name: code for code, name in enumerate(classes)}
    codes = (code_of[own[v]] for own, part in zip(names, parts, strict=True) for v in part.tolist())
    return np.fromiter(codes, np.int32), classes


def _name(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _check_tested(codes: NDArray[Any], count: int, classes: Sequence[str], where: str) -> None:
    """Raise if the test data, from row `count` on, seems to spell the classes otherwise."""
    trained, tested = ([classes[k] for k in np.unique(own)] for own in np.split(codes, [count]))
    new = sorted(set(tested) - set(trained))
    if new and (len(new) == len(tested) or {*map(loosely, new)} & {*map(loosely, trained)}):
        raise DataError(
            f"{where} has the classes {listed(trained)}, but the test data has {listed(new)}; "
            "spell them alike, or name its labels with --test-label"
        )


def _check_plausible(classes: Sequence[str], rows: int, task: Task | None, where: str) -> None:
    if len(classes) < 2:
        raise DataError(f"{where} is {quoted(classes[0])} in all rows; choose another with --label")
    if not task and (alike := lookalikes(classes)):
        raise DataError(
            f"{where} has the classes {listed(alike)}; spell them alike, or pass --task "
            "classification if they differ"
        )
    if len(classes) > (MOST_CLASSES if task else most_names(rows)):
        remedy = "pass --task regression or --task classification, or choose another with --label"
        raise DataError(
            f"{where} has {len(classes):,} distinct values in {rows:,} rows, which is a lot for "
            f"classes; {f'the limit is {MOST_CLASSES:,}' if task else remedy}"
        )
