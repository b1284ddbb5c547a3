// The launch of sample, top_logprobs and sampling_mask that reads every logit, and writes a summary
// of each tile.
#include "csrc_ascendc/arguments/sampling.h"
#include "csrc_ascendc/device/memory/int_stream.h"
#include "csrc_ascendc/device/sampling/summaries.h"

namespace serveops::ascend {

class ScanKernel {
 public:
  __aicore__ inline explicit ScanKernel(const SamplingArgs& args)
      : args_(args), tiles_(args), reducer_(tiles_.lane_count) {}

  __aicore__ inline void process_tiles(int64_t row, const Range& tile_range) {
    const RowFilters filters(args_, row);
    if (!filters.is_active) return;
    const RowSummary summary(args_, filters, row);
    const int64_t token = read_int(args_.tokens, row);
    const bool has_token = is_in_range(token, args_.logits.table.column_count);
    const float token_logit = has_token ? read_masked_logit(args_, row, token) : 0;

    output_.open_output(args_.workspace, summary.layout.get_summary_offset(row, tile_range.begin));
    for (int64_t tile = tile_range.begin; tile < tile_range.end; ++tile) {
      const int64_t first_id = tile * kLogitTileSize;
      const int32_t token_count = tiles_.load_tile(row, tile);
      if (tile + 1 < tile_range.end) tiles_.prefetch_tile(row, tile + 1);
      // ReduceMax does not define the order of NaN, so it becomes +inf.
      reducer_.compare_mask.compare_lanes(tiles_.values, CMPMODE::LT, kInfinity, token_count);
      reducer_.compare_mask.select_lanes(tiles_.values, tiles_.values, kInfinity, token_count);
      const Maximum maximum = reducer_.find_maximum(tiles_.values, token_count);
      const int64_t earlier_count = has_token ? clamp(token - first_id, 0, token_count) : 0;
      const int64_t header[kSummaryHeaderWords] = {
          get_float_bits(maximum.value), first_id + maximum.index,
          count_matches(CMPMODE::GE, token_logit, has_token ? token_count : 0),
          count_matches(CMPMODE::EQ, token_logit, earlier_count)};
      for (const int64_t word : header) output_.append_value(word);
      const bool has_sums = is_finite(maximum.value) && filters.has_bucket_sums();
      write_bucket_sums(summary, filters, has_sums ? token_count : 0, maximum.value);
    }
    output_.flush_values();
  }

 private:
  __aicore__ inline int32_t count_matches(CMPMODE mode, float bound, int64_t lane_count) const {
    return reducer_.compare_mask.compact_matching_lanes(reducer_.scratch_buffer, tiles_.values,
                                                        mode, bound, lane_count);
  }

  __aicore__ inline void write_bucket_sums(const RowSummary& summary, const RowFilters& filters,
                                           int32_t token_count, float max_logit) {
    const bool has_weights = token_count > 0 && filters.has_weights();
    if (has_weights)
      reducer_.compute_weights(tiles_.values, token_count, max_logit, filters.temperature);
    PartialSums bucket_sums;
    float weights[kMaxBuckets], previous_pivot = kInfinity;
    // Candidates need only the total weight. Counting -inf too does not change top_p's threshold.
    const bool is_total_only = has_weights && filters.has_candidates();
    if (is_total_only)
      bucket_sums = {token_count, reducer_.sum_lanes(reducer_.weights, token_count)};
    for (int64_t bucket_index = 0; bucket_index < args_.bucket_count; ++bucket_index) {
      const float pivot =
          token_count > 0 && !is_total_only ? summary.read_pivot(bucket_index) : previous_pivot;
      if (pivot < previous_pivot) {
        bucket_sums = reducer_.compute_partial_sums(tiles_.values, token_count, pivot, has_weights);
        previous_pivot = pivot;
      }
      output_.append_value(bucket_sums.token_count);
      weights[bucket_index] = bucket_sums.weight;
    }
    for (int64_t bucket_index = 0; bucket_index < args_.bucket_count; ++bucket_index) {
      output_.append_value(get_float_bits(weights[bucket_index]));
    }
  }

  const SamplingArgs& args_;
  LogitTiles tiles_;
  const TileReducer reducer_;
  IntStream<int32_t> output_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_logit_scan(SamplingArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  serveops::ascend::ScanKernel kernel(args);
  serveops::ascend::process_core_tiles(args, kernel);
}
