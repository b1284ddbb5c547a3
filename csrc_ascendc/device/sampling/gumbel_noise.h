// NoiseHash, its inverse and the Gumbel noise of csrc_common/ops/sampling/, in vector arithmetic.
#pragma once

#include "csrc_ascendc/device/sampling/tile_reducer.h"
#include "csrc_ascendc/device/vector/modular_multiply.h"
#include "csrc_common/ops/sampling/noise_hash.h"

namespace serveops::ascend {

// The noise of a token is -ln(-ln(1 - u)) for u = hash / 2^32, and so below -ln(u). Only a token
// whose hash is below kOutlierHashes, an outlier, can exceed kMaxCommonNoise.
constexpr int32_t kOutlierHashes = 4096;
constexpr float kMinNoise = -3.11f, kMaxCommonNoise = 13.87f, kMaxNoise = 22.19f;

class GumbelNoise {
 public:
  const NoiseHash key;

  // Overwrites both scratch tiles, and the tensors of `reducer`.
  __aicore__ inline GumbelNoise(const NoiseHash& row_key, const TileReducer& reducer,
                                const Int32Tensor& hash_scratch, const Int32Tensor& scratch_buffer)
      : key(row_key),
        reducer_(reducer),
        hashes_(hash_scratch),
        scratch_(scratch_buffer),
        operand_(view_tensor_as<int32_t>(reducer.scratch_buffer)) {}

  // Returns minus the noise of each of `ids`, in `reducer.weights`.
  __aicore__ inline FloatTensor compute_negated_noise(const Int32Tensor& ids,
                                                      int32_t token_count) const {
    hash_tokens(ids, token_count);
    const VectorOps ops(token_count);
    const CompareMask& compare_mask = reducer_.compare_mask;
    const FloatTensor &u = reducer_.scratch_buffer, &result = reducer_.weights;
    const FloatTensor complement = view_tensor_as<float>(scratch_),
                      series = view_tensor_as<float>(hashes_);
    // A signed hash gives u if u < 1/2 and otherwise u - 1, which is precise near both 0 and 1.
    ops.cast_lanes(u, hashes_, AscendC::RoundMode::CAST_RINT);
    ops.multiply_lanes(u, u, 0x1p-32f);
    ops.multiply_lanes(result, u, -1.0f);
    ops.add_lanes(complement, result, 1.0f);
    compare_mask.compare_lanes(u, CMPMODE::LT, 0.0f, token_count);
    compare_mask.select_lanes(result, result, complement, token_count);

    // `result` is now 1 - u, which loses precision for small u. A series gives -ln(1 - u) there.
    compare_mask.compare_lanes(result, CMPMODE::GT, 1 - 0x1p-5f, token_count);
    ops.compute_ln(result, result);
    ops.multiply_lanes(result, result, -1.0f);
    ops.multiply_lanes(series, u, 0.25f);
    for (int32_t power = 3; power > 0; --power) {
      ops.add_lanes(series, series, 1 / static_cast<float>(power));
      ops.multiply_lanes(series, series, u);
    }
    compare_mask.select_lanes(result, series, result, token_count);
    ops.compute_ln(result, result);
    return result;
  }

  // Returns a lower bound on the noise of token `id`, from -ln(1 - u) <= u / sqrt(1 - u).
  __aicore__ inline float compute_noise_lower_bound(int32_t id) const {
    const float u =
        static_cast<float>(static_cast<int32_t>(key.hash_token(id) >> 8) + 1) * 0x1p-24f;
    if (u == 1) return kMinNoise;
    return max_float(0.5f * reducer_.compute_scalar_ln((1 - u) / (u * u)) - 0.01f, kMinNoise);
  }

