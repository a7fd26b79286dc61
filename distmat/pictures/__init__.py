"""Pictures of who holds what. They use layouts and shapes only, so drawing never communicates.

`ownership` finds the ranks behind each entry, and `figure` captions them. `vector` and `terminal`
draw a figure, in the colours of `palette`.
"""

from distmat.pictures.terminal import text
from distmat.pictures.vector import svg

__all__ = ["svg", "text"]
