#include "csrc_common/ops/gather/batch_gather.h"
#include "csrc_common/ops/gather/gather_last_token.h"
#include "csrc_common/ops/gather/rebuild_padding.h"
#include "csrc_common/ops/padding/restore_padding.h"
#include "csrc_common/ops/vocab/vocab_parallel_embedding.h"
#include "csrc_cuda/gather/move_rows.cuh"

namespace serveops::cuda {

void launch_op(const BatchGatherParams& params, const LaunchContext& context) {
  move_rows(params, context);
}
void launch_op(const GatherLastTokenParams& params, const LaunchContext& context) {
  move_rows(params, context);
}
void launch_op(const RebuildPaddingParams& params, const LaunchContext& context) {
  move_rows(params, context);
}
void launch_op(const RestorePaddingParams& params, const LaunchContext& context) {
  move_rows(params, context);
}
void launch_op(const VocabEmbeddingParams& params, const LaunchContext& context) {
  move_rows(params, context);
}

}  // namespace serveops::cuda
