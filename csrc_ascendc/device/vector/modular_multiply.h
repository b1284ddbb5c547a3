// Products modulo 2^32, by long multiplication, since no vector instruction may overflow.
#pragma once

#include "csrc_ascendc/device/vector/vector_ops.h"

namespace serveops::ascend {

// A 32-bit constant as high * 2^16 + low, modulo 2^32. Both parts are signed, so neither overflows
// int32 when it is multiplied by a 16-bit value.
struct SplitConstant {
  int32_t low, high;

  // Whether a product with `high` plus the carries fits int32.
  __aicore__ inline constexpr bool is_product_in_range() const {
    return high > -0x7ff0 && high < 0x7ff0;
  }
};

__aicore__ inline constexpr SplitConstant split_constant(uint32_t value) {
  return {static_cast<int16_t>(value), static_cast<int16_t>((value + 0x8000) >> 16)};
}

// Adds `upper_digit` * 2^16 to `product`.
__aicore__ inline void join_digits(const VectorOps& ops, const Int32Tensor& product,
                                   const Int32Tensor& upper_digit,
                                   const Int32Tensor& scratch_buffer) {
  ops.shift_lanes_right(scratch_buffer, product, 16);
  ops.add_lanes(upper_digit, upper_digit, scratch_buffer);
  ops.shift_lanes_left(upper_digit, upper_digit, 16);
  ops.keep_low_bits(product, product, 16);
  ops.compute_or(product, product, upper_digit);
}

// Sets `out` to `operand * factor + addend` modulo 2^32, for `operand` below 2^16.
__aicore__ inline void multiply_add_modulo(const VectorOps& ops, const Int32Tensor& out,
                                           const Int32Tensor& operand, SplitConstant factor,
                                           uint32_t addend, const Int32Tensor& upper_digit,
                                           const Int32Tensor& scratch_buffer) {
  ops.multiply_lanes(upper_digit, operand, factor.high);
  ops.add_lanes(upper_digit, upper_digit, split_constant(addend).high);
  ops.multiply_lanes(out, operand, factor.low);
  ops.add_lanes(out, out, split_constant(addend).low);
  join_digits(ops, out, upper_digit, scratch_buffer);
}

// Sets `out` to `operand * factor + addend` modulo 2^32, for any `operand`, which may be `out`.
__aicore__ inline void multiply_modulo(const VectorOps& ops, const Int32Tensor& out,
                                       const Int32Tensor& operand, SplitConstant factor,
                                       uint32_t addend, const Int32Tensor& upper_digit,
                                       const Int32Tensor& scratch_buffer) {
  ops.shift_unsigned_right(upper_digit, operand, 16);
  ops.multiply_lanes(upper_digit, upper_digit, factor.low);
  ops.keep_low_bits(upper_digit, upper_digit, 16);
  ops.keep_low_bits(out, operand, 16);
  ops.multiply_lanes(scratch_buffer, out, factor.high);
  ops.add_lanes(upper_digit, upper_digit, scratch_buffer);
  ops.multiply_lanes(out, out, factor.low);
  if (addend != 0) {
    ops.add_lanes(upper_digit, upper_digit, split_constant(addend).high);
    ops.add_lanes(out, out, split_constant(addend).low);
  }
  join_digits(ops, out, upper_digit, scratch_buffer);
}

// Returns the inverse of an odd `value` modulo 2^32. Each Newton step doubles the number of correct
// bits.
__aicore__ inline constexpr uint32_t compute_modular_inverse(uint32_t value) {
  uint32_t inverse = value;
  for (int32_t iteration = 0; iteration < 4; ++iteration) inverse *= 2 - value * inverse;
  return inverse;
}

}  // namespace serveops::ascend
