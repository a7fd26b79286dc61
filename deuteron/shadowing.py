"""Naming the user's file that hides one of our packages, since they have common names."""

import importlib.util
from pathlib import Path

_PACKAGES = ("layers", "operators", "distmat", "dnnlib")
_HOME = Path(__file__).resolve().parent.parent


def check() -> None:
    for name in _PACKAGES:
        try:
            spec = importlib.util.find_spec(name)
        except ValueError:  # a module made by hand, which has no file to name
            continue
        found = spec and (spec.origin or next(iter(spec.submodule_search_locations or []), None))
        if found and Path(found).resolve() != (_HOME / name / "__init__.py").resolve():
            raise _hidden(name, found)


def check_folder(folder: Path) -> None:
    """For a script's folder, which joins the path only after our packages are loaded."""
    for name in _PACKAGES if folder != _HOME else ():
        for found in (folder / f"{name}.py", folder / name / "__init__.py"):
            if found.is_file():
                raise _hidden(name, found)


def _hidden(name: str, found: object) -> ImportError:
    return ImportError(
        f"{found} hides Deuteron's own package `{name}`. Rename it, or move it into a "
        "package of your own"
    )
