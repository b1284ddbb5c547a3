// The image or video grids, and how many of their placeholder tokens have been consumed.
#pragma once

#include "csrc_ascendc/device/positions/mrope_inputs.h"
#include "csrc_ascendc/shared/frame_time.h"

namespace serveops::ascend {

// `block_count` equal blocks of placeholder tokens. A padding row or an invalid grid has none.
struct GridBlocks {
  int64_t block_count = 0, tokens_per_block = 1, tokens_per_frame = 1, width = 1;
  int64_t position_increment = 0;  // The cursor's increment for each block.
  FrameTimeScale time_scale;

  __aicore__ inline GridBlocks() {}
};

struct GridQueue {
  int64_t row = -1;
  GridBlocks grid;                   // `grid.block_count` counts the unfinished blocks.
  int64_t consumed_token_count = 0;  // Tokens of the current block.
  int64_t remaining_token_count = 0;

  __aicore__ inline GridQueue() {}
};

__aicore__ inline GridBlocks read_grid(const MRopeArgs& args, int32_t queue_index, int64_t row,
                                       DeferredError& error) {
  GridBlocks grid;
  const GridShape shape = read_grid_shape(args, queue_index, row, error);
  const int64_t frame_count = shape.sizes[0], height = shape.sizes[1], width = shape.sizes[2];
  if (frame_count == 0) return grid;
  const bool splits_frames = queue_index == kVideos && args.split_frames;
  const int64_t frames_per_block = splits_frames ? 1 : frame_count;
  int64_t last_step = frames_per_block - 1;
  if (queue_index == kVideos && args.time_bits != 0) {
    const uint32_t seconds_bits = read_seconds(args, row);
    grid.time_scale = FrameTimeScale(seconds_bits, args.tokens_per_second, args.time_bits);
    last_step = grid.time_scale.compute_step(last_step);
    if (last_step < 0) {
      error.record_error(ErrorCode::kSeconds, row, seconds_bits);
      return grid;
    }
  }
  grid.block_count = splits_frames ? frame_count : 1;
  grid.tokens_per_frame = height * width;
  grid.tokens_per_block = frames_per_block * grid.tokens_per_frame;
  grid.width = width;
  grid.position_increment = max_int64(last_step + 1, max_int64(height, width));
  return grid;
}

}  // namespace serveops::ascend
