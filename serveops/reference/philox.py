"""Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011)."""

import numpy as np
from numpy.typing import ArrayLike


def generate_philox(key: ArrayLike, counter_low: ArrayLike, counter_high: ArrayLike) -> np.ndarray:
    """Returns four uint32 words along a new first axis.

    `key`, `counter_low` and `counter_high` are 64 bits each, low half first.
    """
    mask = np.uint64(0xFFFFFFFF)
    word_bits = np.uint64(32)
    keys, low_counters, high_counters = np.broadcast_arrays(
        *(np.atleast_1d(value).astype(np.uint64) for value in (key, counter_low, counter_high))
    )
    x = low_counters & mask
    y = low_counters >> word_bits
    z = high_counters & mask
    w = high_counters >> word_bits
    key_low, key_high = keys & mask, keys >> word_bits
    for _ in range(10):
        x_product, z_product = x * np.uint64(0xD2511F53), z * np.uint64(0xCD9E8D57)
        x, z = z_product >> word_bits ^ y ^ key_low, x_product >> word_bits ^ w ^ key_high
        y, w = z_product & mask, x_product & mask
        key_low = key_low + np.uint64(0x9E3779B9) & mask
        key_high = key_high + np.uint64(0xBB67AE85) & mask
    return np.stack([x, y, z, w]).astype(np.uint32)
