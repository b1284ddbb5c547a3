// Gathers elements of 1 to 16 bytes from a contiguous row with the vector unit.
//
// The row is loaded one window at a time. A window has zeros on both sides, and offsets outside it
// are clamped to those zeros. The OR of the windows' results therefore needs no mask, and index -1
// gives 0.
#pragma once

#include "csrc_ascendc/device/memory/queues.h"
#include "csrc_ascendc/device/vector/vector_ops.h"

namespace serveops::ascend {

class ElementGather {
 public:
  // Each scratch tensor has kGatherLanes words, and is overwritten by `gather_elements`.
  __aicore__ inline ElementGather(int64_t item_bytes, const Int32Tensor& offset_scratch,
                                  const Int32Tensor& window_scratch,
                                  const Int32Tensor& gather_scratch)
      : item_bytes_(static_cast<int32_t>(item_bytes)),
        windows_(kWindowBytes + 2 * kBlockBytes),
        results_(4 * kGatherLanes),
        offsets_(offset_scratch),
        window_offsets_(window_scratch),
        gathered_(gather_scratch) {}

  // `index_count` is at most `get_elements_per_gather`, and each index is in [-1, row_length).
  __aicore__ inline void gather_elements(const Int32Tensor& indices, int64_t index_count,
                                         const GlobalBytes& row, int64_t row_length,
                                         const GlobalBytes& out) {
    const Int32Tensor result = results_.allocate_tile();
    const int64_t lane_count = index_count * ceil_div(item_bytes_, 4);
    find_offsets(indices, index_count, lane_count);
    if (item_bytes_ >= 4) {
      gather_from_windows(result, lane_count, row, row_length);
    } else {
      gather_from_windows(view_tensor_as<uint16_t>(result), lane_count, row, row_length);
    }
    if (item_bytes_ == 1) {
      VectorOps(ceil_div(index_count, 2)).copy_lanes(gathered_, result);
      VectorOps(index_count)
          .cast_lanes(view_tensor_as<uint8_t>(result), view_tensor_as<half>(gathered_));
    }
    results_.store_tile(result, out, {index_count * item_bytes_});
  }

 private:
  static constexpr int32_t kWindowBytes = 30 << 10;

  // Returns the bytes of an element after widening. No instruction gathers single bytes, so they
  // are widened to half, which holds each exactly.
  __aicore__ inline int32_t get_widened_bytes() const { return item_bytes_ == 1 ? 2 : item_bytes_; }

  // Computes each result lane's byte offset in the widened row.
  __aicore__ inline void find_offsets(const Int32Tensor& indices, int64_t index_count,
                                      int64_t lane_count) {
    if (item_bytes_ <= 4)
      return VectorOps(index_count).multiply_lanes(offsets_, indices, get_widened_bytes());
    const uint32_t word_bits = item_bytes_ == 8 ? 1 : 2;
    const VectorOps ops(lane_count);
    ops.fill_lane_indices(window_offsets_);
    ops.shift_unsigned_right(gathered_, window_offsets_, word_bits);
    ops.multiply_lanes(gathered_, gathered_, 4);
    ops.gather_lanes(offsets_, indices, gathered_);
    ops.multiply_lanes(offsets_, offsets_, item_bytes_);
    ops.keep_low_bits(window_offsets_, window_offsets_, word_bits);
    ops.multiply_lanes(window_offsets_, window_offsets_, 4);
    ops.add_lanes(offsets_, offsets_, window_offsets_);
  }

  template <class Unit>
  __aicore__ inline void gather_from_windows(const LocalTensor<Unit>& result, int64_t lane_count,
                                             const GlobalBytes& row, int64_t row_length) {
    const VectorOps ops(lane_count), block_ops(kBlockWords);
    // One-byte elements are loaded into the window's last third, and widened into the first two.
    const int32_t window_bytes = item_bytes_ == 1 ? kWindowBytes / 3 * 2 : kWindowBytes;
    const int32_t load_offset = item_bytes_ == 1 ? window_bytes + 2 * kBlockBytes : kBlockBytes;
    const int64_t window_length = window_bytes / get_widened_bytes();
    VectorOps(ceil_div(lane_count * sizeof(Unit), 4))
        .fill_lanes(view_tensor_as<int32_t>(result), 0);
    for (int64_t first_element = 0; first_element < row_length; first_element += window_length) {
      const int64_t element_count = min_int64(window_length, row_length - first_element);
      const ByteTensor window = windows_.load_tile(row[first_element * item_bytes_],
                                                   element_count * item_bytes_, load_offset);
      if (item_bytes_ == 1)
        VectorOps(element_count)
            .cast_lanes(view_tensor_as<half>(window[kBlockBytes]), window[load_offset]);
      block_ops.fill_lanes(view_tensor_as<int32_t>(window), 0);
      block_ops.fill_lanes(view_tensor_as<int32_t>(window[kBlockBytes + window_bytes]), 0);
      ops.add_lanes(window_offsets_, offsets_,
                    kBlockBytes - static_cast<int32_t>(first_element * get_widened_bytes()));
      ops.clamp_lanes(window_offsets_, window_offsets_, 0, kBlockBytes + window_bytes);
      ops.gather_lanes(view_tensor_as<Unit>(gathered_), view_tensor_as<Unit>(window),
                       window_offsets_);
      ops.compute_or(result, result, view_tensor_as<Unit>(gathered_));
      windows_.free_tile(window);
    }
  }

  int32_t item_bytes_;
  InputQueue windows_;
  OutputQueue results_;
  Int32Tensor offsets_, window_offsets_, gathered_;
};

}  // namespace serveops::ascend
