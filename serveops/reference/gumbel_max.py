"""The noise of `sample`, which returns the kept token with the highest log-probability + noise."""

import numpy as np
from numpy.typing import ArrayLike

from serveops.reference.philox import generate_philox


def derive_row_seeds(seed: ArrayLike, requests: np.ndarray) -> np.ndarray:
    """The uint64 seed of each request under one scalar `seed`. Request 0 gets `seed` itself."""
    hash_state = requests.astype(np.uint64)
    hash_state = (hash_state ^ hash_state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    hash_state = (hash_state ^ hash_state >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(seed).astype(np.uint64) + (hash_state ^ hash_state >> 31)


def compute_gumbel_noise(seeds: np.ndarray, steps: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Gumbel noise, as float64, for `[B]` seeds and steps and `[V]` or `[B, V]` ids."""
    offset, mask = generate_philox(0, seeds, steps)[:2, :, None]
    hash_state = (ids.astype(np.uint32) + offset) * np.uint32(0x9E3779B1)
    hash_state = (hash_state ^ hash_state >> 16 ^ mask) * np.uint32(0x7FEB352D)
    uniform = ((hash_state ^ hash_state >> 15) | 1) * np.uint32(0x846CA68B) / 2**32
    return -np.log(-np.log1p(-uniform))
