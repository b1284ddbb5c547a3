// A stable, descending sort of a few hundred floats.
#pragma once

#include "csrc_ascendc/device/vector/vector_ops.h"

namespace serveops::ascend {

// `kElementCount` is 32 times a power of 4. Sort32 needs 256-byte alignment, so a kernel must
// construct the ShortSort before it allocates any other buffer.
template <uint32_t kElementCount>
class ShortSort {
 public:
  const FloatTensor values;
  const Int32Tensor indices;

  __aicore__ inline ShortSort()
      : values(view_tensor_as<float>(allocate_zeroed_tensor(kElementCount))),
        indices(allocate_zeroed_tensor(kElementCount)),
        pairs_(allocate_tensor<float>(4 * kElementCount)) {}

  // Returns (value, index) pairs, synchronised for the scalar unit.
  __aicore__ inline FloatTensor sort_descending() const {
    FloatTensor source = pairs_, destination = pairs_[2 * kElementCount];
    AscendC::Sort32(source, values, view_tensor_as<uint32_t>(indices), kElementCount / 32);
    for (uint16_t run_length = 32; run_length < kElementCount; run_length *= 4) {
      const uint16_t run_lengths[4] = {run_length, run_length, run_length, run_length};
      AscendC::PipeBarrier<PIPE_V>();
      AscendC::MrgSort(
          destination,
          AscendC::MrgSortSrcList<float>(source, source[2 * run_length], source[4 * run_length],
                                         source[6 * run_length]),
          AscendC::MrgSort4Info(run_lengths, false, 15, kElementCount / run_length / 4));
      const FloatTensor merged_pairs = destination;
      destination = source;
      source = merged_pairs;
    }
    AscendC::PipeBarrier<PIPE_V>();
    sync_pipes<HardEvent::V_S>();
    return source;
  }

 private:
  const FloatTensor pairs_;
};

}  // namespace serveops::ascend
