"""Layers that resize and augment images. As in LBANN, they pass no gradient back."""
