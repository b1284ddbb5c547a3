// The Omni models' positions of text, audio and frames. It compiles for the host, CUDA and AscendC.
//
// A prompt alternates text and items. An item is one run of placeholders: an image, a video, an
// audio clip, or a video with its audio. The text tokens next to an item are its markers.
#pragma once

#include "csrc_common/core/portable.h"

namespace serveops {

// The queues of an Omni call, in the order of their token types.
constexpr int kImages = 0, kVideos = 1, kAudios = 2, kOmniQueueCount = 3;

// Qwen2.5-Omni counts in integers and Qwen3-Omni in float32. Both are computed.
struct OmniPosition {
  int64_t as_int;
  float as_float;

  SERVEOPS_INLINE OmniPosition add_steps(int64_t step_count) const {
    return {as_int + step_count, as_float + static_cast<float>(step_count)};
  }

  SERVEOPS_INLINE OmniPosition add_time(float time) const {
    return {as_int + static_cast<int64_t>(time), as_float + time};
  }

  SERVEOPS_INLINE OmniPosition compute_max_position(const OmniPosition& other) const {
    return {max_int64(as_int, other.as_int), as_float > other.as_float ? as_float : other.as_float};
  }
};

struct OmniRule {
  bool is_fractional;  // Qwen3-Omni's rule, and otherwise Qwen2.5-Omni's.
  bool audio_in_video;
  float positions_per_second;
  int64_t positions_per_chunk;  // Qwen2.5-Omni's video and audio alternate in such chunks.
  int64_t audio_window;         // Qwen3-Omni's encoder makes 13 tokens of two such windows.

  // Returns the placeholder count of an audio clip with `feature_length` frames of features.
  SERVEOPS_INLINE int64_t count_audio_tokens(int64_t feature_length) const {
    if (!is_fractional) return (feature_length + 1) / 4;
    const int64_t block_count = feature_length / (2 * audio_window);
    return 13 * block_count + ceil_div(feature_length - block_count * 2 * audio_window, 8);
  }

  // Whether one run may hold `placeholder_counts` placeholders of each queue.
  SERVEOPS_INLINE bool is_valid_run(const int64_t (&placeholder_counts)[kOmniQueueCount]) const {
    if (placeholder_counts[kImages] > 0)
      return placeholder_counts[kVideos] + placeholder_counts[kAudios] == 0;
    return audio_in_video || placeholder_counts[kVideos] == 0 || placeholder_counts[kAudios] == 0;
  }
};

// An audio-only item has no frames. The item of a padding row or an invalid row has no tokens.
struct OmniItem {
  int32_t frame_count = 0, height = 1, width = 1;
  float seconds = 1;
  int64_t audio_token_count = 0;

  SERVEOPS_INLINE OmniItem() {}
  SERVEOPS_INLINE int32_t get_tokens_per_frame() const { return height * width; }
  SERVEOPS_INLINE int32_t count_visual_tokens() const {
    return frame_count * get_tokens_per_frame();
  }
  SERVEOPS_INLINE int64_t count_tokens() const { return count_visual_tokens() + audio_token_count; }

  // Returns the marker count on each side of the item: one for vision, and one for audio.
  SERVEOPS_INLINE int count_markers() const {
    return (frame_count > 0 ? 1 : 0) + (audio_token_count > 0 ? 1 : 0);
  }

  SERVEOPS_INLINE float get_frame_time(const OmniRule& rule, int32_t frame_index) const {
    // The product must be rounded, so the compiler must not fuse it with a later addition.
#ifdef __CUDA_ARCH__
    return __fmul_rn(static_cast<float>(frame_index) * seconds, rule.positions_per_second);
#else
    const volatile float product =
        static_cast<float>(frame_index) * seconds * rule.positions_per_second;
    return product;
#endif
  }

  SERVEOPS_INLINE bool has_valid_times(const OmniRule& rule) const {
    return seconds >= 0 &&
           get_frame_time(rule, frame_count - 1) < static_cast<float>(int64_t{1} << 36);
  }

