"""Convolution and pooling from NumPy's sliding windows, in float64."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def _windows(x, size, stride, before, after, dilation, padding):
    """(samples, channels, *outputs, taps)."""
    count = x.ndim - 2
    after = before if after is None else after
    size, stride, before, after, dilation = (
        np.broadcast_to(v, count) for v in (size, stride, before, after, dilation)
    )
    pads = [(0, 0), (0, 0), *zip(before, after, strict=True)]
    x = np.pad(x.astype(np.float64), pads, constant_values=padding)
    views = sliding_window_view(x, dilation * (size - 1) + 1, tuple(range(2, x.ndim)))
    views = views[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]
    return views.reshape(*views.shape[: x.ndim], -1)


def convolve(x, w, stride=1, padding=0, dilation=1, after=None):
    views, groups = (
        _windows(x, w.shape[2:], stride, padding, after, dilation, 0),
        x.shape[1] // w.shape[1],
    )
    grouped = views.reshape(len(x), groups, w.shape[1], -1, views.shape[-1])
    filters = w.reshape(groups, len(w) // groups, w.shape[1], -1)
    y = np.einsum("ngcot,gkct->ngko", grouped, filters, optimize=True)
    return y.reshape(len(x), len(w), *views.shape[2:-1])


def deconvolve(x, w, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    """Each input entry adds a copy of its filters to the output."""
    size, extents = np.array(w.shape[2:]), np.array(x.shape[2:])
    stride, dilation = np.asarray(stride), np.asarray(dilation)
    full = (extents - 1) * stride + (size - 1) * dilation + 1 + output_padding
    y = np.zeros((len(x), groups * w.shape[1], *full))
    for place in np.ndindex(*extents):
        for tap in np.ndindex(*size):
            entries = x[(..., *place)].reshape(len(x), groups, -1)
            filters = w[(..., *tap)].reshape(groups, -1, w.shape[1])
            term = np.einsum("ngc,gck->ngk", entries, filters).reshape(len(x), -1)
            y[(..., *(place * stride + tap * dilation))] += term
    return y[(..., *map(slice, np.broadcast_to(padding, len(full)), full - padding))]


def pool(x, mode, size, stride, padding=0, after=None):
    views = _windows(x, size, stride, padding, after, 1, 0 if mode == "average" else np.nan)
    return (np.nanmax if mode == "max" else np.nanmean)(views, axis=-1)
