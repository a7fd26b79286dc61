"""Writing IDX files."""

import gzip
import struct

import numpy as np


def idx_bytes(array, code=0x08):
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_bars(folder, zipped=False, side=6):
    """Images whose class is the row that is bright."""
    rng = np.random.default_rng(0)
    for part, count in (("train", 300), ("t10k", 40)):
        labels = rng.integers(4, size=count).astype(np.uint8)
        images = rng.integers(60, size=(count, side, side)).astype(np.uint8)
        images[np.arange(count), labels] += 190
        for name, array in (
            (f"{part}-images-idx3-ubyte", images),
            (f"{part}-labels-idx1-ubyte", labels),
        ):
            content = gzip.compress(idx_bytes(array)) if zipped else idx_bytes(array)
            (folder / (name + ".gz" * zipped)).write_bytes(content)
    return folder
