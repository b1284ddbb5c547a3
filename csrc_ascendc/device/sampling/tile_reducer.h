// Reductions over a tile of logits. A token's weight is exp((logit - max_logit) / temperature).
#pragma once

#include "csrc_ascendc/device/sampling/logit_tiles.h"

namespace serveops::ascend {

struct PartialSums {
  int32_t token_count = 0;
  float weight = 0;

  __aicore__ inline PartialSums operator+(const PartialSums& other) const {
    return {token_count + other.token_count, weight + other.weight};
  }
};

struct Maximum {
  float value;
  int32_t index;  // The lowest index that has `value`.
};

class TileReducer {
 public:
  const CompareMask compare_mask;
  const FloatTensor weights, scratch_buffer;

  __aicore__ inline explicit TileReducer(int64_t lane_count)
      : compare_mask(lane_count),
        weights(allocate_zeroed_floats(lane_count)),
        scratch_buffer(allocate_zeroed_floats(lane_count)),
        result_(allocate_tensor<float>(kBlockWords)),
        reduction_buffer_(allocate_tensor<float>(kLogitTileSize / 16)) {}

  // `lane_count` is positive, and no value is NaN.
  __aicore__ inline Maximum find_maximum(const FloatTensor& values, int32_t lane_count) const {
    AscendC::ReduceMax(result_, values, reduction_buffer_, lane_count, /*calIndex=*/true);
    AscendC::PipeBarrier<PIPE_V>();
    const uint64_t value_and_index = read_lane(view_tensor_as<uint64_t>(result_), 0);
    return {make_float(value_and_index), static_cast<int32_t>(value_and_index >> 32)};
  }

  __aicore__ inline void compute_weights(const FloatTensor& logits, int32_t lane_count,
                                         float max_logit, float temperature) const {
    const VectorOps ops(lane_count);
    ops.add_lanes(weights, logits, -max_logit);
    ops.multiply_lanes(weights, weights, 1 / temperature);
    ops.clamp_lanes_min(weights, weights, kMinExponent);
    ops.compute_exp(weights, weights);
  }

  // Overwrites `values`. Add is faster than ReduceSum, so Add first halves the lane count.
  __aicore__ inline float sum_lanes(const FloatTensor& values, int32_t lane_count) const {
    while (lane_count > 8 * kRepeatWords) {
      const int32_t half_count = static_cast<int32_t>(round_up_to_multiple(lane_count, 16) / 2);
      VectorOps(lane_count - half_count).add_lanes(values, values, values[half_count]);
      lane_count = half_count;
    }
    AscendC::ReduceSum(result_, values, reduction_buffer_, lane_count);
    AscendC::PipeBarrier<PIPE_V>();
    return read_lane(result_, 0);
  }

  // Sums `weights` over the lanes for which `logits <mode> bound` holds.
  __aicore__ inline float sum_matching_weights(const FloatTensor& logits, CMPMODE mode, float bound,
                                               int32_t lane_count) const {
    compare_mask.compare_lanes(logits, mode, bound, lane_count);
    compare_mask.select_lanes(scratch_buffer, weights, 0.0f, lane_count);
    return sum_lanes(scratch_buffer, lane_count);
  }

  // Counts the logits >= `min_logit`, and sums their `weights` if `has_weights`.
  __aicore__ inline PartialSums compute_partial_sums(const FloatTensor& logits, int32_t lane_count,
                                                     float min_logit, bool has_weights) const {
    compare_mask.compare_lanes(logits, CMPMODE::GE, min_logit, lane_count);
    const int32_t match_count = compare_mask.compact_lanes(scratch_buffer, weights, lane_count);
    return {match_count,
            match_count > 0 && has_weights ? sum_lanes(scratch_buffer, match_count) : 0};
  }

  // The scalar unit has neither exp nor ln.

  __aicore__ inline float compute_scalar_exp(float value) const {
    VectorOps(1).fill_lanes(result_, max_float(value, kMinExponent));
    VectorOps(1).compute_exp(result_, result_);
    return read_lane(result_, 0);
  }

  __aicore__ inline float compute_scalar_ln(float value) const {
    VectorOps(1).fill_lanes(result_, value);
    VectorOps(1).compute_ln(result_, result_);
    return read_lane(result_, 0);
  }

 private:
  // Prevents subnormal weights.
  static constexpr float kMinExponent = -87;

  const FloatTensor result_, reduction_buffer_;
};

}  // namespace serveops::ascend