  // Inverts the hash to write all outliers below `vocab_size`, and perhaps a few ids just above, to
  // the tile `ids`. Returns their count. `lane_indices` has kOutlierHashes lanes.
  __aicore__ inline int32_t find_outliers(const Int32Tensor& ids, const Int32Tensor& lane_indices,
                                          int64_t vocab_size) const {
    constexpr SplitConstant kInverses[] = {
        split_constant(compute_modular_inverse(NoiseHash::kThirdMultiplier)),
        split_constant(compute_modular_inverse(NoiseHash::kSecondMultiplier)),
        split_constant(compute_modular_inverse(NoiseHash::kFirstMultiplier))};
    static_assert(kInverses[0].is_product_in_range() && kInverses[1].is_product_in_range() &&
                  kInverses[2].is_product_in_range());
    const VectorOps ops(kOutlierHashes);
    // A hash is odd and has two preimages, which differ in the bit that `| 1` discards.
    ops.fill_lanes(operand_, 1);
    ops.compute_or(hashes_, lane_indices, operand_);
    for (int32_t round_index = 0; round_index < 3; ++round_index) {
      multiply_modulo(ops, hashes_, hashes_, kInverses[round_index],
                      round_index == 2 ? 0 - key.offset : 0, operand_, scratch_);
      if (round_index == 2) break;
      if (round_index == 0) {
        ops.keep_low_bits(operand_, lane_indices, 1);
        ops.subtract_lanes(hashes_, hashes_, operand_);
        xor_shifted_hashes(ops, 15);
      } else {
        xor_key_mask(ops);
      }
      xor_shifted_hashes(ops, round_index == 0 ? 30 : 16);
    }
    // Only floats can be compared for order. Half an id is a non-negative int32.
    const FloatTensor& halved_ids = reducer_.weights;
    ops.shift_unsigned_right(operand_, hashes_, 1);
    ops.cast_lanes(halved_ids, operand_, AscendC::RoundMode::CAST_RINT);
    const float halved_id_limit =
        static_cast<float>(static_cast<int32_t>(vocab_size / 2)) * 1.001f + 1;
    reducer_.compare_mask.compare_lanes(halved_ids, CMPMODE::LT, halved_id_limit, kOutlierHashes);
    return reducer_.compare_mask.compact_lanes(ids, hashes_, kOutlierHashes);
  }

 private:
  // Writes NoiseHash::hash_token of each of `ids` to `hashes_`.
  __aicore__ inline void hash_tokens(const Int32Tensor& ids, int32_t token_count) const {
    constexpr SplitConstant kFactors[] = {split_constant(NoiseHash::kFirstMultiplier),
                                          split_constant(NoiseHash::kSecondMultiplier),
                                          split_constant(NoiseHash::kThirdMultiplier)};
    static_assert(kFactors[0].is_product_in_range() && kFactors[1].is_product_in_range() &&
                  kFactors[2].is_product_in_range());
    const VectorOps ops(token_count);
    for (int32_t round_index = 0; round_index < 3; ++round_index) {
      multiply_modulo(ops, hashes_, round_index == 0 ? ids : hashes_, kFactors[round_index],
                      round_index == 0 ? key.offset * NoiseHash::kFirstMultiplier : 0, operand_,
                      scratch_);
      if (round_index == 2) break;
      xor_shifted_hashes(ops, 16 - round_index);
      if (round_index == 0) {
        xor_key_mask(ops);
      } else {
        ops.fill_lanes(operand_, 1);
        ops.compute_or(hashes_, hashes_, operand_);
      }
    }
  }

  __aicore__ inline void xor_shifted_hashes(const VectorOps& ops, uint32_t shift) const {
    ops.shift_unsigned_right(operand_, hashes_, shift);
    ops.compute_xor(hashes_, hashes_, operand_, scratch_);
  }

  __aicore__ inline void xor_key_mask(const VectorOps& ops) const {
    ops.fill_lanes(operand_, static_cast<int32_t>(key.mask));
    ops.compute_xor(hashes_, hashes_, operand_, scratch_);
  }

  const TileReducer& reducer_;
  const Int32Tensor hashes_, scratch_, operand_;
};

}  // namespace serveops::ascend
