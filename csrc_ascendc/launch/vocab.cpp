// Launches the kernels for vocabulary shards.
#include "csrc_ascendc/arguments/vocab.h"
#include "csrc_ascendc/launch/support.h"
#include "csrc_common/ops/vocab/get_masked_input_and_mask.h"

namespace serveops::ascend {

int launch_op(const MaskedInputParams& params, const LaunchContext& context) {
  if (params.id_count == 0) return ACL_SUCCESS;
  MaskedInputArgs args{};
  args.grid = plan_element_grid(1, params.id_count, kElementGranularity, context);
  args.ids = make_array(params.ids, params.id_count);
  args.masked_ids = make_array(params.masked_ids, params.id_count, params.ids.item_bytes);
  args.mask = make_array(params.mask, params.id_count);
  set_id_ranges(args.ranges, params.shard);
  for (IdRange& range : args.ranges) {
    if (params.ids.item_bytes == 4) range.size = clamp(kMaxInt32 - range.start + 1, 0, range.size);
    args.is_wide |=
        range.size > 0 && max_int64(range.start, range.offset) + (range.size - 1) > kMaxInt32;
  }
  return SERVEOPS_LAUNCH(masked_input, get_core_count(args.grid), args, context);
}

}  // namespace serveops::ascend
