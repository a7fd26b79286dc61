"""The options with which `train` and `predict` name their data."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import msgspec

from deuteron.cli.image_options import FOR_IMAGES, add_image_arguments, training_images
from deuteron.cli.job import UserError, share
from deuteron.data.digits import read_digits
from deuteron.data.formats import Dialect
from deuteron.data.formats.source import Task
from deuteron.data.images.listing import holds_images
from deuteron.data.preprocessing import is_from_a_file
from deuteron.data.tabular.labelled import DataInfo, LabelledData, Missing
from deuteron.data.tabular.loading import TEST_FRACTION, Request, load, load_like
from deuteron.model import Model

VALIDATION_FRACTION = 0.1
COLUMNS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_FOR_FILES = "label", "features", "task", "test_data", "test_label", "test_fraction"
_FOR_TABLES = "ignore", "one_hot", "numeric", "missing", "keep"
_FOR_TEXT = "delimiter", "header", "decimal", "encoding"


def add_data_arguments(parser: argparse.ArgumentParser, trains: bool) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        metavar="PATH",
        required=not trains,
        help="a CSV, TSV, Parquet, .npy, .npz, HDF5 or IDX file, a folder of images, or of Parquet "
        "or IDX files, or digits" + " (the default)" * trains,
    )
    add(
        "--label",
        "--target",
        metavar="NAME",
        help="the column, array or file to predict (default: one named like label, else the last)"
        if trains
        else "a column or array that is no feature",
    )
    add(
        "--features",
        help=f"columns or arrays (default: {'all the others' if trains else 'as in training'})",
        **COLUMNS,
    )
    add("--ignore", help="columns that are no features, such as ids", **COLUMNS)
    add(
        "--missing",
        choices=["refuse", *get_args(Missing)],
        help="drop the rows that have gaps, or fill those with the mean "
        f"(default: {'refuse' if trains else 'as in training'})",
    )
    if trains:
        add("--one-hot", help="columns that are categories, besides those of words", **COLUMNS)
        add("--numeric", help="columns that are quantities, though they look like ids", **COLUMNS)
        add("--task", choices=get_args(Task), help="default: regression if there are fractions")
        add("--test-data", type=Path, metavar="PATH", help="default: a part of --data")
        add("--test-label", metavar="NAME", help="its labels, if they are not where --label says")
        add(
            "--test-fraction",
            type=share,
            metavar="SHARE",
            help=f"the part to hold out (default: {TEST_FRACTION})",
        )
        add(
            "--validation-fraction",
            type=share,
            metavar="SHARE",
            help="the part of the rest to validate on "
            f"(default: 0, or {VALIDATION_FRACTION} with --patience)",
        )
    add("--delimiter", type=_delimiter, help="a character, tab or space (default: as found)")
    add("--header", choices=["yes", "no"], help="whether a table has one (default: as found)")
    add("--decimal", choices=".,", metavar="MARK", help=". or , and the other marks thousands")
    add("--encoding", type=_encoding, help="default: UTF-8, or what a byte-order mark says")
    if trains:
        add_image_arguments(parser)


def request_of(options: argparse.Namespace, trained: DataInfo | None) -> Request:
    """Collect the options that both commands have for reading --data."""
    header = None if options.header is None else options.header == "yes"
    return Request(
        Path(options.data),
        options.label,
        options.features or (),
        dialect=Dialect(options.delimiter, options.decimal, options.encoding, header),
        ignore=options.ignore or (),
        missing=missing(options, trained),
    )


def missing(options: argparse.Namespace, trained: DataInfo | None) -> Missing | None:
    """Return what is to be done about gaps, or None if they are refused."""
    chosen = options.missing or (trained.missing if trained else None)
    return None if chosen == "refuse" else chosen


def training_data(
    options: argparse.Namespace,
    scales_target: bool,
    trained: DataInfo | None = None,
    dims: Sequence[int] | None = None,
) -> LabelledData:
    """Load the data that the options name. For a `trained` model, read it as its own was read.

    Image files get the `dims` of a model that has fixed them.
    """
    fraction = options.validation_fraction
    if fraction is None:
        fraction = 0.0 if getattr(options, "patience", None) is None else VALIDATION_FRACTION
    if options.data in (None, "digits"):
        refuse_file_options(options)
        if trained is not None:
            raise UserError("--fine-tune needs --data with a file of your own")
        return read_digits(fraction)
    if names_images(options):
        return training_images(options, fraction, trained, dims)
    _refuse(options, FOR_IMAGES, "needs --data with a folder of images")
    request = replace(
        request_of(options, trained),
        task=options.task,
        test_path=options.test_data,
        test_label=options.test_label,
        test_fraction=options.test_fraction,
        scales_target=scales_target,
        validation_fraction=fraction,
        one_hot=options.one_hot or (),
        numeric=options.numeric or (),
    )
    if trained is None:
        return load(request)
    return load_like(request, trained, allows_unknown=options.missing is not None)


def stored_info(model: Model, checkpoint: Path) -> DataInfo | None:
    """Return what `train` has kept of the model's data, or None for a script's model."""
    if not is_from_a_file(model.data_info):
        return None
    try:
        return msgspec.convert(model.data_info, DataInfo)
    except msgspec.ValidationError as error:
        raise UserError(f"the data_info of {checkpoint} is faulty: {error}") from None


def names_images(options: argparse.Namespace) -> bool:
    """Tell whether --data is images, and if so refuse the options for other data."""
    if are_images := holds_images(Path(options.data)):
        others = "label", "features", "task", "test_label", *_FOR_TABLES, *_FOR_TEXT
        _refuse(options, others, "is not for images, whose subfolders are their classes")
    return are_images


def refuse_file_options(options: argparse.Namespace) -> None:
    _refuse(options, _FOR_FILES + _FOR_TABLES, "needs --data with a file of your own")
    _refuse(options, FOR_IMAGES, "needs --data with a folder of images")


def _refuse(options: argparse.Namespace, names: Iterable[str], complaint: str) -> None:
    for name in names:
        if getattr(options, name, None) is not None:
            raise UserError(f"--{name.replace('_', '-')} {complaint}")


def _delimiter(text: str) -> str:
    if len(text := _DELIMITER_NAMES.get(text, text)) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one character, tab or space, not {text!r}")
    return text


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"must be one such as cp1252, not {text!r}") from None
    return text
