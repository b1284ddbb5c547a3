// Loads a group of logits (csrc_common/ops/sampling/ranking.h) into the registers of a subwarp.
//
// A token's lane depends only on its id, so a group's float sum is the same for any batch and any
// memory layout.
#pragma once

#include "csrc_cuda/sampling/logit_types.cuh"
#include "csrc_cuda/sampling/reduce.cuh"

namespace serveops::cuda {

constexpr int kGroupLanes = 8;  // The size of a subwarp, which loads one group.
constexpr int kFragmentSize = kGroupSize / kGroupLanes;

struct GroupedLogits : MaskedLogits {
  uint32_t group_count;  // The number of groups in a row.
  bool is_vectorized;

  static GroupedLogits create(const MaskedLogits& logits) {
    return {logits, static_cast<uint32_t>(ceil_div(logits.vocab_size, kGroupSize)),
            can_load_vectors(logits)};
  }

  // Bit i is set if the id `32 * word_index + i` is below `vocab_size` and the bitmask allows it.
  __device__ uint32_t load_allowed_bits(int64_t row, uint32_t word_index) const {
    const int64_t remaining_count = vocab_size - int64_t{word_index} * 32;
    const uint32_t vocab_mask =
        remaining_count >= 32 ? ~0u : (1u << max_int64(remaining_count, 0)) - 1;
    return mask ? mask.load_word(row, word_index) & vocab_mask : vocab_mask;
  }
};

__device__ __forceinline__ float compute_weight(float logit, float reference_logit, float scale) {
  float weight;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"((logit - reference_logit) * scale));
  return weight;
}

__device__ __forceinline__ uint32_t compute_fixed_weight(float logit, float max_logit,
                                                         float scale) {
  return __float2uint_rn(compute_weight(logit, max_logit, scale) * 0x1p31f);
}

// Bit i of the result is values[i] >= bound. Each bit is the sign of a difference, since a
// comparison and a selection would both go to the GPU's slower integer pipe.
__device__ __forceinline__ uint32_t compare_values_at_least(const float (&values)[kFragmentSize],
                                                            float bound) {
  if (bound == 0) bound = -0.0f;  // Then neither zero gives a negative difference.
  uint32_t below_mask = 0;
#pragma unroll
  for (int i = kFragmentSize - 1; i >= 0; --i) {
    below_mask = __funnelshift_l(float_to_bits(__fsub_rn(values[i], bound)), below_mask, 1);
  }
  return ~below_mask;
}

// Converts between a group's bitmask words, one in each lane of a subwarp, and the token masks of
// its fragments, in either direction. The whole warp must call this function.
__device__ __forceinline__ uint32_t transpose_nibbles(uint32_t bits) {
  const uint32_t shift = threadIdx.x % kGroupLanes * 4;
  uint32_t transposed_bits = 0;
#pragma unroll
  for (int lane = 0; lane < kGroupLanes; ++lane) {
    transposed_bits |= (__shfl_sync(kFullWarpMask, bits, lane, kGroupLanes) >> shift & 15)
                       << lane * 4;
  }
  return transposed_bits;
}

// One lane's part of a group: four consecutive ids out of every 32. Masked tokens and ids past the
// row's end are -inf. The match_ methods return a mask with one bit for each index in the fragment.
class LogitFragment {
 public:
  // The whole warp must call the constructor.
  __device__ __forceinline__ LogitFragment(const GroupedLogits& source, int64_t row,
                                           uint32_t group_index)
      : first_id_(group_index * kGroupSize + threadIdx.x % kGroupLanes * 4) {
    const bool is_full_group = __all_sync(
        kFullWarpMask, group_index < static_cast<uint32_t>(source.vocab_size) / kGroupSize);
    uint32_t allowed_bits = ~0u;
    if (!is_full_group || source.mask) {
      allowed_bits =
          source.load_allowed_bits(row, group_index * kGroupLanes + threadIdx.x % kGroupLanes);
    }
    dispatch_logit_type(source.dtype, [&](auto logit_type) {
      load_logits<decltype(logit_type)>(source, row, is_full_group);
    });
    if (__all_sync(kFullWarpMask, allowed_bits == ~0u)) return;
    keep_tokens(transpose_nibbles(allowed_bits));
  }

  __device__ uint32_t get_id(int index) const { return first_id_ + index / 4 * 32 + index % 4; }

  // Returns the index in a row's bitmask of this lane's word, as in `transpose_nibbles`.
  __device__ uint32_t get_word_index() const { return first_id_ / 32 + threadIdx.x % kGroupLanes; }

