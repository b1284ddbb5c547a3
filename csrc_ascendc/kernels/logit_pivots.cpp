// The first launch for long rows that need a threshold: chooses pivots from a sample of each row.
//
// Poor pivots cost more passes later, but do not change which tokens are kept.
#include "csrc_ascendc/arguments/sampling.h"
#include "csrc_ascendc/device/memory/int_stream.h"
#include "csrc_ascendc/device/sampling/summaries.h"
#include "csrc_ascendc/device/vector/short_sort.h"

namespace serveops::ascend {

constexpr int64_t kSampleSize = 512;

// Each pivot costs a comparison of the whole row, so pivots far below top_k's rank are omitted. The
// factor of 3 is a margin: the first pivot's rank comes from only a few dozen sampled logits.
__aicore__ inline int64_t count_needed_pivots(const SamplingArgs& args, const RowFilters& filters) {
  const bool is_rank_unbounded = filters.top_k == 0 && !filters.is_unfiltered();
  if (is_rank_unbounded || args.mask.column_count >= 0) return args.bucket_count;
  return 3 * int64_t{filters.top_k} * args.bucket_count / args.logits.table.column_count + 1;
}

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_logit_pivots(SamplingArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops;
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  const ShortSort<kSampleSize> sorter;
  const ByteTensor raw_logits = allocate_tensor<uint8_t>(4 * kSampleSize);
  const StridedReader reader(/*is_int64=*/false);
  const CompareMask compare_mask(kSampleSize);
  IntStream<int32_t> pivots;
  GmTable sampled_logits = args.logits.table;
  // An even stride could coincide with a periodic pattern in the logits.
  sampled_logits.column_stride *= (sampled_logits.column_count / kSampleSize - 1) | 1;

  const Range core_rows = get_core_range(args.map.batch_size);
  for (int64_t row = core_rows.begin; row < core_rows.end; ++row) {
    const RowFilters filters(args, row);
    if (!filters.has_pivots()) continue;
    reader.read_row(raw_logits, sampled_logits, row, 0, kSampleSize);
    convert_to_float32(sorter.values, raw_logits, args.logits, kSampleSize);
    compare_mask.compare_lanes(sorter.values, CMPMODE::GT, kLowestFloat, kSampleSize);
    compare_mask.select_lanes(sorter.values, sorter.values, kLowestFloat, kSampleSize);
    const Int32Tensor sorted_pairs = view_tensor_as<int32_t>(sorter.sort_descending());
    const int64_t pivot_count = count_needed_pivots(args, filters);
    pivots.open_output(args.workspace, get_workspace_layout(args).get_row_offset(row));
    for (int64_t bucket_index = 0; bucket_index < args.bucket_count - 1; ++bucket_index) {
      const uint32_t rank =
          static_cast<uint32_t>((bucket_index + 1) * kSampleSize / args.bucket_count);
      pivots.append_value(bucket_index < pivot_count
                              ? sorted_pairs.GetValue(2 * rank)
                              : static_cast<int32_t>(get_float_bits(kLowestFloat)));
    }
    pivots.flush_values();
    sync_pipes<HardEvent::S_V>();
  }
}
