"""Write `deuteron/api.pyi`, from which editors learn each class's arguments. Run `make stub`.

Constructors are derived from annotated attributes when a class is made, and the operators' layers
are made at import. An editor runs no code, so it would see neither.
"""

import enum
import inspect
import subprocess
import sys
from pathlib import Path

from deuteron import api
from operators.declared.arguments import Argument, Declared

STUB = Path(api.__file__).with_suffix(".pyi")

_HEAD = """\
# Written by `make stub`, for editors and type checkers. Do not edit.
# ruff: noqa: E501
from collections.abc import Iterable
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import layers
import operators as ops
from deuteron import optimizers
from deuteron.training import callbacks
{imports}

_Layers: TypeAlias = Layer | Iterable[Layer]

class _LayerOptions(TypedDict, total=False):
    {options}

__all__ = {names}
"""
_HINTS = {bool: "bool", int: "int", float: "float", str: "str | PathLike[str]"}
_EXTENDED = api.Layer, api.Optimizer, api.Callback, api.Initializer  # by users, with any arguments


def text() -> str:
    imports, classes = [], []
    for name in sorted(set(api.__all__) - {"ops"}):
        value = getattr(api, name)
        if isinstance(value, type) and issubclass(value, Declared) and value not in _EXTENDED:
            classes.append(_class(name, value))
        else:
            imports.append(f"from {value.__module__} import {name}")
    options = inspect.signature(api.Layer.__init__).parameters.values()
    head = _HEAD.format(
        imports="\n".join(imports),
        options="\n    ".join(f"{p.name}: {p.annotation}" for p in options if p.default != p.empty),
        names=sorted(set(api.__all__)),
    )
    return _through_ruff(_through_ruff(head + "".join(classes), "check", "--fix-only"), "format")


def _class(name: str, kind: type[Declared]) -> str:
    given = inspect.signature(kind).parameters.values()
    parameters = [_parameter(kind.arguments[p.name]) for p in given if p.name in kind.arguments]
    if issubclass(kind, api.Layer):
        parameters = ["*inputs: _Layers", *parameters, "**options: Unpack[_LayerOptions]"]
    else:  # such as an optimizer's groups
        others = [p for p in given if p.name not in kind.arguments]
        first = [
            f"{p.name}: Any"
            for p in others
            if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty
        ]
        last = [f"{p.name}: Any = ..." for p in others if p.default is not p.empty]
        parameters = [*first, *parameters, *last]
    if issubclass(kind, api.OperatorLayer):
        base = "layers.OperatorLayer"
    else:
        homes = {api.Optimizer: "optimizers", api.Callback: "callbacks"}
        base = next((home for k, home in homes.items() if issubclass(kind, k)), "layers")
        base = "optimizers" if kind.__module__.startswith("deuteron.optimizers") else base
        base += f".{name}"
    summary = (inspect.getdoc(kind) or "").partition("\n")[0]
    return (
        f'class {name}({base}):\n    """{summary}"""\n'
        f"    def __init__({', '.join(['self', *parameters])}) -> None: ...\n"
    )


def _parameter(argument: Argument) -> str:
    """Spell what the argument accepts. None always stands for its default."""
    kind, default = argument.kind, argument.default
    hint = "int" if issubclass(kind, enum.IntEnum) else _HINTS.get(kind, "Any")
    hint = f"Literal{list(argument.choices)}" if argument.choices else hint
    hint += f" | Iterable[{hint}]" if argument.repeated else ""
    shown = int(default) if isinstance(default, enum.IntEnum) else default
    return f"{argument.name}: {hint} | None = {shown!r}"


def _through_ruff(source: str, *command: str) -> str:
    ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename", str(STUB)]
    return subprocess.run(ruff, input=source, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    if "--check" not in sys.argv:
        STUB.write_text(text())
    elif STUB.read_text() != text():
        sys.exit(f"{STUB} is out of date; run `make stub`")
