"""Data: `split` serves mini-batches, in the order `shuffle` gives; the rest read files."""
