"""Callbacks: code that runs at set points of a run. `callback` has their base class."""

from deuteron.callbacks.callback import Callback
from deuteron.callbacks.check_gradients import CallbackCheckGradients
from deuteron.callbacks.checkpoint import CallbackCheckpoint
from deuteron.callbacks.checks import CallbackCheckMetric, CallbackCheckNaN
from deuteron.callbacks.dumps import CallbackDumpGradients, CallbackDumpOutputs, CallbackDumpWeights
from deuteron.callbacks.learning_rate import (
    CallbackAdaptiveLearningRate,
    CallbackCosineDecayLearningRate,
    CallbackDropFixedLearningRate,
    CallbackLinearGrowthLearningRate,
    CallbackPolyLearningRate,
    CallbackSetLearningRate,
    CallbackStepLearningRate,
)
from deuteron.callbacks.reporting import (
    CallbackPrint,
    CallbackPrintModelDescription,
    CallbackProgressBar,
    CallbackTimer,
)
from deuteron.callbacks.saving import CallbackLoadModel, CallbackSaveModel
from deuteron.callbacks.steering import (
    CallbackClipGradientNorm,
    CallbackEarlyStopping,
    CallbackSetWeightsValue,
)
from deuteron.callbacks.timeline import CallbackTimeline

__all__ = [
    "Callback",
    "CallbackAdaptiveLearningRate",
    "CallbackCheckGradients",
    "CallbackCheckMetric",
    "CallbackCheckNaN",
    "CallbackCheckpoint",
    "CallbackClipGradientNorm",
    "CallbackCosineDecayLearningRate",
    "CallbackDropFixedLearningRate",
    "CallbackDumpGradients",
    "CallbackDumpOutputs",
    "CallbackDumpWeights",
    "CallbackEarlyStopping",
    "CallbackLinearGrowthLearningRate",
    "CallbackLoadModel",
    "CallbackPolyLearningRate",
    "CallbackPrint",
    "CallbackPrintModelDescription",
    "CallbackProgressBar",
    "CallbackSaveModel",
    "CallbackSetLearningRate",
    "CallbackSetWeightsValue",
    "CallbackStepLearningRate",
    "CallbackTimeline",
    "CallbackTimer",
]
