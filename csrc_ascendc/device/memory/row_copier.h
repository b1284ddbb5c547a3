// Moves rows of any size through the Unified Buffer with the copy engines alone.
//
// Short rows are staged together, so that their loads overlap and adjacent rows are stored by one
// copy. The fill value is copied directly from a constant buffer.
#pragma once

#include "csrc_ascendc/device/memory/queues.h"
#include "csrc_ascendc/device/vector/vector_ops.h"

namespace serveops::ascend {

class RowCopier {
 public:
  // Writes only the rows and bytes of `partition`. Every call is clipped to it.
  __aicore__ inline RowCopier(const RowResult& result, const CorePartition& partition)
      : result_(result), partition_(partition), pattern_(allocate_tensor(kFillBytes / 4)) {
    GetTPipePtr()->InitBuffer(queue_, kDoubleBuffer, kStageBytes);
  }

  // Copies `row_count` rows, from byte `source_offset` of `source` on, to the result from
  // `first_row` on.
  __aicore__ inline void copy_rows(int64_t first_row, int64_t row_count, const GmRows& source,
                                   int64_t source_offset) {
    const Range rows = partition_.rows.intersect_range(first_row, first_row + row_count);
    const int64_t row_bytes = result_.grid.column_count, gap_bytes = source.stride - row_bytes;
    if (rows.get_size() == 0 || row_bytes == 0) return;
    const GlobalBytes source_memory =
        slice_global_array(source.memory, source_offset + (rows.begin - first_row) * source.stride);
    if (has_whole_rows() && gap_bytes == 0) {
      stage_span(rows.begin * row_bytes, source_memory, rows.get_size() * row_bytes);
    } else if (has_whole_rows() && row_bytes <= kStageBytes &&
               is_in_range(gap_bytes, kMaxCopyGap)) {
      stage_blocks(rows.begin * row_bytes, source_memory, {row_bytes, rows.get_size(), gap_bytes});
    } else {
      for (int64_t i = 0; i < rows.get_size(); ++i) {
        stage_span((rows.begin + i) * row_bytes + partition_.columns.begin,
                   source_memory[i * source.stride + partition_.columns.begin],
                   partition_.columns.get_size());
      }
    }
  }

  __aicore__ inline void fill_rows(int64_t first_row, int64_t row_count) {
    const Range rows = partition_.rows.intersect_range(first_row, first_row + row_count);
    const int64_t row_bytes = result_.grid.column_count;
    if (has_whole_rows()) return queue_fill(rows.begin * row_bytes, rows.end * row_bytes);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      queue_fill(row * row_bytes + partition_.columns.begin,
                 row * row_bytes + partition_.columns.end);
    }
  }

  __aicore__ inline void flush_rows() {
    store_staged_rows();
    store_pending_fill();
  }

 private:
  static constexpr int32_t kStageBytes = 32 << 10, kFillBytes = 8 << 10, kMaxSegments = 32;

  // Blocks of equal size that are consecutive in both `stage_` and the result.
  struct Segment {
    int64_t result_offset;
    int32_t stage_offset, block_bytes, block_count;
  };

  __aicore__ inline bool has_whole_rows() const {
    return partition_.columns.get_size() == result_.grid.column_count;
  }

  __aicore__ inline void stage_span(int64_t result_offset, const GlobalBytes& source,
                                    int64_t byte_count) {
    for (int64_t offset = 0; offset < byte_count; offset += kStageBytes) {
      stage_blocks(result_offset + offset, source[offset],
                   {min_int64(kStageBytes, byte_count - offset)});
    }
  }

  __aicore__ inline void stage_blocks(int64_t result_offset, const GlobalBytes& source,
                                      CopyShape shape) {
    const int32_t padded_bytes =
        static_cast<int32_t>(round_up_to_multiple(shape.block_bytes, kBlockBytes));
    for (int64_t first_block = 0; first_block < shape.block_count;) {
      if (staged_bytes_ + padded_bytes > kStageBytes || segment_count_ == kMaxSegments)
        store_staged_rows();
      if (segment_count_ == 0) stage_ = queue_.AllocTensor<uint8_t>();
      const int32_t block_count = static_cast<int32_t>(
          min_int64(shape.block_count - first_block, (kStageBytes - staged_bytes_) / padded_bytes));
      copy_to_local(stage_[staged_bytes_],
                    source[first_block * (shape.block_bytes + shape.gap_bytes)],
                    {shape.block_bytes, block_count, shape.gap_bytes});
      add_segment({result_offset + first_block * shape.block_bytes, staged_bytes_,
                   static_cast<int32_t>(shape.block_bytes), block_count});
      staged_bytes_ += block_count * padded_bytes;
      first_block += block_count;
    }
  }

  __aicore__ inline void add_segment(const Segment& segment) {
    if (segment_count_ > 0) {
      Segment& last_segment = segments_[segment_count_ - 1];
      if (last_segment.block_bytes == segment.block_bytes &&
          last_segment.result_offset + last_segment.block_count * last_segment.block_bytes ==
              segment.result_offset) {
        last_segment.block_count += segment.block_count;
        return;
      }
    }
    segments_[segment_count_++] = segment;
  }

  __aicore__ inline void store_staged_rows() {
    if (segment_count_ == 0) return;
    queue_.EnQue(stage_);
    ByteTensor loaded_stage = queue_.DeQue<uint8_t>();
    for (int32_t i = 0; i < segment_count_; ++i) {
      const Segment& segment = segments_[i];
      copy_to_global(view_global_tensor(result_.memory)[segment.result_offset],
                     loaded_stage[segment.stage_offset],
                     {segment.block_bytes, segment.block_count});
    }
    queue_.FreeTensor(loaded_stage);
    segment_count_ = staged_bytes_ = 0;
  }

  __aicore__ inline void queue_fill(int64_t begin, int64_t end) {
    if (begin == end) return;
    if (begin != pending_fill_.end) {
      store_pending_fill();
      pending_fill_.begin = begin;
    }
    pending_fill_.end = end;
  }

  __aicore__ inline void store_pending_fill() {
    for (; pending_fill_.get_size() > 0;
         pending_fill_.begin = min_int64(pending_fill_.begin + kFillBytes, pending_fill_.end)) {
      if (!has_pattern_) write_pattern();
      copy_to_global(view_global_tensor(result_.memory)[pending_fill_.begin], pattern_,
                     {min_int64(kFillBytes, pending_fill_.get_size())});
    }
  }

  __aicore__ inline void write_pattern() {
    has_pattern_ = true;
    for (uint32_t i = 0; i < kBlockBytes / 8; ++i) {
      view_tensor_as<uint64_t>(pattern_).SetValue(i, i % 2 ? result_.fill_high : result_.fill_low);
    }
    sync_pipes<HardEvent::S_V>();
    for (int32_t filled_words = kBlockWords; filled_words < kFillBytes / 4; filled_words *= 2) {
      VectorOps(filled_words).copy_lanes(pattern_[filled_words], pattern_);
    }
    sync_pipes<HardEvent::V_MTE3>();
  }

  const RowResult result_;
  const CorePartition partition_;
  AscendC::TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> queue_;
  ByteTensor stage_;
  Segment segments_[kMaxSegments];
  int32_t segment_count_ = 0, staged_bytes_ = 0;
  Int32Tensor pattern_;
  bool has_pattern_ = false;
  Range pending_fill_{0, 0};
};

}  // namespace serveops::ascend
