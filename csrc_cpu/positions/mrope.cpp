// One pass over the tokens, a run of one kind at a time.
#include <algorithm>

#include "csrc_common/ops/positions/mrope.h"
#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {
namespace {

// The read position in the image or video grids.
struct GridQueue {
  int64_t row = -1;
  Grid grid;
  uint32_t remaining_block_count = 0, block_offset = 0;  // `block_offset` is in the current block.
};

template <class Id, class Position>
class PositionWriter {
 public:
  explicit PositionWriter(const MRopeParams& params)
      : params_(params),
        tokens_(static_cast<const Id*>(params.tokens.data)),
        out_(reinterpret_cast<Position*>(params.out)) {}

  Fault write_all_prompts() {
    int64_t end = 0;
    for (int64_t prompt_index = 0; prompt_index < params_.prompt_count; ++prompt_index) {
      const int64_t start = end;
      end = params_.cu_seqlens ? params_.cu_seqlens[prompt_index + 1]
                               : start + params_.token_count / params_.prompt_count;
      if (const Fault fault = write_prompt(prompt_index, start, end)) return fault;
    }
    write_position_run(end, params_.token_count - end, {0, 0, 0}, 0, 0);
    if (!params_.uses_markers) return check_unused_rows();
    return is_inside_markers_ ? Fault::create(params_.op, ErrorCode::kUnclosedVision, 0, end)
                              : Fault{};
  }

 private:
  struct Position3D {
    int64_t t, h, w;
  };

  Fault write_prompt(int64_t prompt_index, int64_t start, int64_t end) {
    int64_t unmasked_count = 0;
    cursor_ = 0;
    for (int64_t token = start, run_end; token < end; token = run_end) {
      const int kind = find_next_run(token, end, run_end);
      if (kind == kMasked) {
        write_position_run(token, run_end - token, {0, 0, 0}, 0, 0);
        continue;
      }
      unmasked_count += run_end - token;
      if (const Fault fault = check_interruption(prompt_index, kind)) return fault;
      if (kind != kText) {
        const int64_t first_unwritten = write_placeholders(kind - kImage, token, run_end);
        if (first_unwritten == run_end) continue;
        return params_.make_missing_grid_fault(kind - kImage, prompt_index,
                                               first_unwritten - start);
      }
      if (params_.has_token_types && tokens_[token] != kText) {
        return Fault::create(params_.op, ErrorCode::kTokenType, prompt_index, tokens_[token]);
      }
      write_position_run(token, run_end - token, {cursor_, cursor_, cursor_}, 1, 1);
      cursor_ += run_end - token;
    }
    if (params_.deltas) params_.deltas[prompt_index] = cursor_ - unmasked_count;
    return check_interruption(prompt_index, kText);
  }

  // Returns the kind of `token`, and sets `run_end` to the end of its run.
  int find_next_run(int64_t token, int64_t end, int64_t& run_end) {
    if (params_.uses_markers) return find_next_marked_run(token, end, run_end);
    if (params_.mask) {
      if (token >= mask_run_end_) find_mask_run(token, end);
      run_end = end = mask_run_end_;
      if (!is_unmasked_) return kMasked;
    }
    const int64_t value = tokens_[token], image_value = params_.image_value,
                  video_value = params_.video_value;
    const int kind = value == image_value ? kImage : value == video_value ? kVideo : kText;
    if (kind == kText && !params_.has_token_types) {
      run_end = find_token(token, end,
                           [=](int64_t id) { return id == image_value || id == video_value; });
    } else {
      run_end = find_token(token, end, [=](int64_t id) { return id != value; });
    }
    return kind;
  }

  int find_next_marked_run(int64_t token, int64_t end, int64_t& run_end) {
    if (is_inside_markers_ && tokens_[token] != kVisionEndId) {
      run_end = find_token(token, end, [](int64_t id) { return id == kVisionEndId; });
      return kImage;
    }
    const int64_t marker_index =
        find_token(token, end, [](int64_t id) { return id == kVisionStartId; });
    is_inside_markers_ = marker_index < end;
    run_end = marker_index + is_inside_markers_;
    return kText;
  }

  template <class Predicate>
  int64_t find_token(int64_t begin, int64_t end, Predicate predicate) const {
    return std::find_if(tokens_ + begin, tokens_ + end, predicate) - tokens_;
  }

  void find_mask_run(int64_t token, int64_t end) {
    dispatch_mask_type(params_, [&](const auto* mask) {
      const bool is_unmasked = is_unmasked_ = mask[token] != 0;
      const auto is_different = [=](auto value) { return (value != 0) != is_unmasked; };
      mask_run_end_ = std::find_if(mask + token, mask + end, is_different) - mask;
    });
  }

