// The launch of sample that tests candidates against top_p. For each tile and each candidate of its
// row, it writes the candidate's mass: the weight of the tokens that come before the candidate.
#include "csrc_ascendc/arguments/sampling.h"
#include "csrc_ascendc/device/sampling/candidate_list.h"
#include "csrc_ascendc/device/sampling/min_p.h"

namespace serveops::ascend {

class MassKernel {
 public:
  __aicore__ inline explicit MassKernel(const SamplingArgs& args)
      : args_(args), tiles_(args), reducer_(tiles_.lane_count) {}

  __aicore__ inline void process_tiles(int64_t row, const Range& tile_range) {
    const RowFilters filters(args_, row);
    if (!filters.has_candidates() || filters.top_p == 1) return;
    const RowSummary summary(args_, filters, row);
    const Maximum maximum = summary.find_row_maximum();
    if (!is_finite(maximum.value)) return;
    CandidateList candidates(filters);
    candidates.merge_lists(summary);

    // A sentinel after the last token that min_p keeps has top_p's total as its mass. The row's
    // argmax has mass 0, so its logit is set to +inf, for which no tile is read.
    const float min_p_logit =
        compute_min_p_threshold(maximum.value, filters.temperature, filters.min_p);
    candidates.tokens[candidates.token_count] = {
        static_cast<int32_t>(kMaxInt32), filters.has_min_p_total() ? min_p_logit : kInfinity, 0};
    float min_logit = kInfinity;
    for (int32_t i = 0; i <= candidates.token_count; ++i) {
      if (candidates.tokens[i].id == maximum.index) candidates.tokens[i].logit = kInfinity;
      min_logit = min_float(min_logit, candidates.tokens[i].logit);
    }

    output_.open_output(args_.workspace, summary.layout.get_mass_offset(row, tile_range.begin,
                                                                        candidates.token_count));
    TileIterator iterator(tiles_, summary, tile_range, min_logit);
    for (int64_t tile = tile_range.begin; tile < tile_range.end; ++tile) {
      const bool is_loaded = iterator.is_next_tile(tile) && iterator.load_next_tile();
      const float tile_maximum = is_loaded ? summary.read_tile_maximum(tile) : -kInfinity;
      if (is_loaded) {
        reducer_.compute_weights(tiles_.values, iterator.token_count, maximum.value,
                                 filters.temperature);
      }
      for (int32_t i = 0; i <= candidates.token_count; ++i) {
        const ScoredToken& token = candidates.tokens[i];
        const float mass = tile_maximum >= token.logit ? sum_tile_mass(iterator, token) : 0;
        output_.append_value(get_float_bits(mass));
      }
    }
    output_.flush_values();
  }

 private:
  __aicore__ inline float sum_tile_mass(const TileIterator& tile, const ScoredToken& token) const {
    const int32_t earlier_count =
        static_cast<int32_t>(clamp(token.id - tile.first_id, 0, tile.token_count));
    const bool is_earlier_tile = earlier_count == tile.token_count;
    const float mass = reducer_.sum_matching_weights(
        tiles_.values, is_earlier_tile ? CMPMODE::GE : CMPMODE::GT, token.logit, tile.token_count);
    if (is_earlier_tile || earlier_count == 0) return mass;
    return mass +
           reducer_.sum_matching_weights(tiles_.values, CMPMODE::EQ, token.logit, earlier_count);
  }

  const SamplingArgs& args_;
  LogitTiles tiles_;
  const TileReducer reducer_;
  IntStream<int32_t> output_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_sample_masses(SamplingArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  serveops::ascend::MassKernel kernel(args);
  serveops::ascend::process_core_tiles(args, kernel);
}
