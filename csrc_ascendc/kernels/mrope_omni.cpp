// mrope_positions for the Omni models. As in mrope.cpp, each core scans from the start and writes
// only its partition. It scans ahead to the end of the next item, and then emits the preceding text
// and the item's segments, one span at a time.
#include "csrc_ascendc/arguments/positions.h"
#include "csrc_ascendc/device/core/float_bits.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/int_stream.h"
#include "csrc_ascendc/device/positions/mrope_inputs.h"
#include "csrc_ascendc/device/positions/mrope_tokens.h"
#include "csrc_ascendc/device/positions/mrope_writer.h"

namespace serveops::ascend {

class OmniKernel {
 public:
  __aicore__ inline explicit OmniKernel(const MRopeArgs& args)
      : args_(args),
        rule_{args.is_fractional != 0, args.audio_in_video != 0, args.positions_per_second,
              args.positions_per_chunk, args.audio_window},
        partition_(get_core_partition(args.grid).columns),
        is_last_core_(partition_.end == args.tokens.element_count),
        scanner_(args),
        writer_(args, partition_),
        cursor_(rule_) {}

  __aicore__ inline void write_positions() {
    check_prompts(args_, error_);
    for (int32_t queue_index = 0; queue_index < kOmniQueueCount; ++queue_index) {
      for (int64_t row = 0; row < get_row_count(queue_index); ++row) {
        remaining_token_counts_[queue_index] += read_item(queue_index, row).count_tokens();
        if (remaining_token_counts_[queue_index] == 0) next_rows_[queue_index] = row + 1;
      }
    }
    // A float32 delta is one word, and an int64 delta two.
    const int64_t words_per_delta = args_.deltas.item_bytes / 4;
    deltas_.open_output(
        {is_last_core_ ? args_.deltas.address : 0, args_.deltas.element_count * words_per_delta, 4},
        0);
    for (int64_t prompt_start = 0; prompt_index_ <= args_.prompt_count; ++prompt_index_) {
      if (!is_last_core_ && prompt_start >= partition_.end) break;
      // An extra iteration writes zeros after the last prompt, or from the first error on.
      const bool is_tail = prompt_index_ == args_.prompt_count;
      prompt_tokens_ = {prompt_start, is_tail ? partition_.end
                                      : error_.has_error()
                                          ? prompt_start
                                          : get_prompt_end(args_, prompt_index_, prompt_start)};
      if (is_tail) prompt_tokens_.begin = writer_.get_unwritten_range().begin;
      scan_prompt(is_tail);
      prompt_start = error_.has_error() ? 0 : prompt_tokens_.end;
      const int64_t delta = rule_.is_fractional ? get_float_bits(cursor_.get_delta().as_float)
                                                : cursor_.get_delta().as_int;
      for (int64_t word_index = 0; word_index < words_per_delta && !is_tail; ++word_index)
        deltas_.append_value(delta >> 32 * word_index);
    }
    deltas_.flush_values();
    for (int32_t queue_index = 0; is_last_core_ && queue_index < kOmniQueueCount; ++queue_index) {
      if (remaining_token_counts_[queue_index] == 0) continue;
      error_.record_queue_error(queue_index, ErrorCode::kImageUnused, next_rows_[queue_index],
                                remaining_token_counts_[queue_index]);
    }
    error_.report_error(args_.faults);
  }

 private:
  __aicore__ inline int64_t get_row_count(int32_t queue_index) const {
    return args_.queues[queue_index].element_count / (queue_index == kAudios ? 1 : 3);
  }

  __aicore__ inline OmniItem read_item(int32_t queue_index, int64_t row) {
    OmniItem item;
    if (queue_index == kAudios) {
      const int64_t audio_length = read_int(args_.queues[kAudios], row);
      if (is_in_range(audio_length, kMaxInt32 + 1)) {
        item.audio_token_count = rule_.count_audio_tokens(audio_length);
      } else {
        error_.record_error(ErrorCode::kAudioLength, row, audio_length);
      }
      return item;
    }
    const GridShape shape = read_grid_shape(args_, queue_index, row, error_);
    item.frame_count = static_cast<int32_t>(shape.sizes[0]);
    item.height = static_cast<int32_t>(shape.sizes[1]);
    item.width = static_cast<int32_t>(shape.sizes[2]);
    if (queue_index == kVideos && args_.seconds.address != 0)
      item.seconds = view_global_tensor<float>(args_.seconds).GetValue(row);
    if (item.frame_count == 0 || item.has_valid_times(rule_)) return item;
    error_.record_error(ErrorCode::kSeconds, row, get_float_bits(item.seconds));
    return OmniItem();
  }

