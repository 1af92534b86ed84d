"""Random generators that depend on a job's identity, not on when or where it runs."""

import numpy as np

from mixdet.utils.hashing import compute_digest


def create_rng(seed: int, *keys: str | int) -> np.random.Generator:
    """Return a generator seeded by the hash of `seed` and `keys`, such as a stage and a class."""
    return np.random.default_rng(int(compute_digest([seed, *keys]), 16))
