// The vector unit's instructions, in their count forms. The vendor does not define integer overflow
// or a lossy cast, so both are violations.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "floats.h"

namespace model {

template <class T>
constexpr bool kArithmetic = kOneOf<T, int16_t, int32_t, float>;

template <class T>
constexpr bool kShiftable = kOneOf<T, int16_t, uint16_t, int32_t, uint32_t>;

template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, T>;

inline void require_disjoint_spans(const Span& dst, uint64_t dst_bytes, const Span& src,
                                   uint64_t src_bytes) {
  require_rule(dst.buffer != src.buffer || dst.offset + dst_bytes <= src.offset ||
                   src.offset + src_bytes <= dst.offset,
               "require_disjoint_spans: dst and src must not overlap, got {} bytes at {} "
               "and {} bytes at {}",
               dst_bytes, dst.offset, src_bytes, src.offset);
}

template <class D, class S>
const uint8_t* read_operand(const AscendC::LocalTensor<D>& dst, const AscendC::LocalTensor<S>& src,
                            uint64_t element_count) {
  const uint8_t* data =
      read_local_memory(require_block_alignment(src.span), 0, element_count * sizeof(S));
  if (sizeof(D) != sizeof(S) || dst.span.offset != src.span.offset)
    require_disjoint_spans(dst.span, element_count * sizeof(D), src.span,
                           element_count * sizeof(S));
  return data;
}

// Writes `compute_element(i)` for each i below `element_count`.
template <class T, class Element>
void write_elements(const AscendC::LocalTensor<T>& dst, uint64_t element_count,
                    Element compute_element) {
  uint8_t* out =
      write_local_memory(require_block_alignment(dst.span), 0, element_count * sizeof(T));
  int64_t unrepresentable_value = 0;  // 0 is representable in every T.
  for (uint64_t i = 0; i < element_count; ++i) {
    const auto value = compute_element(i);
    if constexpr (std::is_integral_v<T>) {
      if (static_cast<T>(value) != value) unrepresentable_value = value;
    }
    store_element(out, i, static_cast<T>(value));
  }
  require_rule(unrepresentable_value == 0,
               "write_elements: each integer result must be representable in T, got {}",
               unrepresentable_value);
}

// Issues a SetFlag and its WaitFlag, as an AscendC function does internally.
inline void order_pipes(Pipe source_pipe, Pipe target_pipe) {
  const int event_id = find_free_event(source_pipe, target_pipe);
  set_flag(source_pipe, target_pipe, event_id);
  wait_flag(source_pipe, target_pipe, event_id);
}

template <class D, class S, class Op>
void apply_unary_op(const AscendC::LocalTensor<D>& dst, const AscendC::LocalTensor<S>& src,
                    int64_t element_count, Op op, const Cycles& rate = kUnaryRate) {
  start_vector_instruction(element_count, std::max(sizeof(D), sizeof(S)), rate);
  const uint8_t* src_data = read_operand(dst, src, element_count);
  write_elements(dst, element_count,
                 [=](uint64_t i) { return op(Wide<S>(load_element<S>(src_data, i))); });
}

template <class T, class Op>
void apply_binary_op(const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<T>& src0,
                     const AscendC::LocalTensor<T>& src1, int64_t element_count, Op op) {
  start_vector_instruction(element_count, sizeof(T), kBinaryRate);
  const uint8_t *src0_data = read_operand(dst, src0, element_count),
                *src1_data = read_operand(dst, src1, element_count);
  write_elements(dst, element_count, [=](uint64_t i) {
    return op(Wide<T>(load_element<T>(src0_data, i)), Wide<T>(load_element<T>(src1_data, i)));
  });
}

}  // namespace model

