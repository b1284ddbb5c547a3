#pragma once

#include "csrc_common/ops/positions/mrope.h"

namespace serveops {

template <class Host>
void get_position_ids(const Tensor<Host>& out, const Tensor<Host>& input_ids,
                      const OptionalTensor<Host>& image_grid_thw) {
  Host host(Op::get_position_ids, out);
  const Argument out_view = host.view_tensor("out", out).expect_ints().expect_rank(2, 2, "[L, 3]");
  const Argument input_ids_view =
      host.view_tensor("input_ids", input_ids).expect_ints().expect_rank(1, 1, "[L]");
  const Argument image_grid_view = view_optional_tensor(host, "image_grid_thw", image_grid_thw);
  if constexpr (Host::kRuns) {
    MRopeParams params = create_mrope_params(input_ids_view);
    if (out_view.sizes[0] != params.token_count || out_view.sizes[1] != 3) {
      out_view.reject_shape("shape [", params.token_count, ", 3]");
    }
    // No position exceeds its token's index.
    out_view.expect_dtype(out_view.item_bytes == 8 || params.token_count <= kMaxInt32,
                          "int64 past 2^31 tokens");
    out_view.expect_writable_layout();
    params.grid_counts[0] = count_grids(image_grid_view);
    params.tokens = view_ints(host, input_ids_view, input_ids);
    params.uses_markers = true;
    params.grids[0] = view_ints(host, image_grid_view, image_grid_thw);
    params.spatial_merge = 2;
    params.out = out_view.data;
    params.out_bytes = out_view.item_bytes;
    params.axis_stride = out_view.get_stride(1);
    params.token_stride = out_view.get_stride(0);
    host.launch_op(params);
  }
}

}  // namespace serveops
