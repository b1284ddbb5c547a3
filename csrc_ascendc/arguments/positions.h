// Arguments of the position kernels.
#pragma once

#include "csrc_ascendc/arguments/common.h"

// mantissa * 2^exponent.
struct BinaryFloat {
  uint64_t mantissa;
  int64_t exponent;
};

// The members are documented in csrc_common/ops/positions/mrope.h and omni.h.
struct MRopeArgs {
  CoreGrid grid;  // One row of tokens.
  GmArray tokens, mask, cu_seqlens, seconds, deltas, out;
  GmArray input_ids;  // Omni only. `tokens` may be token types.
  GmArray queues[3];  // Image grids, video grids and audio lengths.
  // The token values of images, videos, audio and text, and the mask value that hides a token.
  // get_position_ids has its two markers first. Bit k of `compared_kinds` enables value k.
  int64_t token_values[5];
  int64_t prompt_count, prompt_length, spatial_merge, temporal_merge;
  int64_t axis_stride, token_stride;
  BinaryFloat tokens_per_second;
  int32_t time_bits;  // The precision of frame times, or 0 for one step per frame.
  int32_t compared_kinds, between_markers, split_frames;
  int32_t is_fractional, audio_in_video, audio_is_text;
  float positions_per_second;
  int64_t positions_per_chunk, audio_window;
  FaultTarget faults;
};
