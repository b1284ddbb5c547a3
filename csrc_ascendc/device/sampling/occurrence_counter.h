// Counts how often each token of a tile occurs in a request's history.
//
// The vector unit selects the tile's tokens from the history, and merges duplicates by sorting. It
// has no scatter, so the scalar unit adds each distinct token to the counts.
#pragma once

#include "csrc_ascendc/device/memory/int_tiles.h"
#include "csrc_ascendc/device/sampling/logit_tiles.h"
#include "csrc_ascendc/device/sampling/penalty_tile.h"
#include "csrc_ascendc/device/vector/short_sort.h"

namespace serveops::ascend {

struct Occurrence {
  uint32_t lane;
  int32_t output_count;  // 0 for a token that occurs only in the prompt.
};

class OccurrenceCounter {
 public:
  // Holds a ShortSort, so a kernel must construct the counter before it allocates any other buffer.
  __aicore__ inline OccurrenceCounter(const PenaltyArgs& args, int64_t tile_lane_count)
      : args_(args),
        counts_(view_tensor_as<uint32_t>(allocate_zeroed_tensor(tile_lane_count))),
        counted_lanes_(allocate_tensor<uint16_t>(tile_lane_count)),
        history_(allocate_tensor(2 * kHistoryTileSize)),
        ids_(allocate_zeroed_tensor(kHistoryTileSize)),
        scratch_buffer_(allocate_zeroed_tensor(kHistoryTileSize)),
        selected_lanes_(allocate_zeroed_tensor(kHistoryTileSize)),
        end_indices_(allocate_tensor(kSortSize)),
        reader_(args.token_ids.memory.item_bytes == 8),
        compare_mask_(kHistoryTileSize) {
    VectorOps(kSortSize).fill_lane_indices(end_indices_);
    sync_pipes<HardEvent::S_V>();
    VectorOps(kSortSize).add_lanes(end_indices_, end_indices_, 1);
  }

  __aicore__ inline void count_history(int64_t request_index, int64_t prompt_len, int64_t total_len,
                                       const PenaltyTile& tile) {
    for (int64_t first_position = 0; first_position < total_len;) {
      const bool is_output = first_position >= prompt_len;
      const int64_t token_count =
          min_int64(kHistoryTileSize, (is_output ? total_len : prompt_len) - first_position);
      reader_.read_row(view_tensor_as<uint8_t>(history_), args_.token_ids, request_index,
                       first_position, token_count);
      if (args_.token_ids.memory.item_bytes == 8) {
        VectorOps(token_count).split_words(ids_, scratch_buffer_, history_);
        IntTiles::narrow_to_int32(ids_, scratch_buffer_, selected_lanes_, token_count);
      } else {
        VectorOps(token_count).copy_lanes(ids_, history_);
      }
      for (const IdRange& range : args_.ranges) {
        const int32_t selected_count = select_tile_lanes(range, tile, token_count);
        if (selected_count == 0) continue;
        // The parts are equal, since a short last part would not be sorted.
        const int64_t part_size = round_up_to_multiple(
            ceil_div(selected_count, ceil_div(selected_count, kMaxSortCount)), kBlockWords);
        for (int64_t part_start = 0; part_start < selected_count; part_start += part_size) {
          add_occurrences(selected_lanes_[part_start],
                          min_int64(part_size, selected_count - part_start), is_output);
        }
      }
      first_position += token_count;
    }
  }

  __aicore__ inline bool has_occurrence() const { return distinct_count_ > 0; }

  // Returns the next occurrence, and clears its count. The caller must take every occurrence, so
  // that all counts are 0 for the next tile.
  __aicore__ inline Occurrence take_occurrence() {
    const uint32_t lane = counted_lanes_.GetValue(--distinct_count_);
    const uint32_t packed_count = counts_.GetValue(lane);
    counts_.SetValue(lane, 0);
    return {lane, static_cast<int32_t>(packed_count >> 1)};
  }

 private:
  static constexpr int32_t kHistoryTileSize = 1024, kSortSize = 512, kIndexBits = 10;
  // A sort keeps some padding after its values. Fewer than kMinSortCount lanes are not sorted.
  static constexpr int32_t kMaxSortCount = kSortSize - kBlockWords, kMinSortCount = 64;

  // Writes the `tile` lanes of the `ids_` in `range` to `selected_lanes_`. Returns their count.
  __aicore__ inline int32_t select_tile_lanes(const IdRange& range, const PenaltyTile& tile,
                                              int64_t id_count) const {
    const int64_t first_column = tile.get_column(0), column_to_id = range.start - range.offset;
    const Range columns = Range{first_column, tile.get_column(tile.size - 1) + 1}.intersect_range(
        range.offset, range.offset + range.size);
    if (columns.get_size() == 0) return 0;
    const int32_t first_id = static_cast<int32_t>(columns.begin + column_to_id);
    const int32_t last_id = static_cast<int32_t>(columns.end - 1 + column_to_id);
    // The ids are first clamped to just outside the range, so that the difference cannot overflow.
    const VectorOps ops(id_count);
    ops.clamp_lanes(selected_lanes_, ids_, first_id - 1, last_id + 1);
    ops.clamp_lanes(scratch_buffer_, ids_, first_id, last_id);
    ops.subtract_lanes(scratch_buffer_, scratch_buffer_, selected_lanes_);
    compare_mask_.compare_lanes(scratch_buffer_, CMPMODE::EQ, 0, id_count);
    const int32_t selected_count = compare_mask_.compact_lanes(selected_lanes_, ids_, id_count);
    if (selected_count == 0) return 0;
    VectorOps(selected_count)
        .add_lanes(selected_lanes_, selected_lanes_,
                   static_cast<int32_t>(-column_to_id - first_column));
    return args_.is_interleaved ? select_interleaved_lanes(tile, selected_count) : selected_count;
  }

