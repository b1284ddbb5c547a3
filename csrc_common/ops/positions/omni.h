// M-RoPE positions for the Omni models, whose prompts hold audio too.
#pragma once

#include "csrc_common/ops/positions/mrope.h"
#include "csrc_common/ops/positions/omni_layout.h"

namespace serveops {

// The values of the argument `omni`.
enum OmniFamily : int { kNotOmni = 0, kQwen2_5Omni = 1, kQwen3Omni = 2 };

// The token kinds other than the placeholders of the queues.
constexpr int kOmniText = kOmniQueueCount, kOmniMasked = kOmniQueueCount + 1;
constexpr int64_t kAudioType = 3;

// `tokens_per_second` of the base is unused. The results are float32 if `rule.is_fractional`.
struct OmniParams : MRopeParams {
  OmniRule rule;
  Ints audio_seqlens;
  int64_t audio_count, audio_value;
  bool audio_is_text;  // True if there are no audio lengths and no video grids.
  Ints input_ids;      // The base's `tokens` may be token types.

  SERVEOPS_INLINE bool is_padding(int64_t token) const { return input_ids[token] == -1; }

  SERVEOPS_INLINE int64_t get_row_count(int queue_index) const {
    return queue_index == kImages   ? grid_counts[0]
           : queue_index == kVideos ? grid_counts[1]
                                    : audio_count;
  }

  SERVEOPS_INLINE bool is_unmasked(int64_t token) const {
    bool is_attended = true;
    if (mask)
      dispatch_mask_type(*this,
                         [&](const auto* mask_values) { is_attended = mask_values[token] != 0; });
    return is_attended;
  }

  SERVEOPS_INLINE int get_token_kind(int64_t token) const {
    const int64_t value = tokens[token];
    if (!is_unmasked(token)) return kOmniMasked;
    if (value == image_value) return kImages;
    if (value == video_value) return kVideos;
    return value == audio_value && !audio_is_text ? kAudios : kOmniText;
  }

  SERVEOPS_INLINE Fault check_token_type(int64_t prompt_index, int64_t token) const {
    if (!has_token_types || is_in_range(tokens[token], kAudioType + 1) || !is_unmasked(token))
      return {};
    return Fault::create(op, ErrorCode::kOmniTokenType, prompt_index, tokens[token]);
  }

  SERVEOPS_INLINE OmniItem read_item(int queue_index, int64_t row, Fault& first_fault) const {
    OmniItem item;
    if (queue_index == kAudios) {
      const int64_t length = audio_seqlens[row];
      if (is_in_range(length, kMaxInt32 + 1)) {
        item.audio_token_count = rule.count_audio_tokens(length);
      } else {
        first_fault.keep_first_fault(Fault::create(op, ErrorCode::kAudioLength, row, length));
      }
      return item;
    }
    const Grid grid = read_grid(queue_index, row, first_fault);
    if (grid.block_count == 0) return item;
    item.frame_count = grid.tokens_per_block / (grid.height * grid.width);
    item.height = grid.height;
    item.width = grid.width;
    if (queue_index == kVideos && seconds) item.seconds = seconds[row];
    if (item.has_valid_times(rule)) return item;
    first_fault.keep_first_fault(
        Fault::create_with_float(op, ErrorCode::kSeconds, row, item.seconds));
    return {};
  }

  // Returns the item of the run that starts at `token` of its prompt. `next_rows` holds each
  // queue's next row that is not padding, or the queue's row count.
  SERVEOPS_INLINE OmniItem match_run(const int64_t (&placeholder_counts)[kOmniQueueCount],
                                     const int64_t (&next_rows)[kOmniQueueCount],
                                     int64_t prompt_index, int64_t token,
                                     Fault& first_fault) const {
    if (!rule.is_valid_run(placeholder_counts))
      first_fault.keep_first_fault(Fault::create(op, ErrorCode::kMixedRun, prompt_index, token));
    OmniItem item;
    for (int queue_index = 0; queue_index < kOmniQueueCount && !first_fault; ++queue_index) {
      if (placeholder_counts[queue_index] == 0) continue;
      if (next_rows[queue_index] == get_row_count(queue_index)) {
        first_fault = make_queue_fault(ErrorCode::kNoImageGrid, queue_index, prompt_index, token);
        break;
      }
      const OmniItem queue_item = read_item(queue_index, next_rows[queue_index], first_fault);
      if (queue_item.count_tokens() != placeholder_counts[queue_index]) {
        first_fault.keep_first_fault(make_queue_fault(ErrorCode::kImageRun, queue_index,
                                                      prompt_index, next_rows[queue_index]));
      }
      if (queue_index == kAudios) {
        item.audio_token_count = queue_item.audio_token_count;
      } else {
        item = queue_item;
      }
    }
    return item;
  }

  SERVEOPS_INLINE Fault check_unused_rows(int queue_index, int64_t first_unused_row) const {
    Fault ignored_fault;
    int64_t token_count = 0;
    for (int64_t row = first_unused_row; row < get_row_count(queue_index); ++row) {
      token_count += read_item(queue_index, row, ignored_fault).count_tokens();
    }
    return token_count ? make_queue_fault(ErrorCode::kImageUnused, queue_index, first_unused_row,
                                          token_count)
                       : Fault{};
  }

  SERVEOPS_INLINE void store_position(void* output, int64_t index,
                                      const OmniPosition& position) const {
    if (rule.is_fractional) {
      static_cast<float*>(output)[index] = position.as_float;
    } else {
      static_cast<int64_t*>(output)[index] = position.as_int;
    }
  }
};
SERVEOPS_DECLARE_KERNELS(OmniParams)
SERVEOPS_DECLARE_CUDA_WORKSPACE(OmniParams)

inline int64_t count_audio_clips(const Argument& audio_seqlens_view) {
  if (!audio_seqlens_view || audio_seqlens_view.get_row_count() == 0) return 0;
  audio_seqlens_view.expect_ints();  // An empty tensor is float by default.
  if (audio_seqlens_view.sizes[0] > kMaxGrids) audio_seqlens_view.reject_shape("at most 2^25 rows");
  return audio_seqlens_view.sizes[0];
}

}  // namespace serveops
