"""Naming the user's file that hides one of our packages, since they have common names."""

import importlib.util
from pathlib import Path

_PACKAGES = ("layers", "operators", "distmat", "dnnlib")


def check() -> None:
    home = Path(__file__).resolve().parent.parent
    for name in _PACKAGES:
        try:
            spec = importlib.util.find_spec(name)
        except ValueError:  # a module made by hand, which has no file to name
            continue
        found = spec and (spec.origin or next(iter(spec.submodule_search_locations or []), None))
        if found and Path(found).resolve() != (home / name / "__init__.py").resolve():
            raise ImportError(
                f"{found} hides Deuteron's own package `{name}`. Rename it, or move it into a "
                "package of your own"
            )