  // Returns the id at index `threadIdx.x % 32` of `source_lane`'s fragment, or kLastId if that
  // token is masked. The whole warp must call this method.
  __device__ __forceinline__ uint32_t get_id_from_lane(int source_lane) const {
    const uint32_t index = threadIdx.x % 32;
    const uint32_t id =
        __shfl_sync(kFullWarpMask, first_id_, source_lane) + index / 4 * 32 + index % 4;
    return __shfl_sync(kFullWarpMask, kept_mask_, source_lane) >> index & 1 ? id : kLastId;
  }

  __device__ __forceinline__ uint32_t match_logits_at_least(float logit) const {
    return compare_values_at_least(logits_, logit);
  }

  __device__ __forceinline__ uint32_t match_equal_logits(float logit) const {
    return match_logits_at_least(logit) & ~match_logits_at_least(get_next_float(logit));
  }

  // Returns a mask of the tokens whose sort keys are >= `threshold`.
  __device__ __forceinline__ uint32_t match_keys_from(Key threshold) const {
    const float threshold_logit = get_key_logit(threshold);
    const uint32_t last_id = get_key_id(threshold);
    const bool keeps_ties = last_id >= get_id(kFragmentSize - 1);
    uint32_t token_mask =
        match_logits_at_least(keeps_ties ? threshold_logit : get_next_float(threshold_logit));
    if (!keeps_ties && last_id >= first_id_) {  // Only in the group of `last_id`.
      const uint32_t id_offset = last_id - first_id_;
      token_mask |= match_logits_at_least(threshold_logit) &
                    ((2u << (id_offset / 32 * 4 + min(id_offset % 32, 3))) - 1);
    }
    return token_mask;
  }

  // Sets the logits outside the mask `token_mask` to -inf.
  __device__ __forceinline__ void keep_tokens(uint32_t token_mask) {
    kept_mask_ &= token_mask;
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i)
      logits_[i] = token_mask >> i & 1 ? logits_[i] : -INFINITY;
  }

  // Calls `visit_logit(logit, index)` for each logit of the fragment.
  template <class Visit>
  __device__ __forceinline__ void for_each_logit(Visit visit_logit) const {
#pragma unroll
    for (int index = 0; index < kFragmentSize; ++index) visit_logit(logits_[index], index);
  }

  // The whole warp must call the next two methods.

  // Returns +inf if the group has a NaN.
  __device__ __forceinline__ float reduce_group_max() const {
    float partial_maxima[4] = {logits_[0], logits_[1], logits_[2], logits_[3]};
#pragma unroll
    for (int i = 4; i < kFragmentSize; ++i)
      partial_maxima[i % 4] = select_max_or_nan(partial_maxima[i % 4], logits_[i]);
    const float lane_max =
        select_max_or_nan(select_max_or_nan(partial_maxima[0], partial_maxima[1]),
                          select_max_or_nan(partial_maxima[2], partial_maxima[3]));
    return reduce_lanes<kGroupLanes>(lane_max == lane_max ? lane_max : INFINITY,
                                     [](float a, float b) { return fmaxf(a, b); });
  }

  __device__ __forceinline__ float sum_group_weights(float reference_logit, float scale) const {
    float partial_sums[4] = {};
    for_each_logit([&](float logit, int i) {
      partial_sums[i % 4] += compute_weight(logit, reference_logit, scale);
    });
    return sum_lanes<kGroupLanes>((partial_sums[0] + partial_sums[1]) +
                                  (partial_sums[2] + partial_sums[3]));
  }

 private:
  // Ids past the row's end read its last logits, so that no load waits on a branch.
  template <class Type>
  __device__ __forceinline__ void load_logits(const GroupedLogits& source, int64_t row,
                                              bool is_full_group) {
    const auto* row_data =
        reinterpret_cast<const typename Type::Scalar*>(source.data) + row * source.row_stride;
    asm("" : "+l"(row_data));  // Otherwise the compiler adds the row's offset again for each load.
    const uint32_t vocab_size = source.vocab_size;
    if (source.is_vectorized) {
#pragma unroll
      for (int i = 0; i < kFragmentSize; i += 4) {
        const auto* address = reinterpret_cast<const typename Type::Vector4*>(
            row_data + min(get_id(i), vocab_size - 4));
        const float4 vector = Type::to_float(__ldg(address));
        logits_[i] = vector.x, logits_[i + 1] = vector.y, logits_[i + 2] = vector.z,
        logits_[i + 3] = vector.w;
      }
    } else if (source.token_stride == 1 && is_full_group) {
      row_data += first_id_;
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i)
        logits_[i] = Type::to_float(__ldg(row_data + i / 4 * 32 + i % 4));
    } else {
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) {
        logits_[i] =
            Type::to_float(__ldg(row_data + min(get_id(i), vocab_size - 1) * source.token_stride));
      }
    }
  }

  uint32_t first_id_, kept_mask_ = ~0u;
  float logits_[kFragmentSize];
};

}  // namespace serveops::cuda
