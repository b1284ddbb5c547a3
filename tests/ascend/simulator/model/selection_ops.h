// The vector unit's comparisons, and the instructions that read their bit masks.
#pragma once

#include "vector_ops.h"

namespace model {

inline bool get_bit(const uint8_t* bits, uint64_t index) {
  return bits[index / 8] >> index % 8 & 1;
}

template <class T>
const uint8_t* read_bit_mask(const AscendC::LocalTensor<T>& mask, uint64_t bit_count) {
  return read_local_memory(require_block_alignment(mask.span), 0, (bit_count + 7) / 8);
}

}  // namespace model

namespace AscendC {

enum class CMPMODE { LT, GT, EQ, GE };

// Writes one bit per element to `dst`, least significant bit first.
template <class T>
void CompareScalar(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& src, const T scalar,
                   CMPMODE mode, uint32_t count) {
  static_assert(model::kOneOf<T, int32_t, float>, "CompareScalar: T must be int32_t or float");
  model::require_rule(model::kOneOf<T, float> || mode == CMPMODE::EQ,
                      "CompareScalar: mode must be EQ when T is int32_t, got CMPMODE {}",
                      int(mode));
  model::require_rule(count * sizeof(T) % model::kRepeatBytes == 0,
                      "CompareScalar: count * sizeof(T) must be a multiple of 256, got {}",
                      count * sizeof(T));
  model::start_vector_instruction(count, sizeof(T), model::kUnaryRate);
  const uint8_t* src_data = model::read_operand(dst, src, count);
  const bool accepts_less = mode == CMPMODE::LT,
             accepts_equal = mode == CMPMODE::EQ || mode == CMPMODE::GE;
  const bool accepts_greater = mode == CMPMODE::GT || mode == CMPMODE::GE;
  model::write_elements(dst, count / 8, [=](uint64_t byte_index) {
    int bits = 0;
    for (int bit_index = 0; bit_index < 8; ++bit_index) {
      const T value = model::load_element<T>(src_data, byte_index * 8 + bit_index);
      bits |= ((accepts_less & (value < scalar)) | (accepts_equal & (value == scalar)) |
               (accepts_greater & (value > scalar)))
              << bit_index;
    }
    return bits;
  });
}

// The 8 KiB that the Select modes use are excluded from kUnifiedBufferBytes.
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE = 1, VSEL_TENSOR_TENSOR_MODE };

template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& mask, const LocalTensor<T>& src0,
            T src1, SELMODE mode, uint32_t count) {
  static_assert(model::kOneOf<T, float> && std::is_unsigned_v<U>,
                "Select: T must be float and U must be unsigned");
  model::require_rule(mode == SELMODE::VSEL_TENSOR_SCALAR_MODE,
                      "Select: mode must be VSEL_TENSOR_SCALAR_MODE when src1 is a scalar, got {}",
                      int(mode));
  model::start_vector_instruction(count, sizeof(T), model::kBinaryRate);
  const uint8_t *bits = model::read_bit_mask(mask, count),
                *src_data = model::read_operand(dst, src0, count);
  model::write_elements(dst, count, [=](uint64_t i) {
    return model::get_bit(bits, i) ? model::load_element<T>(src_data, i) : src1;
  });
}

template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& mask, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE mode, uint32_t count) {
  static_assert(model::kOneOf<T, float> && std::is_unsigned_v<U>,
                "Select: T must be float and U must be unsigned");
  model::require_rule(mode == SELMODE::VSEL_TENSOR_TENSOR_MODE,
                      "Select: mode must be VSEL_TENSOR_TENSOR_MODE when src1 is a tensor, got {}",
                      int(mode));
  model::start_vector_instruction(count, sizeof(T), model::kBinaryRate);
  const uint8_t* bits = model::read_bit_mask(mask, count);
  const uint8_t* src_data[] = {model::read_operand(dst, src1, count),
                               model::read_operand(dst, src0, count)};
  model::write_elements(dst, count, [=](uint64_t i) {
    return model::load_element<T>(src_data[model::get_bit(bits, i)], i);
  });
}

struct GatherMaskParams {
  uint8_t src0BlockStride;
  uint16_t repeatTimes;
  uint16_t src0RepeatStride;
  uint8_t src1RepeatStride;

  // A2 and A3 support only one repeat, of `element_count` elements.
  void require_counter_mode(bool counter_mode, uint32_t element_count) const {
    model::require_rule(
        counter_mode && src0BlockStride == 1 && repeatTimes == 1 && src0RepeatStride == 8,
        "GatherMask: counter_mode must be true, src0BlockStride 1, repeatTimes 1 and "
        "src0RepeatStride 8 in the model, got {}, {}, {} and {}",
        counter_mode, src0BlockStride, repeatTimes, src0RepeatStride);
    model::require_rule(element_count > 0, "GatherMask: count must be positive, got {}",
                        element_count);
  }
};

// Pattern 1 keeps the even elements and pattern 2 the odd ones.
template <class T>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint8_t pattern,
                bool counter_mode, uint32_t count, const GatherMaskParams& params,
                uint64_t& selected_count) {
  static_assert(model::kShiftable<T>,
                "GatherMask: T must be int16_t, uint16_t, int32_t or uint32_t");
  params.require_counter_mode(counter_mode, count);
  model::require_rule((pattern == 1 || pattern == 2) && count % 2 == 0,
                      "GatherMask: pattern must be 1 or 2 and count must be even in the model, "
                      "got {} and {}",
                      pattern, count);
  model::start_vector_instruction(count, sizeof(T), model::kGatherMaskRate);
  selected_count = count / 2;
  model::require_disjoint_spans(dst.span, selected_count * sizeof(T), src.span, count * sizeof(T));
  const uint8_t* src_data =
      model::read_local_memory(model::require_block_alignment(src.span), 0, count * sizeof(T));
  model::write_elements(dst, selected_count, [=](uint64_t i) {
    return model::load_element<T>(src_data, 2 * i + pattern - 1);
  });
}

// Compacts the elements whose bit is set. The vendor does not specify the rest of `dst`, so it
// needs capacity for `count` elements, and the remainder of the last block is overwritten.
template <class T, class U>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<U>& mask,
                bool counter_mode, uint32_t count, const GatherMaskParams& params,
                uint64_t& selected_count) {
  static_assert(model::kOneOf<T, int32_t, float> && model::kOneOf<U, uint32_t>,
                "GatherMask: T must be int32_t or float, and U must be uint32_t");
  params.require_counter_mode(counter_mode, count);
  model::start_vector_instruction(count, sizeof(T), model::kGatherMaskRate);
  model::require_disjoint_spans(dst.span, count * sizeof(T), src.span, count * sizeof(T));
  const uint8_t* bits = model::read_bit_mask(mask, count);
  const uint8_t* src_data =
      model::read_local_memory(model::require_block_alignment(src.span), 0, count * sizeof(T));
  uint8_t* out =
      model::write_local_memory(model::require_block_alignment(dst.span), 0, (count + 7) / 8 * 32);
  model::stall_for_vector_result();
  uint64_t output_index = 0;
  for (uint64_t i = 0; i < count; ++i) {
    model::store_element(out, output_index, model::load_element<T>(src_data, i));
    output_index += model::get_bit(bits, i);
  }
  for (selected_count = output_index; output_index % 8 != 0; ++output_index)
    model::store_element(out, output_index, 0x7f7f7f7f);
}

}  // namespace AscendC
