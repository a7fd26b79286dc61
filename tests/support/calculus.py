"""Derivatives by finite differences."""

import numpy as np


def numerical_gradient(function, arrays, step=1e-6):
    """d function(arrays) / d array, for each array of a dict."""
    gradients = {}
    for name, array in arrays.items():
        gradients[name] = np.zeros(array.shape)
        for index in np.ndindex(array.shape):
            nudge = np.zeros(array.shape)
            nudge[index] = step
            up, down = (function(arrays | {name: array + sign * nudge}) for sign in (1, -1))
            gradients[name][index] = (up - down) / (2 * step)
    return gradients
