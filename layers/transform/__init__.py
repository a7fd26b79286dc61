"""Layers that rearrange, combine or generate tensors."""
