// The last launch of sample. One core selects each row's token from its candidates. If the row has
// a top_k, or top_p rejects every candidate, the core finds the threshold and scores the kept
// tokens.
#include "csrc_ascendc/arguments/sampling.h"
#include "csrc_ascendc/device/memory/element_writer.h"
#include "csrc_ascendc/device/sampling/gumbel_max.h"
#include "csrc_ascendc/device/sampling/threshold.h"

namespace serveops::ascend {

class SampleKernel {
 public:
  __aicore__ inline explicit SampleKernel(const SamplingArgs& args)
      : args_(args), tiles_(args), reducer_(tiles_.lane_count), search_(args, tiles_, reducer_) {}

  __aicore__ inline int32_t sample_row(int64_t row, RowFilters& filters) {
    const RowSummary summary(args_, filters, row);
    const Maximum maximum = summary.find_row_maximum();
    if (!is_finite(maximum.value)) return -1;
    if (filters.is_greedy()) return maximum.index;
    search_.load_row(summary, filters, maximum.value);
    if (filters.has_candidates()) {
      const int32_t token = select_candidate(summary, filters, maximum.value);
      if (token >= 0) return token;
    }

    search_.find_thresholds(summary, filters);
    filters.top_p = 1;  // The threshold has applied top_p, so one candidate is enough.
    GumbelMaxSampler sampler(args_, summary, filters, maximum, tiles_, reducer_, search_.buffer);
    const Threshold& threshold = search_.filter_threshold;
    const float pruned_logit = sampler.compute_min_logit(kMaxNoise);
    sampler.score_tiles({0, summary.layout.tile_count},
                        pruned_logit > threshold.value ? Threshold{pruned_logit} : threshold);
    return sampler.candidates.token_count > 0 ? sampler.candidates.tokens[0].id : maximum.index;
  }

 private:
  // The masses round differently from the sums of ThresholdSearch. This margin exceeds that
  // difference, so that top_logprobs and sampling_mask keep the sampled token.
  static constexpr float kCandidateMargin = 8 * kTopPMargin;

  // Returns -1 if a candidate that the list omits could have the highest score.
  __aicore__ inline int32_t select_candidate(const RowSummary& summary, const RowFilters& filters,
                                             float max_logit) const {
    CandidateList candidates(filters);
    candidates.merge_lists(summary);
    if (filters.top_p == 1) return candidates.token_count > 0 ? candidates.tokens[0].id : -1;
    const float target_mass =
        filters.top_p * (filters.has_min_p_total()
                             ? sum_row_mass(summary, candidates.token_count, candidates.token_count)
                             : search_.get_row_sums().weight);
    ScoredToken best_candidate{-1, 0, -kInfinity};
    for (int32_t i = 0;
         i < candidates.token_count && candidates.tokens[i].score > best_candidate.score; ++i) {
      ScoredToken candidate = candidates.tokens[i];
      const float mass = sum_row_mass(summary, candidates.token_count, i);
      if (mass > 0 && mass >= target_mass * (1 - kCandidateMargin)) continue;
      if (mass > 0 && filters.truncate_top_p) {
        const float log_weight = (candidate.logit - max_logit) / filters.temperature;
        candidate.score +=
            min_float(reducer_.compute_scalar_ln(target_mass - mass) - log_weight, 0);
      }
      if (candidate.score > best_candidate.score) best_candidate = candidate;
    }
    return best_candidate.score >= candidates.omitted_score ? best_candidate.id : -1;
  }

  __aicore__ inline static float sum_row_mass(const RowSummary& summary, int32_t candidate_count,
                                              int32_t candidate_index) {
    float mass = 0;
    for (int64_t tile = 0; tile < summary.layout.tile_count; ++tile) {
      mass += summary.read_float_word(
          summary.layout.get_mass_offset(summary.row, tile, candidate_count) + candidate_index);
    }
    return mass;
  }

  const SamplingArgs& args_;
  LogitTiles tiles_;
  const TileReducer reducer_;
  ThresholdSearch search_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_sample(SamplingArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  SampleKernel kernel(args);
  FaultLog faults(args.faults);
  ElementWriter writer;
  const Range core_rows = get_core_range(args.map.batch_size);
  for (int64_t row = core_rows.begin; row < core_rows.end; ++row) {
    RowFilters filters(args, row);
    filters.error.report_error(faults, row);
    writer.write_element(args.row_results, row,
                         filters.is_active ? kernel.sample_row(row, filters) : -1);
  }
}