  __aicore__ inline void scan_prompt(bool is_tail) {
    const int64_t end = min_int64(prompt_tokens_.end, partition_.end);
    cursor_ = OmniCursor(rule_);
    item_end_ = prompt_tokens_.begin;
    next_text_span_index_ = OmniText::kSpanCount;
    item_ = OmniItem();
    segments_ = OmniSegmentIterator();
    TokenRun run{kMaskedToken, is_tail ? end : prompt_tokens_.begin};
    // `pending_span` is indexed from its next token, so its `end` is its remaining token count.
    PositionSpan pending_span{};
    for (int64_t token = prompt_tokens_.begin; token < end;) {
      if (token == run.end) {
        run = args_.mask.address != 0 ? scanner_.find_run(token, end) : TokenRun{kTextToken, end};
      }
      PositionSpan span = PositionSpan::make_zero_span(run.end);
      if (run.kind != kMaskedToken) {
        while (pending_span.end == 0 && !error_.has_error()) pending_span = take_next_span();
        if (error_.has_error()) return;
        span = pending_span;
        span.origin += token;
        span.end = min_int64(token + pending_span.end, run.end);
        pending_span.origin -= span.end - token;
        pending_span.end -= span.end - token;
      }
      writer_.write_span(span);
      token = span.end;
    }
  }

  // Returns the next span of unmasked tokens, which may be empty.
  __aicore__ inline PositionSpan take_next_span() {
    if (next_text_span_index_ < OmniText::kSpanCount) {
      const OmniLinearSpan& text_span = text_.spans[next_text_span_index_++];
      return PositionSpan::make_linear_span(-text_span.skipped_step_count, text_span.token_count,
                                            text_span.first_position, text_span.step);
    }
    const OmniSegment segment = segments_.take_next_segment(rule_, item_, origin_);
    if (segment.token_count == 0) scan_next_item();
    if (segment.is_audio)
      return PositionSpan::make_linear_span(-segment.first_token, segment.token_count, origin_, 1);
    const OmniPosition time = origin_.add_time(item_.get_frame_time(rule_, segment.frame_index));
    return {-segment.first_token, segment.token_count, time, origin_, 0, item_.width};
  }

  __aicore__ inline void scan_next_item() {
    int64_t text_count = 0, padding_count = 0, placeholder_counts[kOmniQueueCount] = {},
            run_start = -1;
    while (item_end_ < prompt_tokens_.end) {
      const TokenRun run = scanner_.find_run(item_end_, prompt_tokens_.end);
      if (run.kind == kUnknownToken) {
        return error_.record_error(ErrorCode::kOmniTokenType, prompt_index_,
                                   read_int(args_.tokens, item_end_));
      }
      if (run.kind == kTextToken) {
        if (run_start >= 0) break;
        text_count += run.end - item_end_;
        int64_t padding_start = run.end;
        while (padding_start > item_end_ && read_int(args_.input_ids, padding_start - 1) == -1) {
          --padding_start;
        }
        padding_count = run.end - padding_start + (padding_start == item_end_ ? padding_count : 0);
      } else if (run.kind != kMaskedToken) {
        if (run_start < 0) run_start = item_end_ - prompt_tokens_.begin;
        placeholder_counts[run.kind] += run.end - item_end_;
      }
      item_end_ = run.end;
    }
    if (!rule_.is_valid_run(placeholder_counts))
      error_.record_error(ErrorCode::kMixedRun, prompt_index_, run_start);
    item_ = OmniItem();
    for (int32_t queue_index = 0; queue_index < kOmniQueueCount; ++queue_index) {
      if (placeholder_counts[queue_index] > 0)
        take_queue_row(queue_index, placeholder_counts[queue_index], run_start);
    }
    if (error_.has_error()) return;
    text_ = cursor_.advance_over_text(text_count, padding_count, item_);
    origin_ = cursor_.advance_over_item(item_);
    next_text_span_index_ = 0;
    segments_ = OmniSegmentIterator();
  }

  // Adds the queue's next row to `item_`, and skips the padding rows after it.
  __aicore__ inline void take_queue_row(int32_t queue_index, int64_t placeholder_count,
                                        int64_t run_start) {
    int64_t& row = next_rows_[queue_index];
    if (row == get_row_count(queue_index))
      return error_.record_queue_error(queue_index, ErrorCode::kNoImageGrid, prompt_index_,
                                       run_start);
    for (const int64_t first_row = row; row < get_row_count(queue_index); ++row) {
      const OmniItem row_item = read_item(queue_index, row);
      if (row != first_row) {
        if (row_item.count_tokens() > 0) break;
        continue;
      }
      if (row_item.count_tokens() != placeholder_count)
        error_.record_queue_error(queue_index, ErrorCode::kImageRun, prompt_index_, row);
      if (queue_index != kAudios) item_ = row_item;
      item_.audio_token_count = row_item.audio_token_count;
    }
    remaining_token_counts_[queue_index] -= placeholder_count;
  }

  const MRopeArgs& args_;
  const OmniRule rule_;
  const Range partition_;
  const bool is_last_core_;
  DeferredError error_;
  TokenScanner scanner_;
  PositionWriter<true> writer_;
  IntStream<int32_t> deltas_;
  int64_t next_rows_[kOmniQueueCount] = {}, remaining_token_counts_[kOmniQueueCount] = {};

  int64_t prompt_index_ = 0;
  Range prompt_tokens_;
  int64_t item_end_;  // The first token after the current item.
  OmniCursor cursor_;
  OmniText text_;
  int32_t next_text_span_index_;  // An index into `text_.spans`.
  OmniItem item_;
  OmniPosition origin_{};
  OmniSegmentIterator segments_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_mrope_omni(MRopeArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  serveops::ascend::OmniKernel(args).write_positions();
}
