// Launches the kernels for padding.
#include "csrc_ascendc/arguments/padding.h"
#include "csrc_ascendc/launch/support.h"
#include "csrc_common/ops/padding/pack.h"
#include "csrc_common/ops/padding/restore_padding.h"

namespace serveops::ascend {
namespace {

PackPlan make_pack_plan(const Pack& pack) {
  const int64_t batch_size = pack.batch_size;
  return {pack.width,
          pack.capacity,
          pack.max_length,
          pack.draft_width,
          pack.pad_left,
          pack.has_one_row_per_prefill,
          make_array(pack.lengths, batch_size),
          make_array(pack.cum_offsets, batch_size),
          make_array(pack.row_map, batch_size),
          make_array(pack.encoder_lens, batch_size),
          make_array(pack.decoder_lens, batch_size),
          make_array(pack.cu_seqlens, batch_size + 1),
          make_array(pack.cu_seqlens_copy, batch_size + 1),
          make_array(pack.row_offsets, batch_size),
          make_array(pack.batch_ids, pack.capacity),
          make_array(pack.padding_offsets, pack.capacity)};
}

}  // namespace

int launch_op(const RestorePaddingParams& params, const LaunchContext& context) {
  const int64_t batch_size = params.rows_per_sequence.compute_quotient(params.move.row_count);
  if (batch_size == 0) return ACL_SUCCESS;
  RestorePaddingArgs args{make_row_result(params.move, batch_size, context),
                          make_rows(params.move.source),
                          make_array(params.cu_seqlens, batch_size + 1),
                          params.token_count,
                          params.max_len,
                          params.rows_per_sequence.divisor,
                          params.pad_left,
                          make_fault_target(Op::restore_padding, context)};
  return SERVEOPS_LAUNCH(restore_padding, get_core_count(args.result.grid), args, context);
}

int launch_op(const PackParams& params, const LaunchContext& context) {
  const Pack& first_pack = params.packs[0];
  PackArgs args{};
  args.values =
      make_row_result({first_pack.source, first_pack.values, first_pack.capacity, first_pack.fill},
                      first_pack.batch_size, context);
  args.source = make_rows(first_pack.source);
  args.draft = make_rows(first_pack.draft);
  args.source_row_count = first_pack.source_row_count;
  for (int i = 0; i < params.pack_count; ++i) args.plans[i] = make_pack_plan(params.packs[i]);
  args.plan_count = params.pack_count;
  args.faults = make_fault_target(first_pack.op, context);
  return SERVEOPS_LAUNCH(pack, get_core_count(args.values.grid), args, context);
}

}  // namespace serveops::ascend
