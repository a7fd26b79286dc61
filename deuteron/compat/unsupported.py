"""LBANN's classes that Deuteron lacks. Naming one is harmless, and calling it says what to do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

_REMEDIES = {
    "External": "write the layer in Python, as a subclass of Layer",
    "UniformHash": "use Uniform for random numbers",
    "CategoricalRandom DiscreteRandom": "LBANN deprecates it too; build it from Uniform",
    "Cross_Grid_Sum Cross_Grid_Sum_Slice": "there are no sub-grids; use a data_layout instead",
    """LTFB RandomPairwiseExchange TruncationSelectionExchange RegularizedEvolution
    MetaLearningStrategy MutationStrategy CallbackLTFB CallbackPerturbAdam CallbackPerturbDropout
    CallbackPerturbLearningRate CallbackPerturbWeights""": "a run trains one model",
    "KFAC": "use one of the optimizers",
    "TrainingAlgorithm BatchedIterativeOptimizer": "leave training_algo out, and set epochs",
    "ExecutableMetric": "use a PythonMetric",
    """CallbackAlternateUpdates CallbackCheckDataset CallbackCheckInit CallbackCheckSmall
    CallbackComputeModelSize CallbackConfusionMatrix CallbackDumpErrorSignals
    CallbackDumpMBIndices CallbackDumpModelGraph CallbackEvaluateProgress CallbackExportOnnx
    CallbackMixup CallbackOptimizerwiseAdaptiveLearningRate CallbackReplaceWeights
    CallbackSaveImages CallbackSaveTopKModels CallbackStepMinibatch CallbackMinibatchSchedule
    CallbackSummarizeImages""": "write it as a subclass of Callback",
}
REMEDIES = {name: remedy for names, remedy in _REMEDIES.items() for name in names.split()}


def refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is not supported: {REMEDIES[name]}")

    return refuse
