// The last launch of top_logprobs. One core finds each row's filter threshold and the threshold of
// its highest tokens, and sorts only those tokens.
#include "csrc_ascendc/arguments/sampling.h"
#include "csrc_ascendc/device/memory/element_writer.h"
#include "csrc_ascendc/device/sampling/threshold.h"
#include "csrc_ascendc/device/vector/short_sort.h"

namespace serveops::ascend {

class LogprobKernel {
 public:
  __aicore__ inline explicit LogprobKernel(const SamplingArgs& args)
      : args_(args),
        tiles_(args),
        reducer_(tiles_.lane_count),
        search_(args, tiles_, reducer_),
        top_ids_(allocate_tensor<int64_t>(kMaxListSize)),
        top_logprobs_(allocate_tensor<float>(kMaxListSize)),
        faults_(args.faults) {}

  __aicore__ inline void process_row(int64_t row) {
    RowFilters filters(args_, row);
    const int64_t token = read_int(args_.tokens, row);
    const bool has_token = is_in_range(token, args_.logits.table.column_count);
    filters.error.check_value(!filters.is_active || has_token || token == -1, ErrorCode::kToken,
                              token);
    filters.error.report_error(faults_, row);

    const RowSummary summary(args_, filters, row);
    max_logit_ = filters.is_active ? summary.find_row_maximum().value : kInfinity;
    const bool has_distribution = is_finite(max_logit_);
    const Threshold& threshold = search_.filter_threshold;
    if (has_distribution) {
      search_.load_row(summary, filters, max_logit_);
      search_.find_thresholds(summary, filters);
      temperature_ = filters.temperature;
      const PartialSums& kept_sums = threshold.kept_sums;
      log_total_ = kept_sums.token_count > 1
                       ? reducer_.compute_scalar_ln(max_float(kept_sums.weight, 1))
                       : 0;
    }

    int64_t rank = 0, earlier_tie_count = 0;
    float logprob = has_token ? make_float(kNanBits) : -kInfinity;
    if (has_token && has_distribution) {
      for (int64_t tile = 0; tile < summary.layout.tile_count; ++tile) {
        rank += summary.read_tile_word(tile, kRankWord);
        earlier_tie_count += summary.read_tile_word(tile, kEarlierTiesWord);
      }
      const float logit = read_masked_logit(args_, row, token);
      const bool is_tie = logit == threshold.value;
      logprob = compute_logprob(
          logit, logit > threshold.value || (is_tie && earlier_tie_count < threshold.tie_count),
          is_tie && earlier_tie_count + 1 == threshold.tie_count);
    }
    writer_.write_element(args_.row_results, row, rank);
    writer_.write_element(args_.token_logprobs, row, get_float_bits(logprob));
    if (args_.list_size > 0) write_top_tokens(summary, has_distribution);
  }

 private:
  static constexpr uint32_t kMaxListSize = 128, kNanBits = 0x7fc00000;

  __aicore__ inline float compute_logprob(float logit, bool is_kept, bool is_last_kept) const {
    if (!is_kept) return -kInfinity;
    const float logprob = (logit - max_logit_) / temperature_ - log_total_;
    return is_last_kept ? logprob + search_.filter_threshold.log_fraction : logprob;
  }

  __aicore__ inline void write_top_tokens(const RowSummary& summary, bool has_distribution) {
    const FloatTensor sorted_pairs = has_distribution ? sort_top_tokens(summary) : FloatTensor();
    const int32_t kept_count =
        has_distribution ? search_.filter_threshold.kept_sums.token_count : 0;
    sync_pipes<HardEvent::MTE3_S>();
    for (int32_t rank = 0; rank < args_.list_size; ++rank) {
      top_ids_.SetValue(rank, has_distribution
                                  ? view_tensor_as<int32_t>(sorted_pairs).GetValue(2 * rank + 1)
                                  : -1);
      top_logprobs_.SetValue(rank, has_distribution
                                       ? compute_logprob(sorted_pairs.GetValue(2 * rank),
                                                         rank < kept_count, rank + 1 == kept_count)
                                       : make_float(kNanBits));
    }
    sync_pipes<HardEvent::S_V>();
    sync_pipes<HardEvent::S_MTE3>();
    const int64_t first_index = summary.row * args_.list_size;
    copy_to_global(slice_global_array(args_.list_ids, first_index), top_ids_,
                   {8 * args_.list_size});
    copy_to_global(slice_global_array(args_.top_logprobs, first_index), top_logprobs_,
                   {4 * args_.list_size});
  }

  // Equal logits enter the stable sort in the order of their ids, and before its -inf padding.
  __aicore__ inline FloatTensor sort_top_tokens(const RowSummary& summary) {
    const KeptTokens kept_tokens(search_.buffer, tiles_.lane_count);
    VectorOps(kMaxListSize).fill_lanes(sorter_.values, -kInfinity);
    Threshold threshold = search_.list_threshold;
    uint32_t list_size = 0;
    TileIterator tile(tiles_, summary, {0, summary.layout.tile_count}, threshold.value);
    while (tile.load_next_tile()) {
      for (int32_t part_index = 0; part_index < threshold.get_part_count(); ++part_index) {
        const int32_t kept_count = kept_tokens.compact_part(
            reducer_.compare_mask, tiles_.values, tile.token_count, threshold, part_index);
        if (part_index == 1) threshold.tie_count -= kept_count;
        sync_pipes<HardEvent::V_S>();
        for (int32_t i = 0; i < kept_count && list_size < kMaxListSize; ++i, ++list_size) {
          // Adding 0 turns -0 into +0, in case the sort distinguishes them.
          sorter_.values.SetValue(list_size, kept_tokens.logits.GetValue(i) + 0.0f);
          sorter_.indices.SetValue(
              list_size, static_cast<int32_t>(tile.first_id + kept_tokens.lanes.GetValue(i)));
        }
        sync_pipes<HardEvent::S_V>();
      }
    }
    return sorter_.sort_descending();
  }

  const ShortSort<kMaxListSize> sorter_;
  const SamplingArgs& args_;
  LogitTiles tiles_;
  const TileReducer reducer_;
  ThresholdSearch search_;
  const LocalTensor<int64_t> top_ids_;
  const FloatTensor top_logprobs_;
  FaultLog faults_;
  ElementWriter writer_;
  float max_logit_ = 0, temperature_ = 1, log_total_ = 0;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_top_logprobs(SamplingArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  LogprobKernel kernel(args);
  const Range core_rows = get_core_range(args.map.batch_size);
  for (int64_t row = core_rows.begin; row < core_rows.end; ++row) kernel.process_row(row);
}
