"""Products, transforms and statistics of a sample."""
