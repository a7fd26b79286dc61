"""The examples in docstrings run, and print what they show."""

import doctest
import importlib
import inspect
import pydoc

import jedi
import pytest

import deuteron as lbann
from operators.declared.arguments import Declared
from tests.support.jobs import ROOT

MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for package in ("deuteron", "layers", "operators", "distmat", "dnnlib")
    for file in sorted((ROOT / package).rglob("*.py"))
    if ">>> " in file.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch, reference_backend):
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testmod(
        importlib.import_module(name), optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    assert tried
    assert not failed


def test_help_shows_the_real_arguments_and_defaults():
    shown = pydoc.render_doc(lbann.FullyConnected, renderer=pydoc.plaintext)
    assert "FullyConnected(*args, num_neurons=None, has_bias=False, transpose=False, par" in shown
    for value in (*map(lbann.__getattribute__, lbann.__all__), *vars(lbann.ops).values()):
        if isinstance(value, type) and issubclass(value, Declared):
            parameters = inspect.signature(value).parameters
            defaults = {name: parameters[name].default for name in value.arguments}
            assert defaults == {name: a.default for name, a in value.arguments.items()}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("FullyConnected", "has_bias: bool | None=False"),
        ("Scale", "constant: float | None="),  # which no file defines as a layer
        ("Adam", "beta2: float | None=0.999"),
        ("CallbackCheckpoint", "keep: int | None=2"),
    ],
)
def test_an_editor_shows_them_too(name, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    script = jedi.Script(f"import deuteron as lbann\nlbann.{name}(", project=jedi.Project(ROOT))
    (signature,) = script.get_signatures()
    assert expected in signature.to_string()
