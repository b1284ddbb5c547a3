// The vector unit's reductions and sorts. The vendor does not specify how they order NaN.
#pragma once

#include <vector>

#include "vector_ops.h"

namespace model {

// An element of Sort32's output and of MrgSort's lists.
struct ScoredIndex {
  float score;
  uint32_t index;
};

inline void require_not_nan(float value) {
  require_rule(value == value, "ReduceMax, Sort32, MrgSort: input values must not be NaN, got {}",
               value);
}

inline void store_sorted_elements(std::vector<ScoredIndex> elements, uint8_t* out) {
  for (const ScoredIndex& element : elements) require_not_nan(element.score);
  std::stable_sort(elements.begin(), elements.end(),
                   [](ScoredIndex a, ScoredIndex b) { return a.score > b.score; });
  std::memcpy(out, elements.data(), elements.size() * sizeof(ScoredIndex));
}

}  // namespace model

namespace AscendC {

// Writes the largest element, and then the bits of its lowest index.
template <class T>
void ReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch,
               int32_t count, bool with_index) {
  static_assert(model::kOneOf<T, float>, "ReduceMax: T must be float");
  model::require_rule(count > 0 && with_index,
                      "ReduceMax: count must be positive and with_index must be true in the model, "
                      "got {} and {}",
                      count, with_index);
  model::start_vector_instruction(count, sizeof(T), model::kReductionRate);
  // Each pass writes a value and an index per repeat of its input, padded to 32-byte blocks.
  uint64_t padded_bytes = 0;
  for (uint64_t remaining_count = count; padded_bytes == 0 || remaining_count > 2;
       padded_bytes += (remaining_count + 7) / 8 * 32) {
    remaining_count = (remaining_count + 63) / 64 * 2;
  }
  model::write_local_memory(model::require_block_alignment(scratch.span), 0, padded_bytes);
  const uint8_t* src_data =
      model::read_local_memory(model::require_block_alignment(src.span), 0, count * sizeof(T));
  model::ScoredIndex maximum{model::load_element<T>(src_data), 0};
  for (uint32_t i = 0; i < uint32_t(count); ++i) {
    model::require_not_nan(model::load_element<T>(src_data, i));
    if (model::load_element<T>(src_data, i) > maximum.score)
      maximum = {model::load_element<T>(src_data, i), i};
  }
  model::store_element(
      model::write_local_memory(model::require_block_alignment(dst.span), 0, sizeof maximum), 0,
      maximum);
}

// Sums each repeat as a tree, and the repeats sequentially. The scalar unit stores the sum.
template <class T>
void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>&,
               int32_t count) {
  static_assert(model::kOneOf<T, float>, "ReduceSum: T must be float");
  model::require_rule(count > 0, "ReduceSum: count must be positive, got {}", count);
  model::start_vector_instruction(count, sizeof(T), model::kReductionRate);
  const uint8_t* src_data =
      model::read_local_memory(model::require_block_alignment(src.span), 0, count * sizeof(T));
  T sum = 0;
  for (int32_t first_index = 0; first_index < count; first_index += 64) {
    T partial_sums[64] = {};
    std::memcpy(partial_sums, src_data + first_index * sizeof(T),
                std::min(count - first_index, 64) * sizeof(T));
    for (int width = 32; width > 0; width /= 2) {
      for (int i = 0; i < width; ++i)
        partial_sums[i] = partial_sums[2 * i] + partial_sums[2 * i + 1];
    }
    sum += partial_sums[0];
  }
  model::order_pipes(model::kVector, model::kScalar);
  dst.SetValue(0, sum);
  model::order_pipes(model::kScalar, model::kVector);
}