namespace AscendC {

#define MODEL_BINARY(Name, kIsSupported, type_names, expression)                               \
  template <class T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, \
            const int32_t& count) {                                                            \
    static_assert(kIsSupported, #Name ": T must be " type_names);                              \
    model::apply_binary_op(dst, src0, src1, count, [](auto a, auto b) { return expression; }); \
  }

#define MODEL_ARITHMETIC(Name, expression)                                                \
  MODEL_BINARY(Name, model::kArithmetic<T>, "int16_t, int32_t or float", expression)      \
  template <class T>                                                                      \
  void Name##s(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar,     \
               const int32_t& count) {                                                    \
    static_assert(model::kArithmetic<T>, #Name "s: T must be int16_t, int32_t or float"); \
    model::apply_unary_op(dst, src, count,                                                \
                          [b = model::Wide<T>(scalar)](auto a) { return expression; });   \
  }

MODEL_ARITHMETIC(Add, a + b)
MODEL_ARITHMETIC(Mul, a* b)
MODEL_ARITHMETIC(Min, a < b ? a : b)
MODEL_ARITHMETIC(Max, a < b ? b : a)
MODEL_BINARY(Sub, model::kArithmetic<T>, "int16_t, int32_t or float", a - b)
MODEL_BINARY(And, (model::kOneOf<T, int16_t, uint16_t>), "int16_t or uint16_t", a& b)
MODEL_BINARY(Or, (model::kOneOf<T, int16_t, uint16_t>), "int16_t or uint16_t", a | b)

#undef MODEL_ARITHMETIC
#undef MODEL_BINARY

template <class T>
void Exp(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count) {
  static_assert(model::kOneOf<T, float>, "Exp: T must be float");
  model::apply_unary_op(
      dst, src, count, [](float value) { return model::add_ulp_error(std::exp(value), value); },
      model::kTranscendentalRate);
}

template <class T>
void Ln(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count) {
  static_assert(model::kOneOf<T, float>, "Ln: T must be float");
  model::apply_unary_op(
      dst, src, count,
      [scale = model::get_ln_scale()](float value) {
        return model::add_ulp_error(scale * std::log(value), value);
      },
      model::kTranscendentalRate);
}

template <class T>
void ShiftRight(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& bit_count,
                const int32_t& count) {
  static_assert(model::kShiftable<T>,
                "ShiftRight: T must be int16_t, uint16_t, int32_t or uint32_t");
  model::require_rule(uint64_t(bit_count) <= 8 * sizeof(T),
                      "ShiftRight: bit_count must be in [0, {}], got {}", 8 * sizeof(T), bit_count);
  model::apply_unary_op(dst, src, count,
                        [shift = bit_count](int64_t value) { return value >> shift; });
}

// A signed left shift preserves the sign bit on this hardware, so T must be unsigned.
template <class T>
void ShiftLeft(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& bit_count,
               const int32_t& count) {
  static_assert(model::kOneOf<T, uint16_t, uint32_t>, "ShiftLeft: T must be uint16_t or uint32_t");
  model::require_rule(bit_count <= 8 * sizeof(T), "ShiftLeft: bit_count must be at most {}, got {}",
                      8 * sizeof(T), bit_count);
  model::apply_unary_op(dst, src, count,
                        [shift = bit_count](uint64_t value) { return T(value << shift); });
}

template <class T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, const int32_t& count) {
  static_assert(model::kShiftable<T> || model::kOneOf<T, float>,
                "Duplicate: T must be int16_t, uint16_t, int32_t, uint32_t or float");
  model::start_vector_instruction(count, sizeof(T), model::kUnaryRate);
  model::write_elements(dst, count, [value = scalar](uint64_t) { return value; });
}

template <class T>
void CreateVecIndex(LocalTensor<T> dst, const T& first_value, uint32_t count) {
  static_assert(model::kArithmetic<T>, "CreateVecIndex: T must be int16_t, int32_t or float");
  // The vendor's version writes its first block with the scalar unit, and then extends it.
  model::start_scalar_instruction(8 * model::kScalarStoreCycles);
  model::write_local_memory(dst.span, 0, std::min<uint64_t>(count * sizeof(T), model::kBlockBytes));
  model::order_pipes(model::kScalar, model::kVector);
  model::start_vector_instruction(count, sizeof(T), model::kUnaryRate);
  model::write_elements(dst, count, [&](int64_t i) { return first_value + model::Wide<T>(i); });
}

