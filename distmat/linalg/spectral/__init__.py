"""Eigenvalues and singular values.

`condense` reflects a matrix to two diagonals, `tridiagonal` solves that, and `decompositions` puts
the two together. `truncated` finds only the largest singular values.
"""
