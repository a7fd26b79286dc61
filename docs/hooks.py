"""MkDocs hooks, which add the pages that are no files under docs/.

The README becomes the home page, and each package's `__all__` a page of the API reference. Links
are written for a checkout, so each source file that one names gets a page too.
"""

from __future__ import annotations

import importlib
import inspect
import json
import posixpath
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from markdown import Extension, Markdown
from markdown.preprocessors import Preprocessor
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
AT_THE_ROOT = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
PACKAGES = [
    "deuteron",
    "deuteron.explanation",
    "deuteron.models",
    "deuteron.modules",
    "deuteron.pytorch",
    "layers",
    "operators",
    "distmat",
    "distmat.linalg",
    "distmat.pictures",
    "dnnlib",
]
BASES = {"Callback", "Initializer", "Layer", "Operator", "Optimizer", "Weights"}
INHERITING = {"Callback", "DistMatrix", "DistTensor", "DistVector", "Model"}
DOCTEST = re.compile(r"^>>> .*(\n.+)*", re.M)
CODE_OR_LINK = re.compile(
    r"^```.*?^```|`[^`\n]*`|\]\((?P<path>[^\s:()#]+)(?P<anchor>#[^\s()]*)?\)", re.M | re.S
)


class FenceExamples(Extension, Preprocessor):
    """Show a docstring's doctests as code. Markdown would take them for quotations."""

    def extendMarkdown(self, md: Markdown) -> None:
        md.preprocessors.register(self, "doctests", 26)  # just before fenced code

    def run(self, lines: list[str]) -> list[str]:
        return DOCTEST.sub(r"```pycon\n\g<0>\n```", "\n".join(lines)).split("\n")


@event_priority(100)  # before mkdocstrings copies the extensions
def on_config(config: MkDocsConfig) -> None:
    config.markdown_extensions.append(FenceExamples())


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {f"docs/{file.src_uri}": file for file in files.documentation_pages()}
    for path, place in AT_THE_ROOT.items():
        pages[path] = File.generated(config, place, abs_src_path=str(ROOT / path))
        files.append(pages[path])
    in_site = {f"docs/{file.src_uri}": file.src_uri for file in files} | AT_THE_ROOT

    def place_of(path: str) -> str | None:
        """Where a file of the checkout is in the site. A missing one is left to fail the build."""
        if path not in in_site and not path.startswith("..") and (ROOT / path).exists():
            in_site[path] = f"source/{path}.md"
            files.append(File.generated(config, in_site[path], content=source_page(path)))
        return in_site.get(path)

    def relinked(path: str, page: File) -> str:
        def relink(match: re.Match[str]) -> str:
            target = posixpath.join(posixpath.dirname(path), match["path"] or "")
            if not match["path"] or not (place := place_of(posixpath.normpath(target))):
                return match[0]
            anchor = "" if place.startswith("source/") else match["anchor"] or ""
            return f"]({posixpath.relpath(place, posixpath.dirname(page.src_uri) or '.')}{anchor})"

        return CODE_OR_LINK.sub(relink, page.content_string)

    for path, page in pages.items():
        page.content_string = relinked(path, page)
    for package in PACKAGES:
        content = "\n\n".join(reference(package))
        files.append(File.generated(config, f"api/{package}.md", content=content))
    return files


def source_page(path: str) -> str:
    if (file := ROOT / path).is_dir():
        text = "\n".join(sorted(entry.name for entry in file.glob("[!._]*")))
    else:
        text = file.read_text("utf-8")
    fence, language = "`" * 8, "python" if file.suffix == ".py" else "text"
    settings = "---\nsearch: {exclude: true}\nhide: [navigation, toc]\n---"
    return f'{settings}\n# `{path}`\n\n{fence}{language} linenums="1"\n{text}\n{fence}\n'


def reference(package: str) -> Iterator[str]:
    """The blocks of a package's page. A name is described once, by the package that defines it."""
    module = importlib.import_module(package)
    yield f"# {package}"
    yield inspect.getdoc(module) or ""
    borrowed: dict[str, list[str]] = {}
    entries, others = [], []
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        is_module = inspect.ismodule(value)
        origin = value.__name__ if is_module else getattr(value, "__module__", "")
        home = origin.partition(".")[0]
        if hasattr(value, "operator_class") and package == "layers":
            continue  # made from an operator, and described there
        if home in PACKAGES and home != package.partition(".")[0]:
            borrowed.setdefault(home, []).append(name)
        elif is_module:
            entries.append(f"::: {origin}\n    options: {{show_if_no_docstring: false}}")
        elif (defined := getattr(value, "__name__", "")) and hasattr(sys.modules[origin], defined):
            options = {"heading": name, "toc_label": name, **options_for(value)}
            entries.append(f"::: {origin}.{defined}\n    options: {json.dumps(options)}")
            if defined in getattr(value, "registry", ()) and package == "operators":
                entries.append(f"```python\n{inspect.getsource(value)}```")  # its formulas
        else:
            others.append(name)
    if package == "layers":
        yield "Each of the [operators](operators.md) is also a layer of the same name."
    for home, names in borrowed.items():
        is_all = set(names) >= set(sys.modules[home].__all__)
        yield f"From [{home}]({home}.md), it also has {'every name' if is_all else listed(names)}."
    if others:
        yield f"Further names: {listed(others)}."
    yield from entries


def options_for(value: Any) -> dict[str, Any]:
    """A layer, an operator or a callback shows its arguments, and its base class the methods."""
    arguments = getattr(value, "arguments", None)
    if isinstance(arguments, Mapping) and value.__name__ not in BASES:
        return {
            "members": [*arguments] or False,
            "inherited_members": [*arguments],
            "merge_init_into_class": False,  # it is the base's, and the same for all
            "separate_signature": False,
        }
    return {"inherited_members": value.__name__ in INHERITING}


def listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
