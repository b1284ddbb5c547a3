// M-RoPE positions: the parameters shared by mrope_positions and get_position_ids.
#pragma once

#include "csrc_common/core/fault.h"
#include "csrc_common/core/host.h"

namespace serveops {

// Tokens are counted in 32 bits. The other limits keep every cursor inside 64 bits.
constexpr int64_t kMaxMRopeTokens = (int64_t{1} << 32) - 1;
constexpr int64_t kMaxGrids = int64_t{1} << 25;
constexpr double kMaxTimeStep = int64_t{1} << 36;

constexpr int64_t kVisionStartId = 151652, kVisionEndId = 151653;

// The values of mm_token_type_ids, and one more for tokens that are skipped.
enum TokenKind : int { kText = 0, kImage = 1, kVideo = 2, kMasked = 3 };

// Equal blocks of placeholders. `block_count` is 0 for a padding row and for an invalid row.
struct Grid {
  uint32_t block_count = 0, tokens_per_block = 1, height = 1, width = 1;
  int64_t position_increment = 0;  // The cursor's increment for each block.
  double frame_interval = -1;      // The time between frames; negative for one step per frame.

  SERVEOPS_INLINE int64_t count_tokens() const { return int64_t{block_count} * tokens_per_block; }
};

struct MRopeParams {
  Op op;
  Ints tokens;  // Ids, or token types if `has_token_types`.
  int64_t image_value, video_value;
  bool has_token_types;
  bool uses_markers;  // get_position_ids: markers delimit the image tokens.
  const void* mask;
  int mask_bytes;

  int64_t token_count, prompt_count;
  Ints cu_seqlens;
  Divider prompt_length;  // Used without cu_seqlens.

  Ints grids[2];  // The image queue, then the video queue.
  int64_t grid_counts[2];
  const float* seconds;
  uint32_t spatial_merge, temporal_merge;
  double tokens_per_second;  // Negative for one step per frame.
  bool split_frames, double_time;

  char* out;
  int out_bytes;
  int64_t axis_stride, token_stride;  // In elements.
  int64_t* deltas;

  SERVEOPS_INLINE Fault make_queue_fault(ErrorCode image_error_code, int queue_index, int64_t row,
                                         int64_t value) const {
    return Fault::create(
        op, static_cast<ErrorCode>(static_cast<int>(image_error_code) + queue_index), row, value);
  }

  // Returns the fault of a placeholder `token` that has no grid. With `uses_markers`, the message
  // omits the hint about mm_token_type_ids, which get_position_ids does not take.
  SERVEOPS_INLINE Fault make_missing_grid_fault(int queue_index, int64_t prompt_index,
                                                int64_t token) const {
    return make_queue_fault(uses_markers ? ErrorCode::kNoMarkedGrid : ErrorCode::kNoImageGrid,
                            queue_index, prompt_index, token);
  }

  SERVEOPS_INLINE double get_frame_time(uint32_t frame_index, double frame_interval) const {
    if (frame_interval < 0) return frame_index;
    return double_time ? frame_index * frame_interval
                       : static_cast<float>(frame_index) * static_cast<float>(frame_interval);
  }

  SERVEOPS_INLINE int64_t get_frame_offset(uint32_t frame_index, double frame_interval) const {
    return frame_interval < 0 ? frame_index
                              : static_cast<int64_t>(get_frame_time(frame_index, frame_interval));
  }

