"""`lbann.core`. Its other submodules all stand for `lbann` itself."""

from deuteron.compat.lbann.core import util

__all__ = ["util"]
