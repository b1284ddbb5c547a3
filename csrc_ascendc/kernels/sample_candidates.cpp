// The launch of sample that adds the noise to rows with no top_k. Each core writes one candidate
// list for its tiles of a row.
#include "csrc_ascendc/arguments/sampling.h"
#include "csrc_ascendc/device/sampling/gumbel_max.h"
#include "csrc_ascendc/device/sampling/min_p.h"

namespace serveops::ascend {

class CandidateKernel {
 public:
  __aicore__ inline explicit CandidateKernel(const SamplingArgs& args)
      : args_(args),
        tiles_(args),
        reducer_(tiles_.lane_count),
        buffer_(allocate_zeroed_floats(kBufferTiles * tiles_.lane_count)) {}

  __aicore__ inline void process_tiles(int64_t row, const Range& tile_range) {
    const RowFilters filters(args_, row);
    if (!filters.has_candidates()) return;
    const RowSummary summary(args_, filters, row);
    const Maximum maximum = summary.find_row_maximum();
    if (!is_finite(maximum.value)) return;
    GumbelMaxSampler sampler(args_, summary, filters, maximum, tiles_, reducer_, buffer_);

    // A model's logits mostly lie within kMaxNoise of the maximum, but few within kMaxCommonNoise.
    // So long rows are pruned by kMaxCommonNoise, and the core of the last tile adds the outliers.
    const bool has_outliers = summary.layout.tile_count >= kMinTilesForOutliers;
    const float pruned_logit =
        sampler.compute_min_logit(has_outliers ? kMaxCommonNoise : kMaxNoise);
    const float min_p_logit =
        compute_min_p_threshold(maximum.value, filters.temperature, filters.min_p);
    if (has_outliers && tile_range.end == summary.layout.tile_count && min_p_logit < pruned_logit) {
      sampler.append_outliers(min_p_logit, pruned_logit);
    }
    sampler.score_tiles(tile_range, {max_float(min_p_logit, pruned_logit)});

    output_.open_output(args_.workspace, summary.layout.get_list_offset(row, tile_range.begin));
    sampler.candidates.write_list(output_, tile_range.end);
    output_.flush_values();
  }

 private:
  // Finding the outliers costs as much as scoring one tile.
  static constexpr int64_t kMinTilesForOutliers = 4;

  const SamplingArgs& args_;
  LogitTiles tiles_;
  const TileReducer reducer_;
  const FloatTensor buffer_;
  IntStream<int32_t> output_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_sample_candidates(SamplingArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  serveops::ascend::CandidateKernel kernel(args);
  serveops::ascend::process_core_tiles(args, kernel);
}