enum class RoundMode { CAST_NONE, CAST_RINT };

template <class D, class S>
void Cast(const LocalTensor<D>& dst, const LocalTensor<S>& src, const RoundMode& mode,
          uint32_t count) {
  using model::kOneOf;
  static_assert((kOneOf<S, int32_t> && kOneOf<D, int64_t, float>) ||
                    (kOneOf<S, int64_t> && kOneOf<D, int32_t>) ||
                    (kOneOf<S, int16_t, half, bfloat16_t> && kOneOf<D, float>) ||
                    (kOneOf<S, float> && kOneOf<D, int32_t>) ||
                    (kOneOf<S, float, uint8_t> && kOneOf<D, half>) ||
                    (kOneOf<S, half> && kOneOf<D, uint8_t, int32_t>),
                "Cast: S -> D must be int32_t -> int64_t or float; int64_t -> int32_t; int16_t, "
                "half or bfloat16_t -> float; float -> int32_t; float or uint8_t -> half; or half "
                "-> uint8_t or int32_t");
  const bool is_rounding = mode != RoundMode::CAST_NONE;
  constexpr bool kMustRound = kOneOf<S, half, float> && kOneOf<D, int32_t>;
  constexpr bool kNeverRounds = kOneOf<D, float> ? !kOneOf<S, int32_t> : std::is_integral_v<S>;
  model::require_rule(is_rounding ? !kNeverRounds : !kMustRound,
                      "Cast: mode must be CAST_RINT from half or float to int32_t, and CAST_NONE "
                      "from a 16-bit type to float or from an integer to a type other than float, "
                      "got RoundMode {}",
                      int(mode));
  model::apply_unary_op(dst, src, count, [is_rounding](auto value) {
    if constexpr (kOneOf<D, half>) {
      return model::convert_to_half(value);
    } else if constexpr (kOneOf<S, half, bfloat16_t> && kOneOf<D, float>) {
      return model::convert_to_float(value);
    } else if constexpr (kOneOf<S, half>) {
      return int64_t(model::convert_to_float(value));
    } else if constexpr (kOneOf<S, float>) {
      return int64_t(std::nearbyint(value));
    } else if constexpr (kOneOf<D, float>) {
      model::require_rule(
          is_rounding || int64_t(float(value)) == value,
          "Cast: src must be exactly representable as float when mode is CAST_NONE, got {}", value);
      return float(value);
    } else {
      return value;
    }
  });
}

template <class T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& byte_offsets, uint32_t base_offset, uint32_t count) {
  static_assert(model::kShiftable<T>, "Gather: T must be int16_t, uint16_t, int32_t or uint32_t");
  model::require_rule(count * sizeof(T) / model::kRepeatBytes <= 255,
                      "Gather: count * sizeof(T) / 256 must be at most 255, got count {}", count);
  model::start_vector_instruction(count, 4, model::kGatherRate);
  model::require_disjoint_spans(dst.span, count * sizeof(T),
                                model::require_block_alignment(src.span), src.span.bytes);
  model::require_disjoint_spans(dst.span, count * sizeof(T), byte_offsets.span,
                                count * sizeof(uint32_t));
  const uint8_t* offsets = model::read_operand(dst, byte_offsets, count);
  model::write_elements(dst, count, [&](uint64_t i) {
    const uint64_t offset = uint64_t{base_offset} + model::load_element<uint32_t>(offsets, i);
    model::require_rule(offset % sizeof(T) == 0,
                        "Gather: base_offset + byte_offsets[i] must be a multiple of sizeof(T), "
                        "got {} for i = {}",
                        offset, i);
    return model::load_element<T>(model::read_local_memory(src.span, offset, sizeof(T)));
  });
}

}  // namespace AscendC
