// Scans to the end of the next item, then writes the text before the item and its segments.
#include <type_traits>

#include "csrc_common/ops/positions/omni.h"
#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {
namespace {

Span get_prompt_span(const OmniParams& params, int64_t prompt_index) {
  if (params.cu_seqlens) return Span::create(params.cu_seqlens, prompt_index, params.token_count);
  const int64_t length = params.token_count / params.prompt_count;
  return {prompt_index * length, (prompt_index + 1) * length};
}

template <class Value>
class PositionWriter {
 public:
  explicit PositionWriter(const OmniParams& params) : params_(params), rule_(params.rule) {}

  Fault write_all_prompts() {
    for (int queue_index = 0; queue_index < kOmniQueueCount; ++queue_index)
      skip_padding(queue_index);
    for (int64_t prompt_index = 0; prompt_index < params_.prompt_count; ++prompt_index) {
      if (const Fault fault = write_prompt(prompt_index, get_prompt_span(params_, prompt_index)))
        return fault;
    }
    write_zeros(params_.token_count);
    Fault fault;
    for (int queue_index = 0; queue_index < kOmniQueueCount; ++queue_index) {
      fault.keep_first_fault(params_.check_unused_rows(queue_index, next_rows_[queue_index]));
    }
    return fault;
  }

 private:
  Fault write_prompt(int64_t prompt_index, const Span& span) {
    OmniCursor cursor(rule_);
    for (int64_t token = span.start; token < span.end;) {
      int64_t text_token_count = 0, padding_count = 0, placeholder_counts[kOmniQueueCount] = {};
      for (int kind; token < span.end && (kind = params_.get_token_kind(token)) >= kOmniText;
           ++token) {
        if (kind == kOmniMasked) continue;
        ++text_token_count;
        padding_count = params_.is_padding(token) ? padding_count + 1 : 0;
      }
      const int64_t run_start = token - span.start;
      for (int kind; token < span.end && (kind = params_.get_token_kind(token)) != kOmniText;
           ++token) {
        placeholder_counts[kImages] += kind == kImages;
        placeholder_counts[kVideos] += kind == kVideos;
        placeholder_counts[kAudios] += kind == kAudios;
      }
      Fault fault;
      const OmniItem item =
          params_.match_run(placeholder_counts, next_rows_, prompt_index, run_start, fault);
      if (fault) return fault;
      for (int queue_index = 0; queue_index < kOmniQueueCount; ++queue_index) {
        if (placeholder_counts[queue_index] > 0)
          ++next_rows_[queue_index], skip_padding(queue_index);
      }
      for (const OmniLinearSpan& text_span :
           cursor.advance_over_text(text_token_count, padding_count, item).spans) {
        write_linear_span(text_span);
      }
      write_item(item, cursor.advance_over_item(item));
    }
    write_zeros(span.end);
    params_.store_position(params_.deltas, prompt_index, cursor.get_delta());
    return {};
  }

  void skip_padding(int queue_index) {
    Fault ignored_fault;
    int64_t& row = next_rows_[queue_index];
    while (row < params_.get_row_count(queue_index) &&
           !params_.read_item(queue_index, row, ignored_fault).count_tokens()) {
      ++row;
    }
  }

  void write_item(const OmniItem& item, const OmniPosition& origin) {
    OmniSegmentIterator segments;
    for (OmniSegment segment;
         (segment = segments.take_next_segment(rule_, item, origin)).token_count > 0;) {
      if (segment.is_audio) {
        write_linear_span({origin, segment.token_count, 1, segment.first_token});
        continue;
      }
      const OmniPosition frame_position =
          origin.add_time(item.get_frame_time(rule_, segment.frame_index));
      int64_t grid_row = segment.first_token / item.width,
              column = segment.first_token % item.width;
      for (int64_t index = 0; index < segment.token_count; ++index) {
        write_unmasked_token(frame_position, origin.add_steps(grid_row), origin.add_steps(column));
        if (++column == item.width) column = 0, ++grid_row;
      }
    }
  }

  void write_linear_span(const OmniLinearSpan& span) {
    for (int64_t index = 0; index < span.token_count; ++index) {
      const OmniPosition position = span.get_position(index);
      write_unmasked_token(position, position, position);
    }
  }

  // Writes the next token that is not masked. The scan in write_prompt guarantees that it exists.
  SERVEOPS_INLINE void write_unmasked_token(OmniPosition t, OmniPosition h, OmniPosition w) {
    while (!params_.is_unmasked(written_count_)) write_token(0, 0, 0);
    if constexpr (std::is_same_v<Value, float>) {
      write_token(t.as_float, h.as_float, w.as_float);
    } else {
      write_token(t.as_int, h.as_int, w.as_int);
    }
  }

  void write_zeros(int64_t end) {
    while (written_count_ < end) write_token(0, 0, 0);
  }

  SERVEOPS_INLINE void write_token(Value t, Value h, Value w) {
    Value* out = reinterpret_cast<Value*>(params_.out) + written_count_++;
    out[0] = t, out[params_.token_count] = h, out[2 * params_.token_count] = w;
  }

  const OmniParams params_;
  const OmniRule rule_;
  int64_t next_rows_[kOmniQueueCount] = {};
  int64_t written_count_ = 0;
};

Fault check_arguments(const OmniParams& params) {
  Fault fault;
  for (int64_t prompt_index = 0; params.cu_seqlens && prompt_index < params.prompt_count;
       ++prompt_index) {
    const Span span = get_prompt_span(params, prompt_index);
    if (span.is_invalid)
      return Fault::create(params.op, ErrorCode::kBoundary, prompt_index, span.invalid_value);
  }
  for (int queue_index = 0; queue_index < kOmniQueueCount; ++queue_index) {
    for (int64_t row = 0; row < params.get_row_count(queue_index); ++row)
      params.read_item(queue_index, row, fault);
  }
  for (int64_t prompt_index = 0; params.has_token_types && prompt_index < params.prompt_count;
       ++prompt_index) {
    const Span span = get_prompt_span(params, prompt_index);
    for (int64_t token = span.start; token < span.end && !fault; ++token) {
      fault = params.check_token_type(prompt_index, token);
    }
  }
  return fault;
}

}  // namespace

Fault launch_op(const OmniParams& params, Threads) {
  if (const Fault fault = check_arguments(params)) return fault;
  return params.rule.is_fractional ? PositionWriter<float>(params).write_all_prompts()
                                   : PositionWriter<int64_t>(params).write_all_prompts();
}

}  // namespace serveops::cpu
