"""What runs when? Models, training and the command line, under LBANN's Python names.

Reading order: a user builds a `model` with an `objective` and `optimizers`. `runtime` sets it up in
the `engine`, which records its steps. `experiment` runs the loop of `training` over the `data`,
here or on ranks that `launch` starts. `storage` writes checkpoints, `loading` opens them, and
`proto` is LBANN's prototext. `modules` and `models` build graphs, `explanation` tells their costs,
`compat` lets LBANN's scripts in and `pytorch` PyTorch's modules, and `cli` is the command line.
`api` lists the public names.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing
from importlib.util import find_spec as _find_spec

from deuteron import shadowing as _shadowing

_LAZY = "contrib has_feature launcher lbann_pb2 reader_pb2 util"


def _load() -> None:
    _shadowing.check()
    api = _importlib.import_module("deuteron.api")
    globals().update({name: getattr(api, name) for name in api.__all__}, __all__=api.__all__)


def __getattr__(name: str) -> _typing.Any:
    """Load LBANN's further names, such as `modules` and `reader_pb2`, at their first use."""
    # `from deuteron import x` asks here before it tries the module, even while we are loading.
    if name.islower() and name[0] != "_" and _find_spec(f"deuteron.{name}"):
        _shadowing.check()
        return _importlib.import_module(f"deuteron.{name}")
    if "__all__" not in globals() and (name == "__all__" or not name.startswith("_")):
        _load()
    if name in globals():
        return globals()[name]
    if name == "from_torch":
        return _importlib.import_module("deuteron.pytorch").from_torch
    is_lbanns = name in _LAZY.split() or name[:1].isupper()
    if is_lbanns and hasattr(lbann := _importlib.import_module("deuteron.compat.lbann"), name):
        return getattr(lbann, name)
    raise AttributeError(f"module 'deuteron' has no attribute {name!r}")


if _typing.TYPE_CHECKING:
    from deuteron.api import *  # noqa: F403
    from deuteron.pytorch import from_torch as from_torch
elif "_pytest" not in _sys.modules:
    # pytest imports this package for its plugin in every project where it is installed. Those
    # must not pay for NumPy, nor find the names `layers` and `operators` taken.
    _load()
