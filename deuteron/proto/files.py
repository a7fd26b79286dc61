"""Prototext files, and their binary form."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from deuteron.files import replacing
from deuteron.proto.messages import LbannPB, register_users_classes
from deuteron.proto.reading import Experiment, from_proto
from deuteron.proto.writing import to_proto
from layers.naming import blaming
from operators.proto import parsed


def save_prototext(filename: str | Path, binary: bool = False, **parts: Any) -> None:
    """Write any of `trainer`, `model`, `data_reader` and `optimizer`, but no trained values."""
    message = LbannPB(**{name: to_proto(part) for name, part in parts.items()})
    with replacing(Path(filename)) as draft:
        text = None if binary else text_format.MessageToString(message, as_utf8=True)
        draft.write_bytes(message.SerializeToString() if text is None else text.encode())


def load_prototext(filename: str | Path) -> Experiment:
    """A file whose name ends in ".protobin" is binary, as `save_prototext` writes it."""
    data = Path(filename).read_bytes()
    register_users_classes()
    with blaming(str(filename)):
        is_binary = str(filename).endswith(".protobin")
        return from_proto(parsed(LbannPB, data) if is_binary else _parsed_text(data))


def _parsed_text(data: bytes) -> Any:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text ({error}); save it as that") from None
    try:
        return text_format.Merge(text.replace("\r\n", "\n").replace("\r", "\n"), LbannPB())
    except (text_format.ParseError, RecursionError) as error:
        line = getattr(error, "GetLine", lambda: None)()
        place = f"line {line}: " if line else ""
        reason = str(error).rpartition("': ")[2][:300]
        raise ValueError(
            f"{place}{reason} Correct it, or see docs/lbann.md for what is not supported"
        ) from None