  // `selected_lanes_` holds offsets from the tile's first column. Converts the offsets that are in
  // the tile's runs to lanes, and returns their count.
  __aicore__ inline int32_t select_interleaved_lanes(const PenaltyTile& tile,
                                                     int32_t offset_count) const {
    const VectorOps ops(offset_count);
    const Int32Tensor runs = history_, quotients = history_[kHistoryTileSize];
    const FloatTensor ratios = view_tensor_as<float>(scratch_buffer_);
    const int32_t tile_count = static_cast<int32_t>(tile.tile_count);
    // A quotient is at most 512, so float division rounds an exact one correctly.
    ops.shift_lanes_right(runs, selected_lanes_, int32_t{kInterleavedRunBits});
    ops.cast_lanes(ratios, runs, AscendC::RoundMode::CAST_RINT);
    ops.multiply_lanes(ratios, ratios, 1 / static_cast<float>(tile_count));
    ops.cast_lanes(quotients, ratios, AscendC::RoundMode::CAST_RINT);
    ops.multiply_lanes(scratch_buffer_, quotients, tile_count);
    ops.subtract_lanes(scratch_buffer_, scratch_buffer_, runs);
    compare_mask_.compare_lanes(scratch_buffer_, CMPMODE::EQ, 0, offset_count);
    ops.subtract_lanes(runs, runs, quotients);
    ops.shift_lanes_left(runs, runs, kInterleavedRunBits);
    ops.subtract_lanes(runs, selected_lanes_, runs);
    return compare_mask_.compact_lanes(selected_lanes_, runs, offset_count);
  }

  // Bit 0 of a count is set by the prompt, and the other bits count the token in the output.
  __aicore__ inline void add_occurrences(const Int32Tensor& lanes, int64_t lane_count,
                                         bool is_output) {
    const int32_t entry_count = encode_run_lengths(lanes, lane_count);
    sync_pipes<HardEvent::V_S>();
    uint32_t previous_end = 0;
    for (int32_t i = 0; i < entry_count; ++i) {
      const uint32_t entry = scratch_buffer_.GetValue(i);
      const uint32_t lane = entry >> kIndexBits, end = entry - (lane << kIndexBits);
      const uint32_t previous_count = counts_.GetValue(lane);
      if (previous_count == 0) {
        counted_lanes_.SetValue(distinct_count_++, static_cast<uint16_t>(lane));
      }
      counts_.SetValue(lane, is_output ? previous_count + 2 * (end - previous_end) : 1);
      previous_end = end;
    }
    sync_pipes<HardEvent::S_V>();
  }

  // Writes to `scratch_buffer_` an entry for each group of equal `lanes`: the lane, and in the low
  // kIndexBits the group's end index. Returns the entry count.
  __aicore__ inline int32_t encode_run_lengths(const Int32Tensor& lanes, int64_t lane_count) const {
    const VectorOps ops(lane_count);
    if (lane_count < kMinSortCount) {
      ops.shift_lanes_left(scratch_buffer_, lanes, kIndexBits);
      ops.add_lanes(scratch_buffer_, scratch_buffer_, end_indices_);
      return static_cast<int32_t>(lane_count);
    }
    VectorOps(kSortSize).fill_lanes(sorter_.values, -1.0f);
    ops.cast_lanes(sorter_.values, lanes);
    const Int32Tensor sorted_pairs = view_tensor_as<int32_t>(sorter_.sort_descending());
    const Int32Tensor offsets = history_, sorted_lanes = history_[kSortSize],
                      entries = history_[2 * kSortSize];
    const FloatTensor differences = view_tensor_as<float>(scratch_buffer_);
    ops.multiply_lanes(offsets, end_indices_, 8);
    ops.gather_lanes(scratch_buffer_, sorted_pairs, offsets);
    ops.add_lanes(offsets, offsets, -8);
    ops.gather_lanes(sorted_lanes, sorted_pairs, offsets);
    ops.subtract_lanes(differences, view_tensor_as<float>(sorted_lanes), differences);
    compare_mask_.compare_lanes(differences, CMPMODE::GT, 0.0f, lane_count);
    ops.cast_lanes(entries, view_tensor_as<float>(sorted_lanes), AscendC::RoundMode::CAST_RINT);
    ops.shift_lanes_left(entries, entries, kIndexBits);
    ops.add_lanes(entries, entries, end_indices_);
    return compare_mask_.compact_lanes(scratch_buffer_, entries, lane_count);
  }

  const ShortSort<kSortSize> sorter_;
  const PenaltyArgs& args_;
  const LocalTensor<uint32_t> counts_;
  const LocalTensor<uint16_t> counted_lanes_;  // The lanes whose count is not 0.
  const Int32Tensor history_, ids_, scratch_buffer_, selected_lanes_;
  const Int32Tensor end_indices_;  // 1, 2, 3, ...
  const StridedReader reader_;
  const CompareMask compare_mask_;
  uint32_t distinct_count_ = 0;
};

}  // namespace serveops::ascend
