"""Keeping tensors with their channels last, from one convolution to the next.

Layers see a mini-batch in C order, and a backend that wants the channels last copies to and fro.
But entry-wise kernels and reductions take any strides. So a temporary that only they touch can
be stored with its channels last too, which turns those transposes into copies that are elided.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnlib.maps import map_kernel, reduce_kernel
from dnnlib.placeholder import Buffer, Placeholder
from dnnlib.recording.passes import is_copy
from dnnlib.recording.tape import Call


class _Sample(NamedTuple):
    """A buffer is a run of samples, each of this many channels of this many positions."""

    channels: int
    positions: int


def move_channels_last(calls: Sequence[Call], keep: Iterable[Placeholder]) -> list[Call]:
    if not (seeds := list(_transposed(calls))):
        return list(calls)
    users: dict[Buffer, list[Call]] = defaultdict(list)
    for call in calls:
        for array in call.arrays():
            users[array.buffer].append(call)
    tried, moved = {array.buffer for array in keep}, dict[Buffer, _Sample]()
    for buffer, sample in seeds:
        pending = [buffer]  # and from there on to whatever is computed entry by entry with it
        while pending:
            if (buffer := pending.pop()) in tried:
                continue
            tried.add(buffer)
            if all(_allows(call, buffer, sample, moved) for call in users[buffer]):
                moved[buffer] = sample
                pending += (other for call in users[buffer] for other in _in_step(call, buffer))
    return [_rewritten(call, moved) for call in calls]


def _transposed(calls: Sequence[Call]) -> Iterator[tuple[Buffer, _Sample]]:
    """The buffers in C order that are copied to or from one with its channels last."""
    for pair in (call.arrays() for call in calls if is_copy(call)):
        for plain, other in (pair, pair[::-1]):
            if plain.ndim > 2 and plain.shape == other.shape and plain.flags.c_contiguous:
                sample = _Sample(plain.shape[1], math.prod(plain.shape[2:]))
                last = other.transpose(0, *range(2, other.ndim), 1)
                if min(sample) > 1 and last.flags.c_contiguous:
                    yield plain.buffer, sample


def _steps(array: Placeholder) -> tuple[tuple[int, int], ...]:
    """The extent of each axis, with its stride in entries."""
    axes = zip(array.shape, array.strides, strict=True)
    return tuple((n, stride // array.dtype.itemsize if n > 1 else 0) for n, stride in axes)


def _in_step(call: Call, buffer: Buffer) -> list[Buffer]:
    own = next(_steps(array) for array in call.arrays() if array.buffer is buffer)
    return [array.buffer for array in call.arrays() if _steps(array) == own]


def _allows(call: Call, buffer: Buffer, sample: _Sample, moved: dict[Buffer, _Sample]) -> bool:
    """Whether the call takes any strides, and walks all moved arrays alike."""
    if call.kernel not in (map_kernel, reduce_kernel):
        return False
    arrays = [a for a in call.arrays() if a.buffer is buffer or a.buffer in moved]
    return (
        all(a.is_whole_temporary and a.shape == _shape(call) for a in arrays)
        and len({(_steps(a), moved.get(a.buffer, sample)) for a in arrays}) == 1
        and all(step > 0 or n == 1 for n, step in _steps(arrays[0]))
        and all(math.prod(_split(n, step, sample)) == n for n, step in _steps(arrays[0]))
    )


def _shape(call: Call) -> tuple[int, ...]:
    shape: tuple[int, ...] = call.arguments.get("shape") or call.written()[0].shape
    return shape


def _split(extent: int, step: int, sample: _Sample) -> list[int]:
    """An axis as several, each within samples, channels or positions. [0] if that fails."""
    cuts = [step, extent * step]
    cuts[1:1] = [cut for cut in (sample.positions, math.prod(sample)) if step < cut < extent * step]
    pairs = list(itertools.pairwise(cuts))[::-1] if extent > 1 else []
    return [0] if any(high % low for low, high in pairs) else [high // low for low, high in pairs]


def _rewritten(call: Call, moved: dict[Buffer, _Sample]) -> Call:
    """Its axes become (samples, channels, positions) in that order, so that neighbours can fuse."""
    model = next((array for array in call.arrays() if array.buffer in moved), None)
    if model is None:
        return call
    sample = moved[model.buffer]
    splits = [_split(n, step, sample) for n, step in _steps(model)]
    fine = model.reshape([n for split in splits for n in split])
    order = sorted(range(fine.ndim), key=lambda axis: -fine.strides[axis])

    def convert(array: Placeholder) -> Placeholder:
        if not array.ndim:
            return array
        axes = zip((1,) * (model.ndim - array.ndim) + array.shape, splits, strict=True)
        array = array.reshape([min(n, part) for n, split in axes for part in split]).transpose(
            order
        )
        if array.buffer not in moved:
            return array
        strides = (_stride(step, sample) * array.dtype.itemsize for _, step in _steps(array))
        return replace(array, strides=tuple(strides))

    call = call.with_arrays(convert)
    if call.kernel is reduce_kernel:
        call.arguments["shape"] = fine.transpose(order).shape
    return call


def _stride(step: int, sample: _Sample) -> int:
    if step < sample.positions:
        return step * sample.channels
    return step // sample.positions if step < math.prod(sample) else step