  // Returns a fault if a token of `kind` interrupts a block of another kind.
  Fault check_interruption(int64_t prompt_index, int kind) const {
    for (int queue_index : {0, 1}) {
      if (kind != kImage + queue_index && queues_[queue_index].block_offset != 0) {
        return params_.make_queue_fault(ErrorCode::kImageTruncated, queue_index, prompt_index,
                                        queues_[queue_index].row);
      }
    }
    return {};
  }

  bool has_block(int queue_index) {
    GridQueue& queue = queues_[queue_index];
    while (queue.remaining_block_count == 0 && queue.row + 1 < params_.grid_counts[queue_index]) {
      Fault ignored_fault;
      queue.grid = params_.read_grid(queue_index, ++queue.row, ignored_fault);
      queue.remaining_block_count = queue.grid.block_count;
    }
    return queue.remaining_block_count > 0;
  }

  // Writes placeholders [token, end), one grid row at a time. Returns the first token that has no
  // grid.
  int64_t write_placeholders(int queue_index, int64_t token, int64_t end) {
    GridQueue& queue = queues_[queue_index];
    while (token < end && has_block(queue_index)) {
      const Grid& grid = queue.grid;
      const uint32_t flat_grid_row = queue.block_offset / grid.width,
                     column = queue.block_offset % grid.width;
      const int64_t token_count = min_int64(grid.width - column, end - token);
      const int64_t frame_offset =
          params_.get_frame_offset(flat_grid_row / grid.height, grid.frame_interval);
      write_position_run(
          token, token_count,
          {cursor_ + frame_offset, cursor_ + flat_grid_row % grid.height, cursor_ + column}, 0, 1);
      token += token_count;
      queue.block_offset += token_count;
      if (queue.block_offset == grid.tokens_per_block) {
        cursor_ += grid.position_increment;
        queue.block_offset = 0;
        --queue.remaining_block_count;
      }
    }
    return token;
  }

  Fault check_unused_rows() {
    for (int queue_index : {0, 1}) {
      if (!has_block(queue_index)) continue;
      GridQueue& queue = queues_[queue_index];
      const int64_t row = queue.row;
      int64_t unused_token_count = 0;
      for (; has_block(queue_index); queue.remaining_block_count = 0) {
        unused_token_count += int64_t{queue.remaining_block_count} * queue.grid.tokens_per_block;
      }
      return params_.make_queue_fault(ErrorCode::kImageUnused, queue_index, row,
                                      unused_token_count);
    }
    return {};
  }

  SERVEOPS_INLINE void write_position_run(int64_t token, int64_t token_count,
                                          Position3D first_position, int step, int w_step) {
    if (token_count == 0) return;
    const int64_t token_stride = params_.token_stride, axis_stride = params_.axis_stride;
    Position* out = out_ + token * token_stride;
    for (int64_t i = 0; i < token_count; ++i) out[i * token_stride] = first_position.t + i * step;
    for (int64_t i = 0; i < token_count; ++i)
      out[axis_stride + i * token_stride] = first_position.h + i * step;
    for (int64_t i = 0; i < token_count; ++i)
      out[2 * axis_stride + i * token_stride] = first_position.w + i * w_step;
  }

  const MRopeParams& params_;
  const Id* tokens_;
  Position* out_;
  GridQueue queues_[2];
  int64_t cursor_ = 0, mask_run_end_ = 0;
  bool is_unmasked_ = true, is_inside_markers_ = false;
};

Fault check_prompts_and_grids(const MRopeParams& params) {
  for (int64_t prompt_index = 0; params.cu_seqlens && prompt_index < params.prompt_count;
       ++prompt_index) {
    const Span span = Span::create(params.cu_seqlens, prompt_index, params.token_count);
    if (span.is_invalid)
      return Fault::create(params.op, ErrorCode::kBoundary, prompt_index, span.invalid_value);
  }
  Fault fault;
  for (int queue_index : {0, 1}) {
    for (int64_t row = 0; row < params.grid_counts[queue_index]; ++row)
      params.read_grid(queue_index, row, fault);
  }
  return fault;
}

template <class Id>
Fault write_positions(const MRopeParams& params) {
  return params.out_bytes == 8 ? PositionWriter<Id, int64_t>(params).write_all_prompts()
                               : PositionWriter<Id, int32_t>(params).write_all_prompts();
}

}  // namespace

Fault launch_op(const MRopeParams& params, Threads) {
  if (const Fault fault = check_prompts_and_grids(params)) return fault;
  return params.tokens.item_bytes == 8 ? write_positions<int64_t>(params)
                                       : write_positions<int32_t>(params);
}

}  // namespace serveops::cpu
