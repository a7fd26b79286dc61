"""From a user's files to training and test data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deuteron.data.formats import Dialect, open_source
from deuteron.data.formats.limits import DataError
from deuteron.data.formats.source import Source, Task, listed, quoted
from deuteron.data.tabular.columns import Columns, choose_features, choose_label, refuse_rivals
from deuteron.data.tabular.features import categories_of, numeric, read_samples
from deuteron.data.tabular.identifiers import refuse_counters, refuse_unfit
from deuteron.data.tabular.labelled import (
    DataInfo,
    Labelled,
    LabelledData,
    Missing,
    refuse_empty_features,
    usable_rows,
    with_hold_out,
)
from deuteron.data.tabular.scaling import UNSCALED, Scaling, scaling_for, standardizing
from deuteron.data.tabular.targets import encode, encode_like

TEST_FRACTION = 0.2


@dataclass
class Request:
    """The data options of `deuteron train`. A label is a column, an array or a file."""

    path: Path
    label: str | None = None
    features: Sequence[str] = ()
    task: Task | None = None
    test_path: Path | None = None
    test_label: str | None = None
    test_fraction: float | None = None
    dialect: Dialect = field(default_factory=Dialect)
    scales_target: bool = True
    validation_fraction: float = 0.0
    ignore: Sequence[str] = ()
    one_hot: Sequence[str] = ()
    missing: Missing | None = None
    numeric: Sequence[str] = ()

    def open(self, path: Path, names: Sequence[str] = ()) -> Source:
        named = *self.features, *self.ignore, *self.one_hot, *self.numeric, self.label or ""
        return open_source(path, self.dialect, [*names, *filter(None, named)])

    def applied_to(self, source: Source, is_main: bool = True) -> Source:
        """Apply the options to a source. Only the main file must have the columns to ignore."""
        source.ignored = {source.find(n) for n in self.ignore if is_main or source.matches(n)}
        given = [*self.features, *self.one_hot, *filter(None, [self.label])]
        if both := [name for name in given if source.ignored.intersection(source.matches(name))]:
            raise DataError(f"{listed(both)} is to be used, and to be ignored; name it once")
        source.allows_gaps = self.missing is not None
        if not source.allows_gaps:
            source.skip_empty_rows(only_last=True)
        return source


def load(request: Request) -> LabelledData:
    source, test_source = _sources(request)
    label_file = _label_file(request, source, request.label)
    label = None if label_file else choose_label(source, request.label, request.features)
    features = choose_features(source, request.features, label)
    one_hot = list(map(source.find, request.one_hot))
    trusted = set(features if request.features else map(source.find, request.numeric))
    refuse_unfit(source, features, one_hot, trusted)
    categories = categories_of(source, features, one_hot)
    if label and not (request.label or request.features):
        plain = {*numeric(features, categories), *one_hot}
        refuse_rivals(source, label, [name for name in features if name not in plain])
    targets = _targets(request, label_file or source, label)
    samples = read_samples(source, features, categories)
    _require_one_for_each(samples, targets, source)
    refuse_counters(source, numeric(features, categories), samples, trusted)
    dims = [len(features)] if categories else list(samples.shape[1:])
    info = DataInfo(
        Columns.of(source, features, label, dims),
        numerals=source.numerals,
        categories=categories,
        missing=request.missing,
        unpacks=True,
    )
    texts = [
        f"{quoted(n)} ({len(own)})"
        for n, own in zip(features, categories or (), strict=False)
        if own
    ]
    notes = [f"One-hot, with the number of categories: {', '.join(texts)}"] * bool(texts)
    read = [usable_rows(source, samples, targets, request.missing, notes)]
    if test_source:
        read.append(_read_like(request, test_source, info, request.test_label, notes, bool(label)))
    origin = source.called(label) if label else f"the labels in {request.label}"
    labels, classes = encode([own for _, own in read], request.task, f"{source.path}: {origin}")

    count = len(read[0][1])
    parts = {"train": Labelled(read[0][0], labels[:count])}
    if test_source:
        parts["test"] = Labelled(read[1][0], labels[count:])
    else:
        fraction = TEST_FRACTION if request.test_fraction is None else request.test_fraction
        parts = with_hold_out(parts, "test", fraction)
    parts = with_hold_out(parts, "validate", request.validation_fraction)
    train = parts["train"]
    if request.missing == "fill":
        refuse_empty_features(source, train.samples, numeric(features, categories) or features)
    evening = UNSCALED if classes or not request.scales_target else _evening(train.labels)
    info = replace(
        info, scaling=scaling_for(train.samples), classes=classes, target_scaling=evening
    )
    return LabelledData(parts, info, origin, notes)


def load_like(request: Request, info: DataInfo, allows_unknown: bool) -> LabelledData:
    """Load further data for a trained model, which keeps its columns, classes and scaling.

    Nothing tells which of these rows it has trained on, so none is held out for a test. If it
    `allows_unknown` categories, they count as gaps.
    """
    if request.test_fraction:
        raise DataError(
            "the model may have trained on any row of --data, so none can be held out for a test; "
            "leave --test-fraction out, and pass --test-data with rows that it has never seen"
        )
    if request.one_hot:
        raise DataError("the model has its categories already; leave --one-hot out")
    info, notes = replace(info, missing=request.missing), list[str]()
    request = replace(
        request,
        task="classification" if info.classes else "regression",
        dialect=info.dialect(request.dialect),
        test_fraction=None,
    )
    source, test_source = _sources(
        request, [*(info.columns.features or ()), info.columns.label or "y"]
    )
    parts, labels = {}, {"train": request.label, "test": request.test_label or request.label}
    for mode, part in {"train": source, "test": test_source}.items():
        if part is not None:
            samples, targets = _read_like(
                request, part, info, labels[mode], notes, True, allows_unknown
            )
            parts[mode] = Labelled(samples, encode_like(targets, info.classes, str(part.path)))
    parts = with_hold_out(parts, "validate", request.validation_fraction)
    return LabelledData(parts, info, info.columns.label or "the label", notes)


def _sources(request: Request, names: Sequence[str] = ()) -> tuple[Source, Source | None]:
    whole = request.open(request.path, names)
    train, test = whole.parts()
    if {request.label, *request.features} & (set(whole.names) - set(train.names)):
        train, test = whole, None
    if request.test_path:
        dialect = request.dialect.after(train.numerals)
        like = replace(
            request, dialect=replace(dialect, widths=(*dialect.widths, len(train.names)))
        )
        names = names if train.is_numbered else [*names, *train.names]
        other, own_test = like.open(request.test_path, names).parts()
        test = own_test or other
    if test and request.test_fraction is not None:
        raise DataError(f"{test.path} has the test data already; leave --test-fraction out")
    if request.test_label and not test:
        raise DataError("--test-label needs --test-data")
    return request.applied_to(train), test and request.applied_to(test, is_main=False)


def _read_like(
    request: Request,
    source: Source,
    info: DataInfo,
    label: str | None,
    notes: list[str],
    is_inside: bool,
    allows_unknown: bool = True,
) -> tuple[Any, NDArray[Any]]:
    """Read another file's samples and targets. Without a `label`, those are as in training."""
    if label_file := _label_file(request, source, label):
        own_label = None
    elif label:
        own_label = source.find(label)
    elif not is_inside:
        raise DataError(f"name the labels of {source.path} with --test-label")
    else:
        own_label = info.columns.label_in(source)
    targets = _targets(request, label_file or source, own_label)
    allows_unknown &= source.allows_gaps
    samples = info.columns.read(source, None, own_label, info.categories, allows_unknown)
    _require_one_for_each(samples, targets, source)
    return usable_rows(source, samples, targets, info.missing, notes)


