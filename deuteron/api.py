"""The public names of `deuteron`, which include all those of `layers`."""

import layers
import operators as ops
from deuteron.callbacks.callback import Callback
from deuteron.callbacks.reporting import CallbackPrint, CallbackProgressBar
from deuteron.model import Model
from deuteron.objective import L2WeightRegularization, LayerTerm, Metric, ObjectiveFunction
from deuteron.optimizers import (
    SGD,
    AdaGrad,
    Adam,
    HypergradientAdam,
    NoOptimizer,
    Optimizer,
    RMSprop,
)
from deuteron.trainer import Trainer, run
from layers import *  # noqa: F403
from operators import DataType

__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "Callback",
    "CallbackPrint",
    "CallbackProgressBar",
    "DataType",
    "HypergradientAdam",
    "L2WeightRegularization",
    "LayerTerm",
    "Metric",
    "Model",
    "NoOptimizer",
    "ObjectiveFunction",
    "Optimizer",
    "RMSprop",
    "Trainer",
    "ops",
    "run",
]
__all__ += layers.__all__
