"""Cholesky, LU and QR: a panel is factored, and then updates the rest of the matrix."""
