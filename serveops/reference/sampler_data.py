import numpy as np

from serveops.reference.checks import MAX_ELEMENTS, MAX_INT32, MAX_INT64, Checks
from serveops.reference.philox import generate_philox


def geometric_decay_logits(
    like: np.ndarray, batch_size: int, vocab_size: int, num_large: int, large_value: float
) -> np.ndarray:
    checks = Checks("geometric_decay_logits")
    checks.expect_in_range("batch_size", batch_size, 0, MAX_ELEMENTS)
    checks.expect_in_range("vocab_size", vocab_size, 0, MAX_ELEMENTS)
    checks.expect_in_range("num_large", num_large, 0, MAX_INT64)
    checks.expect_result_fits(batch_size, vocab_size)

    out = np.zeros((batch_size, vocab_size), np.float32)
    if out.size:
        out[:, :128] = np.ldexp(10.0, -np.arange(min(vocab_size, 128)))
        large_indices = np.arange(min(vocab_size, num_large)).astype(np.float32)
        with np.errstate(over="ignore"):
            out[:, : len(large_indices)] = np.float32(large_value) + large_indices / np.float32(10)
    return out


def populate_indices(like: np.ndarray, batch_size: int, size: int) -> np.ndarray:
    checks = Checks("populate_indices")
    checks.expect_in_range("batch_size", batch_size, 0, MAX_ELEMENTS)
    checks.expect_in_range("size", size, 0, MAX_INT32)
    checks.expect_result_fits(batch_size, size)

    out = np.empty((batch_size, size), np.int32)
    if out.size:
        out[:] = np.arange(size, dtype=np.int32)
    return out


def _hash_half(half: np.ndarray, key: np.ndarray) -> np.ndarray:
    keyed_bits = half * np.uint32(0x7FEB352D) + key
    mixed_bits: np.ndarray = (keyed_bits ^ keyed_bits >> 15) * np.uint32(0x846CA68B) >> 16
    return mixed_bits


def _encrypt_values(values: np.ndarray, keys: np.ndarray, column_count: int) -> np.ndarray:
    """Passes uint32 `values` once through the Feistel network of csrc_common/math/permutation.h."""
    bit_count = max((column_count - 1).bit_length(), 1)
    low_bits = (bit_count + 1) // 2
    high_modulus, low_modulus = np.uint32(-(-column_count >> low_bits)), np.uint32(1 << low_bits)
    high_half, low_half = values // low_modulus, values % low_modulus
    x, y, z, w = keys
    for _ in range(min(max(-(-64 // bit_count), 4), 24)):
        high_half = (high_half + (_hash_half(low_half, x) * high_modulus >> 16)) % high_modulus
        low_half = (low_half + (_hash_half(high_half, y) >> (16 - low_bits))) % low_modulus
        x, y, z, w = z, w, x + np.uint32(0x9E3779B9), y + np.uint32(0xBB67AE85)
    encrypted_values: np.ndarray = high_half * low_modulus + low_half
    return encrypted_values


def shuffle_rows(
    values: np.ndarray, seed_tensor: np.ndarray | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    checks = Checks("shuffle_rows")
    checks.expect_rank("values", values, 2, 2, "[B, V]")
    if seed_tensor is not None:
        if checks.read_ints("seed", seed_tensor).size != 1:
            checks.reject_shape("seed", seed_tensor, "one element")
        seed = seed_tensor.item()
    batch_size, column_count = values.shape
    if column_count > MAX_INT32:
        checks.reject_shape("values", values, "fewer than 2^31 columns")
    checks.expect_result_fits(batch_size, column_count)
    if values.size == 0:
        return values.copy(), np.empty(values.shape, np.int32)

    keys = generate_philox(np.int64(seed), np.arange(batch_size), column_count)
    indices = _encrypt_values(
        np.arange(column_count, dtype=np.uint32), keys[..., None], column_count
    )
    while (out_of_range := (indices >= column_count).nonzero())[0].size:
        indices[out_of_range] = _encrypt_values(
            indices[out_of_range], keys[:, out_of_range[0]], column_count
        )
    return np.take_along_axis(values, indices, axis=1), indices.astype(np.int32)
