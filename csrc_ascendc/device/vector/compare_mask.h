// A bit mask from a comparison, with which lanes are compacted or selected.
#pragma once

#include "csrc_ascendc/device/vector/vector_ops.h"

namespace serveops::ascend {

using AscendC::CMPMODE;

class CompareMask {
 public:
  const LocalTensor<uint32_t> bits;

  __aicore__ inline explicit CompareMask(int64_t max_lane_count)
      : bits(allocate_tensor<uint32_t>(max_lane_count / 32)) {}

  // `values` must come from `allocate_zeroed_tensor`. Integers can only be compared for equality.
  template <class T>
  __aicore__ inline void compare_lanes(const LocalTensor<T>& values, CMPMODE mode, T bound,
                                       int64_t lane_count) const {
    AscendC::CompareScalar(view_tensor_as<uint8_t>(bits), values, bound, mode,
                           static_cast<uint32_t>(round_up_to_multiple(lane_count, kRepeatWords)));
    AscendC::PipeBarrier<PIPE_V>();
  }

  // Copies the values whose bit is set to `out`, in order, and returns their count.
  template <class T>
  __aicore__ inline int32_t compact_lanes(const LocalTensor<T>& out, const LocalTensor<T>& values,
                                          int64_t lane_count) const {
    if (lane_count == 0) return 0;
    uint64_t selected_count = 0;
    AscendC::GatherMask(out, values, bits, true, static_cast<uint32_t>(lane_count), {1, 1, 8, 8},
                        selected_count);
    AscendC::PipeBarrier<PIPE_V>();
    return static_cast<int32_t>(selected_count);
  }

  template <class T>
  __aicore__ inline int32_t compact_matching_lanes(const LocalTensor<T>& out,
                                                   const LocalTensor<T>& values, CMPMODE mode,
                                                   T bound, int64_t lane_count) const {
    if (lane_count > 0) compare_lanes(values, mode, bound, lane_count);
    return compact_lanes(out, values, lane_count);
  }

  __aicore__ inline void select_lanes(const FloatTensor& out, const FloatTensor& if_set,
                                      float if_clear, int64_t lane_count) const {
    AscendC::Select(out, view_tensor_as<uint8_t>(bits), if_set, if_clear,
                    AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, static_cast<uint32_t>(lane_count));
    AscendC::PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void select_lanes(const FloatTensor& out, const FloatTensor& if_set,
                                      const FloatTensor& if_clear, int64_t lane_count) const {
    AscendC::Select(out, view_tensor_as<uint8_t>(bits), if_set, if_clear,
                    AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, static_cast<uint32_t>(lane_count));
    AscendC::PipeBarrier<PIPE_V>();
  }
};

}  // namespace serveops::ascend
