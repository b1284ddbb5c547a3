"""Compares the kernels' integer emulation of float arithmetic with NumPy."""

import ctypes

import numpy as np
import pytest

GENERATOR = np.random.default_rng(0)


class FloatFormat(ctypes.Structure):
    _fields_ = (("bits", ctypes.c_int32), ("fraction_bits", ctypes.c_int32))


def get_address(array):
    return array.ctypes.data_as(ctypes.c_void_p)


@pytest.mark.parametrize(
    ("source_dtype", "target_dtype"), [("f2", "f4"), ("f4", "f2"), ("f8", "f4")]
)
@np.errstate(all="ignore")
def test_convert_bits_matches_ieee_rounding(native_library, source_dtype, target_dtype):
    narrow_dtype = min(source_dtype, target_dtype)
    representable_values = np.frombuffer(GENERATOR.bytes(400_000), narrow_dtype).astype(np.float64)
    ties = (representable_values + np.nextafter(representable_values.astype(narrow_dtype), 0)) / 2
    values = np.concatenate(
        [
            representable_values,
            ties,
            ties * (1 + 2e-7),
            representable_values * 3,
            representable_values / 3,
            [0, np.inf],
        ]
    )
    values = values.astype(source_dtype)
    bits = values.view(f"u{values.itemsize}").astype(np.uint64)
    formats = [
        FloatFormat(np.finfo(dtype).bits, np.finfo(dtype).nmant)
        for dtype in (source_dtype, target_dtype)
    ]
    native_library.convert_floats(get_address(bits), len(bits), *formats)
    np.testing.assert_array_equal(
        bits.astype(f"u{target_dtype[1]}").view(target_dtype), values.astype(target_dtype)
    )


def test_min_p_threshold_matches_float64_to_29_bits(native_library):
    max_logits, temperature, min_p = np.float32(
        [
            GENERATOR.normal(0, 9, 9999),
            2 ** GENERATOR.uniform(-9, 3, 9999),
            GENERATOR.random(9999) ** 5,
        ]
    )
    min_p[:3] = 1, 0.5, 1e-45
    threshold, gap = max_logits.copy(), temperature * np.log(min_p.astype(np.float64))
    native_library.compute_thresholds(
        get_address(threshold), get_address(temperature), get_address(min_p), len(threshold)
    )
    tolerance = temperature * 2.0**-29 - gap * 2.0**-32
    assert threshold[0] == max_logits[0]
    assert np.all(threshold >= max_logits + gap - tolerance)
    assert np.all(np.nextafter(threshold, -np.inf) < max_logits + gap + tolerance)


def test_model_injects_up_to_four_ulps_of_error(native_library, npu):
    exact_values = np.float32(GENERATOR.uniform(1, 2, 999))
    perturbed_values = exact_values.copy()
    native_library.add_ulp_errors(get_address(perturbed_values), len(perturbed_values))
    assert set(perturbed_values.view(np.int32) - exact_values.view(np.int32)) == set(range(-4, 5))
    assert npu.exp_ln_ulps == 8 * 4, "exp_ln_ulps must be 8 times the injected error of 4 ulps"
