// The last launch of sampling_mask. One core finds each row's threshold, and compares the row's
// tiles with it. The bits of a comparison are already in the format of the bitmask.
#include "csrc_ascendc/arguments/sampling.h"
#include "csrc_ascendc/device/memory/element_writer.h"
#include "csrc_ascendc/device/memory/int_stream.h"
#include "csrc_ascendc/device/sampling/threshold.h"

namespace serveops::ascend {

class MaskKernel {
 public:
  __aicore__ inline explicit MaskKernel(const SamplingArgs& args)
      : args_(args),
        tiles_(args),
        reducer_(tiles_.lane_count),
        search_(args, tiles_, reducer_),
        faults_(args.faults) {}

  __aicore__ inline void process_row(int64_t row) {
    const RowFilters filters(args_, row);
    filters.error.report_error(faults_, row);
    const RowSummary summary(args_, filters, row);
    const float max_logit = filters.is_active ? summary.find_row_maximum().value : kInfinity;
    const bool has_distribution = is_finite(max_logit);
    Threshold threshold{kInfinity};
    if (has_distribution) {
      search_.load_row(summary, filters, max_logit);
      search_.find_thresholds(summary, filters);
      threshold = exclude_overflow(search_.filter_threshold, max_logit, filters.temperature);
    }

    const KeptTokens kept_tokens(search_.buffer, tiles_.lane_count);
    const Int32Tensor bits = view_tensor_as<int32_t>(reducer_.compare_mask.bits);
    const int64_t tile_count = summary.layout.tile_count, max_ids = args_.list_size;
    const int64_t row_word_count = ceil_div(args_.logits.table.column_count, 32);
    TileIterator iterator(tiles_, summary, {0, has_distribution ? tile_count : 0}, threshold.value);
    int64_t kept_count = 0;
    for (int64_t tile = 0; tile < tile_count; ++tile) {
      const int64_t first_word = tile * kLogitTileSize / 32;
      const int64_t word_count = min_int64(kLogitTileSize / 32, row_word_count - first_word);
      int32_t tile_kept_count = 0;
      if (iterator.is_next_tile(tile) && iterator.load_next_tile()) {
        tile_kept_count = mark_kept_tokens(iterator, kept_tokens, threshold);
      } else {
        VectorOps(word_count).fill_lanes(bits, 0);
      }
      sync_pipes<HardEvent::V_MTE3>();
      copy_to_global(slice_global_array(args_.bitmask, row * row_word_count + first_word), bits,
                     {4 * word_count});
      const int64_t id_count = min_int64(tile_kept_count, max_ids - kept_count);
      if (id_count > 0) {
        copy_to_global(slice_global_array(args_.list_ids, row * max_ids + kept_count),
                       kept_tokens.lanes, {4 * id_count});
      }
      sync_pipes<HardEvent::MTE3_V>();
      kept_count += tile_kept_count;
    }
    padding_.open_output(args_.list_ids, row * max_ids + kept_count);
    padding_.append_repeated_value(-1, max_ids - kept_count);
    padding_.flush_values();
    writer_.write_element(args_.row_results, row, kept_count);
  }

 private:
  // Raises `threshold` past the logits whose log-probability overflows to -inf in top_logprobs.
  __aicore__ inline static Threshold exclude_overflow(const Threshold& threshold, float max_logit,
                                                      float temperature) {
    if (is_finite((threshold.value - max_logit) / temperature)) return threshold;
    int64_t low_ordinal = convert_to_ordinal(threshold.value),
            high_ordinal = convert_to_ordinal(max_logit);
    while (high_ordinal - low_ordinal > 1) {
      const int64_t middle_ordinal = (low_ordinal + high_ordinal) >> 1;
      (is_finite((convert_from_ordinal(middle_ordinal) - max_logit) / temperature) ? high_ordinal
                                                                                   : low_ordinal) =
          middle_ordinal;
    }
    return {convert_from_ordinal(high_ordinal)};
  }

  // Writes the tile's kept tokens to the mask and `kept_tokens.lanes`, and returns their count.
  __aicore__ inline int32_t mark_kept_tokens(const TileIterator& tile,
                                             const KeptTokens& kept_tokens,
                                             Threshold& threshold) const {
    const CompareMask& compare_mask = reducer_.compare_mask;
    const FloatTensor &logits = tiles_.values, &kept_logits = reducer_.scratch_buffer;
    // Ties are kept in the lanes before `tie_end`.
    int32_t tie_end = threshold.tie_count == kAllTies ? tile.token_count : 0;
    if (threshold.get_part_count() == 2) {
      const int32_t tie_count =
          kept_tokens.compact_part(compare_mask, logits, tile.token_count, threshold, 1);
      if (tie_count > 0) tie_end = read_lane(kept_tokens.lanes, tie_count - 1) + 1;
      threshold.tie_count -= tie_count;
    }
    // The bits after the last token must be 0.
    VectorOps(round_up_to_multiple(tile.token_count, kRepeatWords))
        .fill_lanes(kept_logits, -kInfinity);
    if (tie_end < tile.token_count) {
      compare_mask.compare_lanes(logits, CMPMODE::GT, threshold.value, tile.token_count);
      compare_mask.select_lanes(kept_logits, logits, -kInfinity, tile.token_count);
    }
    if (tie_end > 0) {
      compare_mask.compare_lanes(logits, CMPMODE::GE, threshold.value, tie_end);
      compare_mask.select_lanes(kept_logits, logits, -kInfinity, tie_end);
    }
    compare_mask.compare_lanes(kept_logits, CMPMODE::GT, -kInfinity, tile.token_count);
    const int32_t kept_count =
        compare_mask.compact_lanes(kept_tokens.lanes, kept_tokens.lane_indices, tile.token_count);
    VectorOps(kept_count)
        .add_lanes(kept_tokens.lanes, kept_tokens.lanes, static_cast<int32_t>(tile.first_id));
    return kept_count;
  }

  const SamplingArgs& args_;
  LogitTiles tiles_;
  const TileReducer reducer_;
  ThresholdSearch search_;
  FaultLog faults_;
  ElementWriter writer_;
  IntStream<int32_t> padding_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_sampling_mask(SamplingArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  MaskKernel kernel(args);
  const Range core_rows = get_core_range(args.map.batch_size);
  for (int64_t row = core_rows.begin; row < core_rows.end; ++row) kernel.process_row(row);
}
