"""From a user's files to training and test data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deuteron.data.chunks import chosen_rows
from deuteron.data.columns import Columns, choose_features, choose_label, read_samples
from deuteron.data.formats import Dialect, open_source
from deuteron.data.formats.limits import DataError
from deuteron.data.formats.source import Source, Task
from deuteron.data.labelled import DataInfo, Labelled, LabelledData
from deuteron.data.scaling import UNSCALED, Scaling, scaling_for, standardizing
from deuteron.data.shuffle import permuted
from deuteron.data.targets import encode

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

    def open(self, path: Path) -> Source:
        return open_source(path, self.dialect, [*self.features, *filter(None, [self.label])])


def load(request: Request) -> LabelledData:
    source, test_source = _sources(request)
    label_file = _label_file(request, source, request.label)
    label = None if label_file else choose_label(source, request.label, request.features)
    features = choose_features(source, request.features, label)
    targets = [_targets(request, label_file or source, label)]
    samples = _one_for_each(read_samples(source, features), targets[0], source)
    columns = Columns.of(source, features, label, samples)
    if test_source:
        test_samples, test_targets = _read_test(request, test_source, columns, label)
        targets.append(test_targets)
    origin = source.called(label) if label else f"the labels in {request.label}"
    labels, classes = encode(targets, request.task, f"{source.path}: {origin}")

    test: Labelled | None = None
    if test_source:
        train = Labelled(samples, labels[: len(samples)])
        test = Labelled(test_samples, labels[len(samples) :])
    else:
        fraction = TEST_FRACTION if request.test_fraction is None else request.test_fraction
        is_test = hold_out(labels if classes else np.zeros(len(labels)), fraction)
        train = Labelled(chosen_rows(samples, ~is_test), labels[~is_test])
        test = Labelled(chosen_rows(samples, is_test), labels[is_test]) if is_test.any() else None
    target_scaling = UNSCALED if classes or not request.scales_target else _evening(train.labels)
    info = DataInfo(columns, scaling_for(train.samples), classes, target_scaling)
    return LabelledData(train, test, info, origin)


def hold_out(classes: NDArray[Any], fraction: float) -> NDArray[np.bool_]:
    """Which rows are for the test: that share of each class, drawn at random but always alike."""
    size = len(classes)
    count = min(max(round(size * fraction), fraction > 0), size - 1)
    shuffled = permuted(np.arange(size), size, (0,))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    is_test = np.zeros(size, bool)
    is_test[by_class[((np.arange(count) + 0.5) * size / max(count, 1)).astype(int)]] = True
    return is_test


def _sources(request: Request) -> tuple[Source, Source | None]:
    whole = request.open(request.path)
    train, test = whole.parts()
    if {request.label, *request.features} & (set(whole.names) - set(train.names)):
        train, test = whole, None
    if request.test_path:
        other, own_test = request.open(request.test_path).parts()
        test = own_test or other
    if test and request.test_fraction is not None:
        raise DataError(f"{test.path} has the test data already; leave --test-fraction out")
    if request.test_label and not test:
        raise DataError("--test-label needs --test-data")
    return train, test


def _read_test(
    request: Request, source: Source, columns: Columns, label: str | None
) -> tuple[Any, NDArray[Any]]:
    if label_file := _label_file(request, source, request.test_label):
        own_label = None
    elif request.test_label:
        own_label = source.find(request.test_label)
    elif label is None:
        raise DataError(f"name the labels of {source.path} with --test-label")
    else:
        own_label = columns.label_in(source)
    targets = _targets(request, label_file or source, own_label)
    samples = columns.read(source, None, own_label)
    return _one_for_each(samples, targets, source), targets


def _label_file(request: Request, source: Source, label: str | None) -> Source | None:
    if label is None or source.matches(label) or not Path(label).is_file():
        return None
    return request.open(Path(label))


def _targets(request: Request, source: Source, label: str | None) -> NDArray[Any]:
    """Those that `label` names. Without one, the source is a file of labels."""
    if label is None and source.is_numbered and len(source.names) > 1:
        return np.asarray(source.features(source.names))
    if label is None:
        label = source.names[0] if len(source.names) == 1 else choose_label(source, None)
    return source.target(label, request.task)


def _one_for_each(samples: Any, targets: NDArray[Any], source: Source) -> Any:
    if len(samples) != len(targets):
        raise DataError(
            f"{source.path} has {len(samples):,} samples, but there are {len(targets):,} labels; "
            "check --features and --label"
        )
    return samples


def _evening(responses: NDArray[Any]) -> Scaling:
    """All share one spread, so that the loss is a fixed multiple of that in the original units."""
    means = standardizing(responses, responses.shape[1]).offset
    return Scaling(means, standardizing(responses - means, 1).spread)
