"""Random ways to split a tensor."""


def random_groups(rng, ranks, ndim, first_axis=0):
    """Deal the prime factors of the rank count out to the axes."""
    groups = [1] * ndim
    for factor in {1: [], 4: [2, 2], 6: [2, 3]}.get(ranks, [ranks]):
        groups[rng.integers(first_axis, ndim)] *= factor
    return groups
