"""What runs when? Models, training and the command line, under LBANN's Python names.

Reading order: `model` is the user's handle; `engine` sets a graph up and records its steps;
`trainer` loops over the `data` with `optimizers` and `callbacks`; `cli` is the command line.
`api` lists the public names.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from deuteron import shadowing as _shadowing


def _load() -> None:
    _shadowing.check()
    api = _importlib.import_module("deuteron.api")
    globals().update({name: getattr(api, name) for name in api.__all__}, __all__=api.__all__)


if _typing.TYPE_CHECKING:
    from deuteron.api import *  # noqa: F403
elif "_pytest" not in _sys.modules:
    _load()
else:
    # pytest imports this package for its plugin in every project where it is installed. Those
    # must not pay for NumPy, nor find the names `layers` and `operators` taken.
    def __getattr__(name):
        if "__all__" not in globals() and (name == "__all__" or not name.startswith("_")):
            _load()
        if name not in globals():
            raise AttributeError(f"module 'deuteron' has no attribute {name!r}")
        return globals()[name]