  // Returns the chunk index of the token of `frame_index` that is `token_distance` after a token
  // whose chunk index is `reference_chunk_index`. The frame time sets the index, but transformers
  // increments it at most once per token.
  SERVEOPS_INLINE int64_t get_chunk_index(const OmniRule& rule, int32_t frame_index,
                                          int64_t reference_chunk_index,
                                          int64_t token_distance) const {
    const int64_t time_chunk_index =
        static_cast<int64_t>(get_frame_time(rule, frame_index)) / rule.positions_per_chunk;
    return min_int64(time_chunk_index, reference_chunk_index + token_distance);
  }

  // Counts the audio tokens before the token that `get_chunk_index` describes. Video is first in a
  // tie.
  SERVEOPS_INLINE int64_t count_preceding_audio(const OmniRule& rule, const OmniPosition& origin,
                                                int32_t frame_index, int64_t reference_chunk_index,
                                                int64_t token_distance) const {
    if (!rule.is_fractional) {
      return min_int64(get_chunk_index(rule, frame_index, reference_chunk_index, token_distance) *
                           rule.positions_per_chunk,
                       audio_token_count);
    }
    // Positions are compared after rounding to float32, which can only add ties.
    const float frame_time = get_frame_time(rule, frame_index),
                position = origin.add_time(frame_time).as_float;
    int64_t audio_count = min_int64(static_cast<int64_t>(frame_time) + 1, audio_token_count);
    while (audio_count > 0 && origin.add_steps(audio_count - 1).as_float >= position) --audio_count;
    return audio_count;
  }
};

// Tokens with the same position on every axis, which increases by `step`, 0 or 1, from
// `first_position`.
struct OmniLinearSpan {
  OmniPosition first_position;
  int64_t token_count;
  int32_t step;
  int64_t skipped_step_count = 0;  // Added to each index before the float32 sum, which rounds once.

  SERVEOPS_INLINE OmniPosition get_position(int64_t index) const {
    return first_position.add_steps((skipped_step_count + index) * step);
  }
};

// The text between two items: the first's end markers, plain text, and the second's start markers.
// The last span holds the output positions, one for each id of -1 at the end of the prompt.
struct OmniText {
  static constexpr int kOutputSpanIndex = 3, kSpanCount = 4;
  OmniLinearSpan spans[kSpanCount];
};

// The next position in one prompt. Sums use transformers' order, so that they round identically.
class OmniCursor {
 public:
  SERVEOPS_INLINE explicit OmniCursor(const OmniRule& rule) : rule_(rule) {}

  // Returns the spans of `token_count` text tokens, and advances the cursor past them. `next_item`
  // has no tokens at the end of the prompt. The text ends with `padding_count` ids of -1. At the
  // end of the prompt, those ids get output positions, which are the token index plus the delta.
  SERVEOPS_INLINE OmniText advance_over_text(int64_t token_count, int64_t padding_count,
                                             const OmniItem& next_item) {
    const int64_t output_count =
        next_item.count_markers() == 0 ? min_int64(padding_count, token_count) : 0;
    token_count -= output_count;
    const int64_t end_marker_count = min_int64(marker_count_, token_count);
    const int64_t start_marker_count =
        min_int64(next_item.count_markers(), token_count - end_marker_count);
    const int32_t marker_step = rule_.is_fractional ? 1 : 0;
    OmniText text{{{{}, end_marker_count, marker_step},
                   {{}, token_count - end_marker_count - start_marker_count, 1},
                   {{}, start_marker_count, marker_step}}};
    for (int index = 0; index < OmniText::kOutputSpanIndex; ++index) {
      OmniLinearSpan& text_span = text.spans[index];
      text_span.first_position = next_position_;
      if (text_span.token_count == 0) continue;
      const OmniPosition last_position = text_span.get_position(text_span.token_count - 1);
      max_position_ = max_position_.compute_max_position(last_position);
      next_position_ = index == 0 ? last_position.add_steps(1)
                                  : text_span.first_position.add_steps(
                                        (text_span.token_count - 1) * text_span.step + 1);
    }
    token_count_ += token_count;
    text.spans[OmniText::kOutputSpanIndex] = {get_delta(), output_count, 1, token_count_};
    return text;
  }

