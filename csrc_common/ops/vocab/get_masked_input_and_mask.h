#pragma once

#include "csrc_common/core/host.h"
#include "csrc_common/ops/vocab/vocab_shard.h"

namespace serveops {

struct MaskedInputParams {
  Ints ids;
  int64_t id_count;
  VocabShard shard;
  void* masked_ids;  // Has the dtype of `ids`.
  uint8_t* mask;
};
SERVEOPS_DECLARE_KERNELS(MaskedInputParams)

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>> get_masked_input_and_mask(
    const Tensor<Host>& input, Dim<Host> org_start, Dim<Host> org_end, Dim<Host> padding,
    Dim<Host> added_start, Dim<Host> added_end) {
  Host host(Op::get_masked_input_and_mask, input);
  const Argument input_view = host.view_tensor("input", input).expect_ints();
  VocabShard shard{};
  if constexpr (Host::kRuns) {
    shard = VocabShard::create(input_view.op, org_start, org_end, padding, added_start, added_end);
    const int64_t last_id = min_int64(added_end - 1, kMaxInt32);
    if (input_view.dtype == DType::kInt32 && shard.get_local_index(last_id) > kMaxInt32) {
      reject_argument(Error::kValue, input_view.op,
                      "input must be int64 for a shard whose local indices reach ",
                      shard.get_local_index(last_id), ", got int32");
    }
  }

  const Shape<Host> shape = host.get_shape(input);
  auto masked_ids = host.allocate_like(shape, input);
  auto mask = host.allocate_tensor(shape, DType::kBool);
  if constexpr (Host::kRuns) {
    host.launch_op(MaskedInputParams{view_ints(host, input_view, input),
                                     input_view.get_element_count(), shard,
                                     host.get_data(masked_ids), get_data_as<uint8_t>(host, mask)});
  }
  return {std::move(masked_ids), std::move(mask)};
}

}  // namespace serveops
