#include "csrc_common/ops/vocab/get_masked_input_and_mask.h"
#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {
namespace {

template <class Id>
SERVEOPS_VECTORISED void mask_ids(const Id* __restrict ids, Id* __restrict masked_ids,
                                  uint8_t* __restrict mask, int64_t id_count,
                                  const VocabShard shard) {
  for (int64_t i = 0; i < id_count; ++i) {
    const int64_t local_index = shard.get_local_index(ids[i]);
    masked_ids[i] = static_cast<Id>(max_int64(local_index, 0));
    mask[i] = static_cast<uint64_t>(local_index) >> 63;
  }
}

template <class Id>
void launch_mask_ids(const MaskedInputParams& params, Threads threads) {
  parallel_for(threads, params.id_count, 2 * kGrainBytes / sizeof(Id),
               [&](int64_t begin, int64_t end) {
                 mask_ids(static_cast<const Id*>(params.ids.data) + begin,
                          static_cast<Id*>(params.masked_ids) + begin, params.mask + begin,
                          end - begin, params.shard);
               });
}

}  // namespace

Fault launch_op(const MaskedInputParams& params, Threads threads) {
  params.ids.item_bytes == 8 ? launch_mask_ids<int64_t>(params, threads)
                             : launch_mask_ids<int32_t>(params, threads);
  return {};
}

}  // namespace serveops::cpu