  // Returns the item's origin. If not null, `frame_chunk_indices` receives the chunk index before
  // each frame's first token.
  SERVEOPS_INLINE OmniPosition advance_over_item(const OmniItem& item,
                                                 int32_t* frame_chunk_indices = nullptr) {
    const OmniPosition origin = next_position_;
    marker_count_ = item.count_markers();
    if (marker_count_ == 0) return origin;
    const OmniPosition audio_end = origin.add_steps(item.audio_token_count - 1);
    OmniPosition last_position = audio_end;
    if (item.frame_count > 0) {
      const OmniPosition visual_end =
          origin.add_time(item.get_frame_time(rule_, item.frame_count - 1))
              .compute_max_position(origin.add_steps(max_int64(item.height, item.width) - 1));
      max_position_ = max_position_.compute_max_position(visual_end);
      if (item.audio_token_count == 0 || !has_trailing_audio(item, frame_chunk_indices))
        last_position = visual_end;
    }
    // Text continues from the item's last token, which need not have the largest position.
    if (item.audio_token_count > 0) max_position_ = max_position_.compute_max_position(audio_end);
    next_position_ = last_position.add_steps(1);
    token_count_ += item.count_tokens();
    return origin;
  }

  SERVEOPS_INLINE OmniPosition get_delta() const {
    return max_position_.add_steps(1).add_steps(-token_count_);
  }

 private:
  SERVEOPS_INLINE bool has_trailing_audio(const OmniItem& item,
                                          int32_t* frame_chunk_indices) const {
    int64_t reference_chunk_index = -1;
    for (int32_t frame_index = 0; !rule_.is_fractional; ++frame_index) {
      if (frame_chunk_indices != nullptr)
        frame_chunk_indices[frame_index] = static_cast<int32_t>(reference_chunk_index);
      if (frame_index == item.frame_count - 1) break;
      reference_chunk_index = item.get_chunk_index(rule_, frame_index, reference_chunk_index,
                                                   item.get_tokens_per_frame());
    }
    return item.count_preceding_audio(rule_, next_position_, item.frame_count - 1,
                                      reference_chunk_index,
                                      item.get_tokens_per_frame()) < item.audio_token_count;
  }

  OmniRule rule_;
  OmniPosition next_position_{0, 0}, max_position_{-1, -1};
  int64_t token_count_ = 0;
  int marker_count_ = 0;  // The previous item's marker count.
};

// The tokens [first_token, first_token + token_count) of an item's audio, or of one frame.
struct OmniSegment {
  bool is_audio;
  int32_t frame_index;
  int64_t first_token, token_count;
};

// Iterates over the segments of an item, in the order in which transformers interleaves them.
class OmniSegmentIterator {
 public:
  SERVEOPS_INLINE OmniSegmentIterator() {}

  // Returns the next segment of `item`, or an empty segment if none remains.
  SERVEOPS_INLINE OmniSegment take_next_segment(const OmniRule& rule, const OmniItem& item,
                                                const OmniPosition& origin) {
    const bool is_interleaving =
        frame_index_ < item.frame_count && audio_offset_ < item.audio_token_count;
    const int64_t audio_end =
        is_interleaving ? item.count_preceding_audio(rule, origin, frame_index_, chunk_index_, 1)
                        : item.audio_token_count;
    if (audio_offset_ < audio_end || frame_index_ == item.frame_count) {
      const OmniSegment segment{true, 0, audio_offset_, audio_end - audio_offset_};
      audio_offset_ = audio_end;
      return segment;
    }
    OmniSegment segment{false, frame_index_, frame_offset_,
                        item.get_tokens_per_frame() - frame_offset_};
    if (is_interleaving && !rule.is_fractional) {
      const int64_t chunk_index = item.get_chunk_index(rule, frame_index_, chunk_index_, 2);
      if (chunk_index == chunk_index_ + 2)
        segment.token_count = 1;  // The chunk index still lags the frame time.
      chunk_index_ = min_int64(chunk_index, chunk_index_ + 1);
    }
    frame_offset_ += segment.token_count;
    if (frame_offset_ == item.get_tokens_per_frame()) frame_offset_ = 0, ++frame_index_;
    return segment;
  }

 private:
  int32_t frame_index_ = 0;
  int64_t frame_offset_ = 0, audio_offset_ = 0, chunk_index_ = -1;
};

}  // namespace serveops
