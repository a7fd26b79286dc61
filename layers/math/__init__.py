"""Products and transforms of a sample."""
