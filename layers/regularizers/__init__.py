"""Dropout and normalization."""
