// Writes pack_step's five results for each token, in order from one packed index on.
//
// A decode has few tokens, which the scalar unit appends to tiles. A prefill chunk uses the vector
// unit if its cache indices and sources fit int32.
#pragma once

#include "csrc_ascendc/arguments/step.h"
#include "csrc_ascendc/device/memory/int_stream.h"
#include "csrc_ascendc/device/memory/queues.h"
#include "csrc_ascendc/device/memory/strided_reader.h"

namespace serveops::ascend {

class PackedTokens {
 public:
  __aicore__ inline PackedTokens(const PackStepArgs& args, int64_t first_index)
      : args_(args),
        has_int64_ids_(args.ids.item_bytes == 8),
        lane_indices_(allocate_tensor(kTileSize)),
        values_(allocate_tensor(kTileSize)),
        block_offsets_(allocate_tensor(kTileSize)),
        block_bases_(allocate_tensor(kTileSize)),
        row_ids_(allocate_tensor(2 * kTileSize)),
        reader_(has_int64_ids_),
        output_queue_(8 * kTileSize),
        next_index_(first_index) {
    VectorOps(kTileSize).fill_lane_indices(lane_indices_);
    sync_pipes<HardEvent::S_V>();
    open_outputs();
  }

  // The columns from `total_len` on are drafts, which the scalar unit checks against the
  // vocabulary.
  __aicore__ inline void append_chunk(int64_t slot, const Range& columns, int64_t total_len,
                                      int64_t max_block) {
    const int64_t block_size = args_.block_size,
                  row_start = slot * args_.state.token_ids.column_count;
    const bool fits_int32 =
        max_block < kMaxInt32 / block_size && row_start + columns.end <= kMaxInt32;
    for (int64_t column = columns.begin; column < columns.end;) {
      // A vector segment covers either blocks smaller than kTileSize or a single block.
      const int64_t max_count = block_size < kTileSize
                                    ? kTileSize
                                    : min_int64(kTileSize, block_size - column % block_size);
      const int64_t token_count = min_int64(min_int64(columns.end, total_len) - column, max_count);
      if (fits_int32 && token_count >= kMinVectorTokens) {
        append_vector_segment(slot, column, token_count);
        column += token_count;
        continue;
      }
      int64_t id = read_int(args_.state.token_ids, slot, column);
      if (column >= total_len && !is_in_range(id, args_.vocab_size)) id = 0;
      int64_ids_.append_value(id);
      int32_ids_.append_value(id);
      positions_.append_value(column);
      slots_.append_value(read_int(args_.block_table, slot, column / block_size) * block_size +
                          column % block_size);
      sources_.append_value(row_start + column);
      batch_ids_.append_value(slot);
      ++column, ++next_index_;
    }
  }

  // Flushes the appended tokens, and pads the outputs up to index `end_index`.
  __aicore__ inline void write_padding(int64_t end_index) {
    flush_outputs();
    for (; next_index_ < end_index; next_index_ += kTileSize) {
      const int64_t padding_count = min_int64(kTileSize, end_index - next_index_);
      store_fill(args_.ids, 0, padding_count);
      store_fill(args_.positions, 0, padding_count);
      store_fill(args_.slots, -1, padding_count);
      store_fill(args_.sources, -1, padding_count);
      store_fill(args_.batch_ids, -1, padding_count);
    }
  }

 private:
  static constexpr int64_t kTileSize = 512, kMinVectorTokens = 16;

  __aicore__ inline void open_outputs() {
    int64_ids_.open_output(has_int64_ids_ ? args_.ids : GmArray{}, next_index_);
    int32_ids_.open_output(has_int64_ids_ ? GmArray{} : args_.ids, next_index_);
    positions_.open_output(args_.positions, next_index_);
    slots_.open_output(args_.slots, next_index_);
    sources_.open_output(args_.sources, next_index_);
    batch_ids_.open_output(args_.batch_ids, next_index_);
  }

