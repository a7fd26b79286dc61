"""`lbann.contrib`."""

from deuteron import models
from deuteron.compat.lbann import launcher
from deuteron.compat.lbann.contrib import args, lc, single_tensor_data_reader

__all__ = ["args", "launcher", "lc", "models", "single_tensor_data_reader"]
