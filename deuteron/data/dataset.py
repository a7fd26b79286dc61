"""Data that is read a sample at a time, by an object of the user's (`lbann.util.data`)."""

from __future__ import annotations

import abc
import contextlib
import inspect
import os
from pathlib import Path
from typing import Any

from deuteron.files import replacing


class Sample:
    """The arrays of one sample. Only those that are given become attributes."""

    def __init__(self, sample: Any = None, label: Any = None, response: Any = None) -> None:
        given = {"sample": sample, "label": label, "response": response}
        vars(self).update({name: value for name, value in given.items() if value is not None})


class SampleDims(Sample):
    """The dims of each of a Sample's arrays. A length stands for one axis."""


class Dataset(abc.ABC):
    """Every rank has a copy, and asks it for its own samples only."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    @abc.abstractmethod
    def get_sample_dims(self) -> SampleDims: ...


class DistConvDataset(Dataset):
    """One that can give slab `rank` of `num_io_partitions`, along the first spatial axis.

    It is asked for that where an Input layer is split so, and else for whole samples.
    """

    rank = 0
    num_io_partitions = 1


def construct_python_dataset_reader(
    dataset: Dataset,
    dataset_path: str | Path | None = None,
    role: str = "train",
    shuffle: bool = True,
    fraction_of_data_to_use: float = 1.0,
    validation_fraction: float = 0.0,
    load_module: bool = True,
    prefetch_factor: int = 1,
) -> Any:
    """Pickle the dataset, by default to `<role>_dataset.pkl`, and return its reader message."""
    import cloudpickle

    from deuteron.data.reader_pb2 import Reader

    path, folder = Path(dataset_path or f"{role}_dataset.pkl").absolute(), ""
    with replacing(path) as draft:
        draft.write_bytes(cloudpickle.dumps(dataset))
    with contextlib.suppress(TypeError, OSError):  # a notebook's class travels in the pickle
        folder = os.path.dirname(inspect.getabsfile(type(dataset))) if load_module else ""
    return Reader(
        name="python_dataset",
        role=role,
        shuffle=shuffle,
        fraction_of_data_to_use=fraction_of_data_to_use,
        validation_fraction=validation_fraction,
        python_dataset={
            "dataset_path": str(path),
            "module_dir": folder,
            "prefetch_factor": prefetch_factor,
        },
    )
