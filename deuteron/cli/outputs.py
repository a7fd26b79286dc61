"""The files that a command writes. Each is tried before the work, so that a slip costs nothing."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from deuteron.cli.job import UserError
from deuteron.data.images.decoding import SUFFIXES
from deuteron.data.images.listing import holds_images
from deuteron.data.split import MODE_NAMES
from deuteron.model import Model
from deuteron.storage.store import refuse_inside
from distmat.io import files
from layers.pretrained import initial_files

# The options that name something to read, and what that is.
_INPUTS = {
    **dict.fromkeys(("data", "label", "test_data", "test_label"), "the data"),
    "model": "the model",
    **dict.fromkeys(("checkpoint", "fine_tune"), "the checkpoints"),
}
_SUFFIXES = {"--json": ".json", "--profile": ".json", "--svg": ".svg"}
_IDX = re.compile(r"(images|labels)[-_.]idx", re.IGNORECASE)
_PLOTS = ".png", ".svg", ".pdf"


def check_outputs(
    outputs: Mapping[str, Path | None], options: argparse.Namespace, also_read: Iterable[Path] = ()
) -> None:
    """Raise unless each option's file can be written, and replaces no input and no other output.

    Its suffix must not promise another format either. The inputs are those that `options` name,
    and `also_read`. Call this on the rank that will write.
    """
    given = {option: path for option, path in outputs.items() if path is not None}
    inputs = _inputs(options) + [(path, "the model's input") for path in also_read]
    for option, path in given.items():
        with telling(option):
            for source, what in inputs:
                _check_apart(path, source, what)
            refuse_inside(path)
            if option in _SUFFIXES:
                files.check_suffix(path, _SUFFIXES[option])
            saved = (_real(folder) for folder, what in inputs if what == "the checkpoints")
            if not path.parent.exists() and any(
                f.is_relative_to(_real(path).parent) for f in saved
            ):
                files.check_folder(path.parent)  # which the run will make
            else:
                files.check_file(path)
    for (option, path), (other, second) in itertools.combinations(given.items(), 2):
        if _is_same(path, second) and not files.is_stream(path):
            raise UserError(f"{option} and {other} both name {path}; give each a file of its own")


def check_output_folder(option: str, folder: Path, options: argparse.Namespace) -> None:
    """Raise unless the option's folder can take new files, which would spoil no input."""
    with telling(option):
        files.check_folder(folder)
        refuse_inside(folder)
        for source, what in _inputs(options):
            _check_apart(folder / "new", source, what)


def _inputs(options: argparse.Namespace) -> list[tuple[Path, str]]:
    return [(Path(p), what) for name, what in _INPUTS.items() if (p := vars(options).get(name))]


def files_read(model: Model, data: Any) -> Iterator[Path]:
    """The files that a prototext's initializers and readers name."""
    names: list[str | Path] = [*initial_files(model.weights)]
    for reader in getattr(data, "reader", ()):
        own = filter(None, (reader.data_filename, reader.label_filename))
        names += [Path(reader.data_filedir, name) for name in own]
        names.append(reader.python_dataset.dataset_path)
    return map(Path, filter(None, names))


@contextlib.contextmanager
def telling(option: str) -> Iterator[None]:
    """Put the option's name before an error about its file."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"{option} {error}") from error


def _check_apart(path: Path, source: Path, what: str) -> None:
    is_data_folder = what == "the data" and source.is_dir() and _real(source) in _real(path).parents
    is_idx_file = is_data_folder and path.exists() and _IDX.search(path.name)
    is_read = source.is_file() or what == "the checkpoints"
    if is_idx_file or (is_read and _is_same(path, source)):
        raise ValueError(f"would overwrite {what} in {path}; name another file")
    if is_data_folder and holds_images(source):
        if path.suffix.lower() in SUFFIXES:
            raise ValueError(f"would add an image to the data in {source}; name a file outside it")
    elif is_data_folder and not any(_IDX.search(file.name) for file in source.iterdir()):
        raise ValueError(
            f"would write into {source}, all of whose files are read as the data; name a file "
            "outside it"
        )


def _is_same(path: Path, other: Path) -> bool:
    """Whether two names lead to one file, through links too, or will once it is written."""
    return path.samefile(other) if path.exists() and other.exists() else _real(path) == _real(other)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def check_plot_format(path: Path) -> None:
    if path.suffix.lower() not in _PLOTS:
        raise UserError(f"--plot cannot draw {path.name}; end its name in {', '.join(_PLOTS)}")


def draw_curves(model: Model, path: Path, loss_unit: float) -> None:
    """Plot the model's history into a file. The test is one point, after the last epoch."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    titles = {"objective": "loss"}
    for metric in model.metrics:
        titles[metric.name] = f"{metric.name} ({metric.unit})" if metric.unit else metric.name
    # A name is text: no formula between dollar signs, and in an SVG no outlines.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(4.8 * len(titles), 3.6), layout="constrained")
        for place, (name, title) in enumerate(titles.items(), 1):
            axes, scale = figure.add_subplot(1, len(titles), place), loss_unit if place == 1 else 1
            for mode, label in MODE_NAMES.items():
                values = [scale * x for x in model.history.get(mode, {}).get(name, [])]
                values = values[-1:] if mode == "test" else values
                epochs = [model.state.progress.epochs - k for k in range(len(values))][::-1]
                if values:
                    axes.plot(epochs, values, "D" if mode == "test" else ".-", label=label)
            axes.set(title="".join(filter(str.isprintable, title)), xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend()
        with files.replacing(path) as draft:
            figure.savefig(draft, dpi=150)