// Sorts each group of 32 scores in descending order. The sort is stable.
template <class T>
void Sort32(const LocalTensor<T>& dst, const LocalTensor<T>& scores,
            const LocalTensor<uint32_t>& indices, int32_t repeat_count) {
  static_assert(model::kOneOf<T, float>, "Sort32: T must be float");
  model::require_rule(repeat_count <= 255, "Sort32: repeat_count must be at most 255, got {}",
                      repeat_count);
  model::require_rule(
      model::get_address(scores.span) % 128 == 0 && model::get_address(indices.span) % 128 == 0 &&
          model::get_address(dst.span) % 256 == 0,
      "Sort32: scores and indices must be 128-byte aligned, and dst 256-byte aligned, "
      "got addresses {}, {} and {}",
      model::get_address(scores.span), model::get_address(indices.span),
      model::get_address(dst.span));
  model::start_vector_instruction(32 * repeat_count, sizeof(T), model::kSortRate);
  model::require_disjoint_spans(dst.span, 256 * repeat_count, scores.span, 128 * repeat_count);
  model::require_disjoint_spans(dst.span, 256 * repeat_count, indices.span, 128 * repeat_count);
  const uint8_t* score_data = model::read_local_memory(scores.span, 0, 128 * repeat_count);
  const uint8_t* index_data = model::read_local_memory(indices.span, 0, 128 * repeat_count);
  for (int32_t repeat_index = 0; repeat_index < repeat_count; ++repeat_index) {
    std::vector<model::ScoredIndex> elements;
    for (int32_t i = 32 * repeat_index; elements.size() < 32; ++i) {
      elements.push_back(
          {model::load_element<T>(score_data, i), model::load_element<uint32_t>(index_data, i)});
    }
    model::store_sorted_elements(elements,
                                 model::write_local_memory(dst.span, 256 * repeat_index, 256));
  }
}

template <class T>
struct MrgSortSrcList {
  MrgSortSrcList(LocalTensor<T> a, LocalTensor<T> b, LocalTensor<T> c, LocalTensor<T> d)
      : spans{a.span, b.span, c.span, d.span} {}

  model::Span spans[4];
};

struct MrgSort4Info {
  MrgSort4Info(const uint16_t list_lengths[4], bool stop_early, uint16_t valid_mask,
               uint16_t repeat_times)
      : lengths{list_lengths[0], list_lengths[1], list_lengths[2], list_lengths[3]},
        repeat_count(repeat_times) {
    model::require_rule(
        !stop_early && valid_mask == 15,
        "MrgSort4Info: stop_early must be false and valid_mask must be 15 in the model, "
        "got {} and {}",
        stop_early, valid_mask);
  }

  uint16_t lengths[4], repeat_count;
};

// Merges four descending lists. Only adjacent lists of equal length are modelled.
template <class T>
void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& lists, const MrgSort4Info& info) {
  static_assert(model::kOneOf<T, float>, "MrgSort: T must be float");
  const uint64_t list_length = info.lengths[0],
                 list_bytes = list_length * sizeof(model::ScoredIndex);
  model::require_rule(list_length <= 4095 && info.repeat_count <= 255,
                      "MrgSort: info.lengths must be at most 4095 and info.repeat_count at "
                      "most 255, got {} and {}",
                      list_length, info.repeat_count);
  for (int i = 0; i < 4; ++i) {
    model::require_rule(
        info.lengths[i] == list_length && model::get_address(lists.spans[i]) ==
                                              model::get_address(lists.spans[0]) + i * list_bytes,
        "MrgSort: lists must be contiguous and of equal length, got list {} of length {} at {}", i,
        info.lengths[i], model::get_address(lists.spans[i]));
  }
  model::start_vector_instruction(4 * list_length * info.repeat_count, sizeof(T), model::kSortRate);
  model::require_disjoint_spans(dst.span, 4 * list_bytes * info.repeat_count, lists.spans[0],
                                4 * list_bytes * info.repeat_count);
  for (uint64_t offset = 0; offset < 4 * list_bytes * info.repeat_count; offset += 4 * list_bytes) {
    std::vector<model::ScoredIndex> elements(4 * list_length);
    std::memcpy(elements.data(), model::read_local_memory(lists.spans[0], offset, 4 * list_bytes),
                4 * list_bytes);
    for (uint64_t i = 1; i < elements.size(); ++i) {
      model::require_rule(i % list_length == 0 || elements[i - 1].score >= elements[i].score,
                          "MrgSort: lists must be sorted in descending order, got {} before {}",
                          elements[i - 1].score, elements[i].score);
    }
    model::store_sorted_elements(
        elements, model::write_local_memory(model::require_block_alignment(dst.span), offset,
                                            4 * list_bytes));
  }
}

}  // namespace AscendC
