"""Layers that bring data into the graph."""
