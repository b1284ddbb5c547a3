// Launches the kernels for gathers.
#include "csrc_ascendc/arguments/gather.h"
#include "csrc_ascendc/launch/support.h"
#include "csrc_common/ops/gather/batch_gather.h"
#include "csrc_common/ops/gather/gather_last_token.h"
#include "csrc_common/ops/gather/rebuild_padding.h"
#include "csrc_common/ops/vocab/vocab_parallel_embedding.h"

namespace serveops::ascend {
namespace {

GatherRowsArgs make_gather_args(Op op, const RowMove& move, int64_t source_row_count,
                                const GmArray& indices, const LaunchContext& context) {
  GatherRowsArgs args{};
  args.result = make_row_result(move, move.row_count, context);
  args.source = make_rows(move.source);
  args.source_row_count = source_row_count;
  args.faults = make_fault_target(op, context);
  args.indices = indices;
  return args;
}

int launch_gather_rows(GatherRowsArgs args, const LaunchContext& context) {
  if (args.result.grid.row_count == 0) return ACL_SUCCESS;
  return SERVEOPS_LAUNCH(gather_rows, get_core_count(args.result.grid), args, context);
}

}  // namespace

int launch_op(const VocabEmbeddingParams& params, const LaunchContext& context) {
  GatherRowsArgs args =
      make_gather_args(Op::vocab_parallel_embedding, params.move, params.shard.get_row_count(),
                       make_array(params.ids, params.move.row_count), context);
  set_id_ranges(args.ranges, params.shard);
  return launch_gather_rows(args, context);
}

int launch_op(const BatchGatherParams& params, const LaunchContext& context) {
  const RowMove& move = params.move;
  const GmArray indices = make_array(params.indices, move.row_count);
  const int64_t indices_per_batch = params.indices_per_batch.divisor;
  const int64_t indices_per_source =
      move.source.outer_stride == 0 ? move.row_count : indices_per_batch;
  // Setting up a vector gather costs more than a few copies.
  if (move.row_count == 0 || indices_per_source < 32 ||
      !can_gather_on_chip(move.source, params.source_row_count, indices_per_source)) {
    GatherRowsArgs args =
        make_gather_args(Op::batch_gather, move, params.source_row_count, indices, context);
    args.indices_per_batch = indices_per_batch;
    return launch_gather_rows(args, context);
  }
  GatherElementsArgs args{plan_element_grid(move.row_count / indices_per_source, indices_per_source,
                                            get_elements_per_gather(move.source.bytes), context),
                          make_rows(move.source),
                          params.source_row_count,
                          indices_per_batch,
                          indices,
                          make_array(move.out, move.row_count, move.source.bytes),
                          make_fault_target(Op::batch_gather, context)};
  return SERVEOPS_LAUNCH(gather_elements, get_core_count(args.grid), args, context);
}

int launch_op(const GatherLastTokenParams& params, const LaunchContext& context) {
  const GmArray cu_seqlens = make_array(params.cu_seqlens, params.move.row_count + 1);
  return launch_gather_rows(
      make_gather_args(Op::gather_last_token, params.move, params.token_count, cu_seqlens, context),
      context);
}

int launch_op(const RebuildPaddingParams& params, const LaunchContext& context) {
  const int64_t batch_size = params.batch_size;
  GatherRowsArgs args = make_gather_args(Op::rebuild_padding, params.move, params.token_count,
                                         make_array(params.cu_seqlens, batch_size + 1), context);
  args.this_time_lens = make_array(params.this_time_lens, batch_size);
  args.decoder_lens = make_array(params.decoder_lens, batch_size);
  args.encoder_lens = make_array(params.encoder_lens, batch_size);
  args.output_slots = make_array(params.output_slots, params.move.row_count);
  args.output_bounds = make_array(params.output_cu_seqlens, batch_size);
  return launch_gather_rows(args, context);
}

}  // namespace serveops::ascend
