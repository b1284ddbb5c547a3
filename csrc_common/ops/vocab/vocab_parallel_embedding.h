#pragma once

#include "csrc_common/ops/gather/row_move.h"
#include "csrc_common/ops/vocab/vocab_shard.h"

namespace serveops {

struct VocabEmbeddingParams {
  RowMove move;
  Ints ids;
  VocabShard shard;

  SERVEOPS_INLINE RowLocation locate_row(int64_t row) const {
    const int64_t index = shard.get_local_index(ids[row]);
    return {index >= 0 ? move.source.get_offset(0, index) : kNoRow, false};
  }

  // Every id is valid, since an id outside the shard may belong to another rank.
  SERVEOPS_INLINE Fault diagnose_row(int64_t) const { return {}; }
};
SERVEOPS_DECLARE_KERNELS(VocabEmbeddingParams)

template <class Host>
Tensor<Host> vocab_parallel_embedding(const Tensor<Host>& input_ids, const Tensor<Host>& weight,
                                      Dim<Host> org_start, Dim<Host> org_end, Dim<Host> padding,
                                      Dim<Host> added_start, Dim<Host> added_end) {
  Host host(Op::vocab_parallel_embedding, weight);
  const Argument input_ids_view = host.view_tensor("input_ids", input_ids).expect_ints();
  const Argument weight_view =
      host.view_tensor("weight", weight).expect_rank(2, 2, "[rows, hidden]");
  VocabShard shard{};
  if constexpr (Host::kRuns) {
    shard =
        VocabShard::create(input_ids_view.op, org_start, org_end, padding, added_start, added_end);
    if (weight_view.sizes[0] < shard.get_row_count()) {
      weight_view.reject_shape("at least the shard's ", shard.get_row_count(), " rows");
    }
    if (shard.is_unsharded_size(weight_view.sizes[0])) {
      weight_view.reject_shape("only the shard's ", shard.get_row_count(),
                               " rows and its padding, not the whole vocabulary");
    }
    expect_result_fits(input_ids_view.op, input_ids_view.get_element_count(), weight_view.sizes[1]);
  }

  auto out = host.allocate_like(
      append_trailing_sizes(host.get_shape(input_ids), host.get_shape(weight), 1), weight);
  if constexpr (Host::kRuns) {
    host.launch_op(VocabEmbeddingParams{{view_rows(host, weight_view, weight, 0),
                                         host.get_data(out),
                                         input_ids_view.get_element_count(),
                                         {}},
                                        view_ints(host, input_ids_view, input_ids),
                                        shard});
  }
  return out;
}

}  // namespace serveops
