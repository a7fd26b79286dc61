"""Layers that give one number for each sample."""