  SERVEOPS_INLINE Grid read_grid(int queue_index, int64_t row, Fault& first_fault) const {
    const Ints grid_thw = queue_index ? grids[1] : grids[0];
    const int64_t t = grid_thw[3 * row], h = grid_thw[3 * row + 1], w = grid_thw[3 * row + 2];
    const bool has_timestamps = queue_index == 1 && tokens_per_second >= 0;
    const float grid_seconds = has_timestamps && seconds ? seconds[row] : 1.0f;
    if ((t | h | w) == 0) return {};

    const uint32_t frame_merge_size = queue_index == 1 && t > 1 ? temporal_merge : 1;
    const uint32_t frame_count = divide_by_merge(t, frame_merge_size);
    const uint32_t height = divide_by_merge(h, spatial_merge),
                   width = divide_by_merge(w, spatial_merge);
    const uint64_t tokens_per_frame = uint64_t{height} * width;
    const bool is_too_large =
        tokens_per_frame > kMaxInt32 || tokens_per_frame * frame_count > kMaxInt32;
    if (frame_count == 0 || tokens_per_frame == 0 || is_too_large) {
      const int64_t invalid_size = !frame_count ? t
                                   : !height    ? h
                                   : !width     ? w
                                                : max_int64(t, max_int64(h, w));
      first_fault.keep_first_fault(
          make_queue_fault(ErrorCode::kImageGrid, queue_index, row, invalid_size));
      return {};
    }

    Grid grid;
    const uint32_t frames_per_block = queue_index == 1 && split_frames ? 1 : frame_count;
    if (has_timestamps) {
      grid.frame_interval = double_time ? grid_seconds * tokens_per_second
                                        : grid_seconds * static_cast<float>(tokens_per_second);
      if (!(grid_seconds >= 0 &&
            get_frame_time(frames_per_block - 1, grid.frame_interval) < kMaxTimeStep)) {
        first_fault.keep_first_fault(
            Fault::create_with_float(op, ErrorCode::kSeconds, row, grid_seconds));
        return {};
      }
    }
    grid.block_count = frames_per_block == frame_count ? 1 : frame_count;
    grid.tokens_per_block = frames_per_block * static_cast<uint32_t>(tokens_per_frame);
    grid.height = height;
    grid.width = width;
    grid.position_increment = max_int64(
        get_frame_offset(frames_per_block - 1, grid.frame_interval) + 1, max_int64(height, width));
    return grid;
  }

  // Returns `size / merge_size`, or 0 if that is not a positive integer below 2^31.
  SERVEOPS_INLINE static uint32_t divide_by_merge(int64_t size, uint32_t merge_size) {
    const uint32_t quotient = static_cast<uint32_t>(size) / merge_size;
    return size <= kMaxInt32 && int64_t{quotient} * merge_size == size ? quotient : 0;
  }
};
SERVEOPS_DECLARE_KERNELS(MRopeParams)
SERVEOPS_DECLARE_CUDA_WORKSPACE(MRopeParams)

// Calls `body` with the attention mask as a pointer to integers of `params.mask_bytes` bytes.
template <class Body>
SERVEOPS_INLINE void dispatch_mask_type(const MRopeParams& params, Body body) {
  switch (params.mask_bytes) {
    case 1:
      return body(static_cast<const uint8_t*>(params.mask));
    case 2:
      return body(static_cast<const uint16_t*>(params.mask));
    case 4:
      return body(static_cast<const uint32_t*>(params.mask));
    default:
      return body(static_cast<const uint64_t*>(params.mask));
  }
}

inline int64_t count_grids(const Argument& grid_view) {
  if (!grid_view || (grid_view.rank == 1 && grid_view.sizes[0] == 0)) return 0;
  if (grid_view.rank != 2 || grid_view.sizes[1] != 3) grid_view.reject_shape("shape [N, 3]");
  if (grid_view.sizes[0] > 0) grid_view.expect_ints();  // An empty tensor is float by default.
  if (grid_view.sizes[0] > kMaxGrids) grid_view.reject_shape("at most 2^25 rows");
  return grid_view.sizes[0];
}

// Returns the parameters for one prompt of `input_ids_view`, with no videos and one step per frame.
inline MRopeParams create_mrope_params(const Argument& input_ids_view) {
  if (input_ids_view.get_element_count() > kMaxMRopeTokens)
    input_ids_view.reject_shape("fewer than 2^32 tokens");
  MRopeParams params{};
  params.op = input_ids_view.op;
  params.token_count = input_ids_view.get_element_count();
  params.prompt_count = 1;
  params.prompt_length = Divider::create(input_ids_view.sizes[input_ids_view.rank - 1]);
  params.temporal_merge = 1;
  params.tokens_per_second = -1;
  return params;
}

}  // namespace serveops
