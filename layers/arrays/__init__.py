"""Layers as arrays: `arithmetic`, the `shapes` that it checks, and the `names` that it shares."""