def _label_file(request: Request, source: Source, label: str | None) -> Source | None:
    """Open the file of labels, if `label` names one, and check that its rows line up."""
    if label is None or source.matches(label) or not Path(label).is_file():
        source.skip_empty_rows()
        return None
    labels = request.applied_to(request.open(Path(label)), is_main=False)
    for name in {*source.index, *source.ignored} & {*labels.index, *labels.ignored}:
        for row, (own, other) in enumerate(
            zip(source.texts(name), labels.texts(name), strict=False)
        ):
            if own != other:
                problem = f"it is {quoted(own)}, but {quoted(other)} in {labels.path}"
                raise source.fault(row, name, f"{problem}; put both in one order, or join them")
    return labels


def _targets(request: Request, source: Source, label: str | None) -> NDArray[Any]:
    """Read the targets that `label` names. Without one, the source is a file of labels."""
    names = source.candidates
    if label is None and source.is_numbered and len(names) > 1:
        return np.asarray(source.features(names))
    if label is None:
        label = names[0] if len(names) == 1 else choose_label(source, None)
    return source.target(label, request.task)


def _require_one_for_each(samples: Any, targets: NDArray[Any], source: Source) -> None:
    if len(samples) != len(targets):
        raise DataError(
            f"{source.path} has {len(samples):,} samples, but there are {len(targets):,} labels; "
            "check --features and --label"
        )


def _evening(responses: NDArray[Any]) -> Scaling:
    """Standardize responses by one spread, so the loss is a multiple of that in their own units."""
    means = standardizing(responses, responses.shape[1]).offset
    return Scaling(means, standardizing(responses - means, 1).spread)
