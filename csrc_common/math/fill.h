// Encodes a `fill` scalar in a dtype that represents it exactly.
#pragma once

#include <cmath>
#include <cstring>
#include <optional>

#include "csrc_common/core/argument.h"

namespace serveops {

// A long double holds every int64, uint64 and double on x86-64 and on aarch64.
struct Number {
  long double real = 0, imag = 0;
};

// One element repeated over 16 bytes.
struct alignas(16) Fill {
  uint64_t low = 0, high = 0;
};

struct FloatFormat {
  int exponent_bits, mantissa_bits, bias;
  enum Specials { kIeee, kNanOnly, kNanForNegativeZero } specials = kIeee;
  bool is_signed = true;
};

inline std::optional<uint64_t> encode_float(long double value, const FloatFormat& format) {
  const auto [exponent_bits, mantissa_bits, bias, specials, is_signed] = format;
  if (!is_signed && value < 0) return {};
  const uint64_t sign_bit = uint64_t{1} << (exponent_bits + mantissa_bits);
  const uint64_t infinity_bits = sign_bit - (uint64_t{1} << mantissa_bits);
  const uint64_t sign = is_signed && std::signbit(value) ? sign_bit : 0;
  const bool is_ieee = specials == FloatFormat::kIeee,
             has_single_nan = specials == FloatFormat::kNanOnly;
  if (std::isnan(value)) {
    return is_ieee ? infinity_bits | uint64_t{1} << (mantissa_bits - 1) : sign_bit - has_single_nan;
  }
  if (std::isinf(value)) return is_ieee ? std::optional(sign | infinity_bits) : std::nullopt;
  if (value == 0) return is_ieee || has_single_nan ? sign : 0;

  const int exponent = max_int64(std::ilogb(value), 1 - bias);
  const long double mantissa = std::ldexp(std::fabs(value), mantissa_bits - exponent);
  if (mantissa != std::floor(mantissa) || exponent + bias >= 1 << exponent_bits) return {};
  // The mantissa's leading one, absent in a subnormal, carries into the exponent.
  const uint64_t bits = (static_cast<uint64_t>(exponent + bias - 1) << mantissa_bits) +
                        static_cast<uint64_t>(mantissa);
  return bits < (is_ieee ? infinity_bits : sign_bit - has_single_nan) ? std::optional(sign | bits)
                                                                      : std::nullopt;
}

inline std::optional<uint64_t> encode_integer(long double value, int bit_count, bool is_signed) {
  const long double limit = std::ldexp(1.0L, bit_count - is_signed);
  if (!(value == std::floor(value) && value < limit && value >= (is_signed ? -limit : 0)))
    return {};
  return value < 0 ? static_cast<int64_t>(value) : static_cast<uint64_t>(value);
}

// float8_e8m0fnu has no zero, but the default fill of 0 must give zero bits.
inline std::optional<uint64_t> encode_power_of_two(long double value) {
  if (std::isnan(value)) return 255;
  if (value == 0) return 0;
  const int exponent = clamp(std::ilogb(value), -127, 127);
  return value == std::ldexp(1.0L, exponent) ? std::optional(exponent + 127) : std::nullopt;
}

// For a complex `dtype`, returns the bits of the real or the imaginary component.
inline std::optional<uint64_t> encode_scalar(long double value, DType dtype, int component_bytes) {
  switch (dtype) {
    case DType::kBool:
      return encode_integer(value, 1, false);
    case DType::kFloat16:
    case DType::kComplex32:
      return encode_float(value, {5, 10, 15});
    case DType::kBFloat16:
    case DType::kBComplex32:
      return encode_float(value, {8, 7, 127});
    case DType::kFloat32:
    case DType::kComplex64:
      return encode_float(value, {8, 23, 127});
    case DType::kFloat64:
    case DType::kComplex128:
      return encode_float(value, {11, 52, 1023});
    case DType::kFloat8E4M3FN:
      return encode_float(value, {4, 3, 7, FloatFormat::kNanOnly});
    case DType::kFloat8E4M3FNUZ:
      return encode_float(value, {4, 3, 8, FloatFormat::kNanForNegativeZero});
    case DType::kFloat8E5M2:
      return encode_float(value, {5, 2, 15});
    case DType::kFloat8E5M2FNUZ:
      return encode_float(value, {5, 2, 16, FloatFormat::kNanForNegativeZero});
    case DType::kFloat8E5M3FNU:
      return encode_float(value, {5, 3, 15, FloatFormat::kNanOnly, /*is_signed=*/false});
    case DType::kFloat8E8M0FNU:
      return encode_power_of_two(value);
    case DType::kOpaque:
      return encode_integer(value, 0, false);
    default:
      return encode_integer(value, 8 * component_bytes, dtype <= DType::kInt64);
  }
}

inline Fill encode_fill(const Argument& tensor, const Number& number) {
  Fill fill;
  if (number.real == 0 && number.imag == 0 && !std::signbit(number.real)) return fill;
  const bool is_complex_dtype = is_complex(tensor.dtype);
  const int component_bytes = tensor.item_bytes >> is_complex_dtype;
  const auto real_bits = encode_scalar(number.real, tensor.dtype, component_bytes);
  const auto imag_bits =
      is_complex_dtype ? encode_scalar(number.imag, tensor.dtype, component_bytes) : real_bits;
  if (!real_bits || !imag_bits || (!is_complex_dtype && number.imag != 0)) {
    char text[80];
    snprintf(text, sizeof text, number.imag == 0 ? "%.20Lg" : "%.20Lg%+.20Lgj", number.real,
             number.imag);
    if (tensor.dtype == DType::kOpaque) {
      reject_argument(Error::kValue, tensor.op, "fill must be 0 for ", get_name(tensor.dtype),
                      ", got ", text, "; view the tensor as integers to fill it with other bits");
    }
    reject_argument(Error::kValue, tensor.op, "fill must be a value that ", get_name(tensor.dtype),
                    " holds exactly, got ", text);
  }
  for (int component = 0; component * component_bytes < 16; ++component) {
    memcpy(reinterpret_cast<char*>(&fill) + component * component_bytes,
           component % 2 ? &*imag_bits : &*real_bits, component_bytes);
  }
  return fill;
}

}  // namespace serveops
