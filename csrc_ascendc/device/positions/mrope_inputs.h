// Validation of prompts and grids, shared by the mrope and mrope_omni kernels.
#pragma once

#include "csrc_ascendc/arguments/positions.h"
#include "csrc_ascendc/device/core/fault_log.h"
#include "csrc_ascendc/device/memory/global_memory.h"
#include "csrc_common/ops/positions/omni_layout.h"

namespace serveops::ascend {

// Holds the first error until the kernel ends, so that FaultLog is inlined only once.
class DeferredError {
 public:
  __aicore__ inline DeferredError() {}
  __aicore__ inline bool has_error() const { return error_code_ != 0; }

  __aicore__ inline void record_error(ErrorCode error_code, int64_t row, int64_t value) {
    record_queue_error(0, error_code, row, value);
  }

  __aicore__ inline void record_queue_error(int32_t queue_index, ErrorCode image_error_code,
                                            int64_t row, int64_t value) {
    if (!has_error())
      error_code_ = static_cast<int32_t>(image_error_code) + queue_index, row_ = row,
      value_ = value;
  }

  __aicore__ inline void report_error(const FaultTarget& target) const {
    if (has_error())
      FaultLog(target).report_error(static_cast<ErrorCode>(error_code_), row_, value_);
  }

 private:
  int32_t error_code_ = 0;
  int64_t row_ = 0, value_ = 0;
};

__aicore__ inline void check_prompts(const MRopeArgs& args, DeferredError& error) {
  for (int64_t prompt_index = 0; args.cu_seqlens.address != 0 && prompt_index < args.prompt_count;
       ++prompt_index) {
    const SequenceRange sequence =
        read_sequence(args.cu_seqlens, prompt_index, args.tokens.element_count);
    if (sequence.is_invalid)
      return error.record_error(ErrorCode::kBoundary, prompt_index, sequence.invalid_value);
  }
}

__aicore__ inline int64_t get_prompt_end(const MRopeArgs& args, int64_t prompt_index,
                                         int64_t prompt_start) {
  if (args.cu_seqlens.address != 0) return read_int(args.cu_seqlens, prompt_index + 1);
  return prompt_start + args.prompt_length;
}

// The frames, height and width after merging. A padding row or an invalid grid has 0 frames.
struct GridShape {
  int64_t sizes[3];
};

__aicore__ inline GridShape read_grid_shape(const MRopeArgs& args, int32_t queue_index, int64_t row,
                                            DeferredError& error) {
  GridShape shape;
  int64_t token_count = 1, max_size = 0, invalid_size = 0;
  bool is_padding = true, is_invalid = false;
  for (int32_t axis = 0; axis < 3; ++axis) {
    const int64_t size = read_int(args.queues[queue_index], 3 * row + axis);
    const int64_t frame_merge_size = queue_index == kVideos && size > 1 ? args.temporal_merge : 1;
    const int64_t merge_size = axis == 0 ? frame_merge_size : args.spatial_merge;
    const bool is_divisible = size > 0 && size <= kMaxInt32 && size % merge_size == 0;
    if (!is_divisible && !is_invalid) is_invalid = true, invalid_size = size;
    shape.sizes[axis] = is_divisible ? size / merge_size : 1;
    token_count = min_int64(token_count * shape.sizes[axis], kMaxInt32 + 1);
    max_size = max_int64(max_size, size);
    is_padding = is_padding && size == 0;
  }
  if (!is_invalid && token_count <= kMaxInt32) return shape;
  if (!is_padding)
    error.record_queue_error(queue_index, ErrorCode::kImageGrid, row,
                             is_invalid ? invalid_size : max_size);
  return {{0, 1, 1}};
}

// Returns the float32 bits of `args.seconds[row]`, or of 1.0 if `args.seconds` is omitted.
__aicore__ inline uint32_t read_seconds(const MRopeArgs& args, int64_t row) {
  constexpr uint32_t kOneSecond = 0x3f800000;
  if (args.seconds.address == 0) return kOneSecond;
  return static_cast<uint32_t>(view_global_tensor<int32_t>(args.seconds).GetValue(row));
}

}  // namespace serveops::ascend
