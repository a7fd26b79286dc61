"""What cuDNN's calls compute, in NumPy and float64, for both of its stand-ins."""

import numpy as np


def softmax(x, axes, algorithm):
    with np.errstate(all="ignore"):
        shifted = x.astype(float) - (x.max(axes, keepdims=True) if algorithm else 0)
        logs = shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))
        return logs if algorithm == 2 else np.exp(logs)


def softmax_gradient(y, dy, axes, algorithm):
    if algorithm == 2:
        return dy - np.exp(y) * dy.sum(axes, keepdims=True)
    return y * (dy - (y * dy).sum(axes, keepdims=True))


def taps(x, y, size, padding, stride, dilation, border=0.0):
    """A padded copy of x, its part that is x, and for each tap the view that is paired with y."""
    assert len(size) == x.ndim - 2 > 1
    axes = list(zip(x.shape[2:], y.shape[2:], size, padding, stride, dilation, strict=True))
    assert all(m == (n + 2 * p - d * (k - 1) - 1) // s + 1 and p >= 0 for n, m, k, p, s, d in axes)
    padded = np.pad(
        x.astype(float), [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=border
    )
    inner = padded[(..., *(slice(p, p + n) for n, _, _, p, _, _ in axes))]

    def view(tap):
        reach = (
            slice(t * d, t * d + (m - 1) * s + 1, s)
            for t, (_, m, _, _, s, d) in zip(tap, axes, strict=True)
        )
        return padded[(..., *reach)]

    return inner, {tap: view(tap) for tap in np.ndindex(*size)}


def convolution(way, x, w, y, padding, stride, dilation, groups):
    """Writes y going "Forward", x for "BackwardData" and w for "BackwardFilter"."""

    def grouped(array):
        return array.reshape(len(array), groups, array.shape[1] // groups, -1)

    inner, views = taps(
        np.zeros(x.shape) if way == "BackwardData" else x, y, w.shape[2:], padding, stride, dilation
    )
    total = 0
    for tap, view in views.items():
        filters = w[(..., *tap)].reshape(groups, -1, w.shape[1])
        if way == "Forward":
            total += np.einsum("gkc,ngcp->ngkp", filters, grouped(view))
        elif way == "BackwardData":
            view += np.einsum("gkc,ngkp->ngcp", filters, grouped(y)).reshape(view.shape)
        else:
            w[(..., *tap)] = np.einsum("ngkp,ngcp->gkc", grouped(y), grouped(view)).reshape(
                w.shape[:2]
            )
    if way == "Forward":
        y[...] = total.reshape(y.shape)
    elif way == "BackwardData":
        x[...] = inner


def pooling(x, y, dy, size, padding, stride, mode):
    """The output, or with dy the gradient. That of a maximum needs the true y."""
    window = size, padding, stride, [1] * len(size)
    values = np.array(list(taps(x, y, *window, -np.inf if mode == 3 else 0)[1].values()))
    count = sum(taps(np.ones(x.shape), y, *window, {3: 1, 1: 1, 2: 0}[mode])[1].values())
    if dy is None:
        return values.max(axis=0) if mode == 3 else values.sum(axis=0) / count
    dx, views = taps(np.zeros(x.shape), y, *window)
    for k, view in enumerate(views.values()):
        view += dy * ((values == y).argmax(axis=0) == k) if mode == 3 else dy / count
    return dx
