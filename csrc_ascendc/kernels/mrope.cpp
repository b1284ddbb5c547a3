// mrope_positions and get_position_ids.
//
// A position depends on every grid before it. So each core scans the runs of tokens from the start,
// which is cheap, and writes only its partition; no core waits for another. The last core scans
// every token, so it writes the deltas and makes the final checks.
//
// AscendC inlines every call. To fit the instruction cache, each large step has one call site.
#include "csrc_ascendc/arguments/positions.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/int_stream.h"
#include "csrc_ascendc/device/positions/mrope_grids.h"
#include "csrc_ascendc/device/positions/mrope_tokens.h"
#include "csrc_ascendc/device/positions/mrope_writer.h"

namespace serveops::ascend {

class MRopeKernel {
 public:
  __aicore__ inline explicit MRopeKernel(const MRopeArgs& args)
      : args_(args),
        partition_(get_core_partition(args.grid).columns),
        is_last_core_(partition_.end == args.tokens.element_count),
        scanner_(args),
        writer_(args, partition_) {}

  __aicore__ inline void write_positions() {
    check_prompts(args_, error_);
    check_grids();
    deltas_.open_output(is_last_core_ ? args_.deltas : GmArray{}, 0);
    for (int64_t prompt_start = 0; prompt_index_ <= args_.prompt_count; ++prompt_index_) {
      if (!is_last_core_ && prompt_start >= partition_.end) break;
      // An extra iteration writes zeros after the last prompt, or from the first error on.
      const bool is_tail = prompt_index_ == args_.prompt_count;
      prompt_tokens_ = {prompt_start, is_tail ? partition_.end
                                      : error_.has_error()
                                          ? prompt_start
                                          : get_prompt_end(args_, prompt_index_, prompt_start)};
      if (is_tail) prompt_tokens_.begin = writer_.get_unwritten_range().begin;
      const int64_t delta = scan_prompt(is_tail);
      prompt_start = error_.has_error() ? 0 : prompt_tokens_.end;
      if (!is_tail) deltas_.append_value(delta);
    }
    deltas_.flush_values();
    if (is_last_core_ && is_inside_markers_)
      error_.record_error(ErrorCode::kUnclosedVision, 0, partition_.end);
    for (int32_t queue_index = 0;
         is_last_core_ && !args_.between_markers && queue_index < kQueueCount; ++queue_index) {
      const GridQueue& queue = queues_[queue_index];
      if (queue.remaining_token_count > 0)
        error_.record_queue_error(queue_index, ErrorCode::kImageUnused, queue.row,
                                  queue.remaining_token_count);
    }
    error_.report_error(args_.faults);
  }

 private:
  static constexpr int32_t kQueueCount = 2;

  // Validates the grids, counts each queue's tokens, and sets the queue to its first grid.
  __aicore__ inline void check_grids() {
    for (int32_t queue_index = 0; queue_index < kQueueCount; ++queue_index) {
      GridQueue& queue = queues_[queue_index];
      for (int64_t row = 0; row < args_.queues[queue_index].element_count / 3; ++row) {
        const GridBlocks grid = read_grid(args_, queue_index, row, error_);
        if (queue.remaining_token_count == 0) queue.grid = grid, queue.row = row;
        queue.remaining_token_count += grid.block_count * grid.tokens_per_block;
      }
    }
  }

  // Returns the prompt's delta.
  __aicore__ inline int64_t scan_prompt(bool is_tail) {
    const int64_t end = min_int64(prompt_tokens_.end, partition_.end);
    int64_t unmasked_count = 0;
    cursor_ = 0;
    TokenRun run{kMaskedToken, is_tail ? end : prompt_tokens_.begin};
    for (int64_t token = prompt_tokens_.begin; token < end;) {
      if (token == run.end) run = find_next_run(token, end);
      PositionSpan span = PositionSpan::make_zero_span(run.end);
      if (run.kind != kMaskedToken) {
        check_block_complete(run.kind);
        if (run.kind == kUnknownToken) {
          error_.record_error(ErrorCode::kTokenType, prompt_index_, read_int(args_.tokens, token));
        } else if (run.kind == kTextToken) {
          span = PositionSpan::make_linear_span(token, run.end, {cursor_, 0}, 1);
          cursor_ += run.end - token;
        } else {
          span = take_vision_span(run.kind, token, run.end);
        }
        if (error_.has_error()) return 0;
        unmasked_count += span.end - token;
      }
      writer_.write_span(span);
      token = span.end;
    }
    if (!is_tail && end == prompt_tokens_.end) check_block_complete(kTextToken);
    return cursor_ - unmasked_count;
  }

  __aicore__ inline TokenRun find_next_run(int64_t token, int64_t end) {
    const TokenRun run = scanner_.find_run(token, end);
    if (!args_.between_markers) return run;
    // The scanner reports the start marker as kImages and the end marker as kVideos.
    if (is_inside_markers_ && run.kind != kVideos) return {kImages, run.end};
    is_inside_markers_ = run.kind == kImages;
    return {kTextToken, is_inside_markers_ ? token + 1 : run.end};
  }

  __aicore__ inline void check_block_complete(int32_t kind) {
    for (int32_t queue_index = 0; queue_index < kQueueCount; ++queue_index) {
      if (kind != queue_index && queues_[queue_index].consumed_token_count != 0) {
        error_.record_queue_error(queue_index, ErrorCode::kImageTruncated, prompt_index_,
                                  queues_[queue_index].row);
      }
    }
  }

  // Consumes tokens from `token` on: the rest of a frame, or of a block before `partition_`.
  __aicore__ inline PositionSpan take_vision_span(int32_t queue_index, int64_t token, int64_t end) {
    GridQueue& queue = queues_[queue_index];
    GridBlocks& grid = queue.grid;
    if (queue.remaining_token_count == 0) {
      const ErrorCode error_code =
          args_.between_markers ? ErrorCode::kNoMarkedGrid : ErrorCode::kNoImageGrid;
      error_.record_queue_error(queue_index, error_code, prompt_index_,
                                token - prompt_tokens_.begin);
      return {};
    }
    const int64_t frame_index = queue.consumed_token_count / grid.tokens_per_frame,
                  origin = token - queue.consumed_token_count + frame_index * grid.tokens_per_frame;
    PositionSpan span{
        origin, min_int64(origin + grid.tokens_per_frame, end), {}, {cursor_, 0}, 0, grid.width};
    if (token < partition_.begin) {
      span.end = min_int64(token - queue.consumed_token_count + grid.tokens_per_block,
                           min_int64(end, partition_.begin));
    } else {
      span.time.as_int = cursor_ + grid.time_scale.compute_step(frame_index);
    }
    queue.consumed_token_count += span.end - token;
    queue.remaining_token_count -= span.end - token;
    if (queue.consumed_token_count == grid.tokens_per_block) {
      cursor_ += grid.position_increment;
      queue.consumed_token_count = 0;
      --grid.block_count;
      while (grid.block_count == 0 && queue.remaining_token_count > 0)
        grid = read_grid(args_, queue_index, ++queue.row, error_);
    }
    return span;
  }

  const MRopeArgs& args_;
  const Range partition_;
  const bool is_last_core_;
  DeferredError error_;
  TokenScanner scanner_;
  PositionWriter<false> writer_;
  IntStream<int64_t> deltas_;
  GridQueue queues_[kQueueCount];
  int64_t prompt_index_ = 0, cursor_ = 0;
  Range prompt_tokens_;
  bool is_inside_markers_ = false;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_mrope(MRopeArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  serveops::ascend::MRopeKernel(args).write_positions();
}