  __aicore__ inline void flush_outputs() {
    int64_ids_.flush_values();
    int32_ids_.flush_values();
    positions_.flush_values();
    slots_.flush_values();
    sources_.flush_values();
    batch_ids_.flush_values();
  }

  __aicore__ inline void append_vector_segment(int64_t slot, int64_t first_column,
                                               int64_t token_count) {
    flush_outputs();
    const VectorOps ops(token_count);
    const GmTable& token_ids = args_.state.token_ids;
    reader_.read_row(view_tensor_as<uint8_t>(row_ids_), token_ids, slot, first_column, token_count);
    const Int32Tensor ids = output_queue_.allocate_tile();
    VectorOps(has_int64_ids_ ? 2 * token_count : token_count).copy_lanes(ids, row_ids_);
    output_queue_.store_tile(ids, slice_global_array(args_.ids, next_index_),
                             {token_count * args_.ids.item_bytes});
    store_fill(args_.batch_ids, static_cast<int32_t>(slot), token_count);
    ops.add_lanes(values_, lane_indices_, static_cast<int32_t>(first_column));
    store_values(args_.positions, token_count);
    ops.add_lanes(values_, values_, static_cast<int32_t>(slot * token_ids.column_count));
    store_values(args_.sources, token_count);

    // Within a block, the cache index is the lane plus a base.
    const int64_t block_size = args_.block_size, offset_in_block = first_column % block_size;
    sync_pipes<HardEvent::V_S>();
    for (int64_t entry_index = 0; entry_index * block_size < offset_in_block + token_count;
         ++entry_index) {
      const int64_t block_id =
          read_int(args_.block_table, slot, first_column / block_size + entry_index);
      block_bases_.SetValue(
          static_cast<uint32_t>(entry_index),
          static_cast<int32_t>((block_id - entry_index) * block_size + offset_in_block));
    }
    sync_pipes<HardEvent::S_V>();
    // This division is exact, since lane + offset_in_block < 2^10 and block_size < 2^9.
    ops.add_lanes(block_offsets_, lane_indices_,
                  static_cast<int32_t>(block_size < kTileSize ? offset_in_block : 0));
    ops.multiply_lanes(
        block_offsets_, block_offsets_,
        static_cast<int32_t>(block_size < kTileSize ? ceil_div(1 << 20, block_size) : 0));
    ops.shift_lanes_right(block_offsets_, block_offsets_, 20);
    ops.multiply_lanes(block_offsets_, block_offsets_, 4);
    ops.gather_lanes(values_, block_bases_, block_offsets_);
    ops.add_lanes(values_, values_, lane_indices_);
    store_values(args_.slots, token_count);
    next_index_ += token_count;
    open_outputs();
  }

  __aicore__ inline void store_values(const GmArray& result, int64_t element_count) {
    const Int32Tensor tile = output_queue_.allocate_tile();
    VectorOps(element_count).cast_lanes(view_tensor_as<int64_t>(tile), values_);
    output_queue_.store_tile(tile, slice_global_array(result, next_index_), {8 * element_count});
  }

  // Sets every 32-bit word of `element_count` elements of `result` to `word`.
  __aicore__ inline void store_fill(const GmArray& result, int32_t word, int64_t element_count) {
    const Int32Tensor tile = output_queue_.allocate_tile();
    VectorOps(element_count * result.item_bytes / 4).fill_lanes(tile, word);
    output_queue_.store_tile(tile, slice_global_array(result, next_index_),
                             {element_count * result.item_bytes});
  }

  const PackStepArgs& args_;
  const bool has_int64_ids_;
  const Int32Tensor lane_indices_, values_, block_offsets_, block_bases_, row_ids_;
  const StridedReader reader_;
  OutputQueue output_queue_;
  IntStream<int64_t> int64_ids_, positions_, slots_, sources_;
  IntStream<int32_t> int32_ids_, batch_ids_;
  int64_t next_index_;
};

}  // namespace serveops::ascend
