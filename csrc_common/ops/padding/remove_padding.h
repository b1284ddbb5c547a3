#pragma once

#include "csrc_common/ops/padding/pack.h"

namespace serveops {

// Returns the sum of the clamped `seq_lens`. Copies `seq_lens` to the host, which synchronizes.
template <class Host>
int64_t read_packed_length(const Tensor<Host>& x, const Tensor<Host>& seq_lens) {
  Host host(Op::remove_padding, x);
  const Argument x_view = host.view_tensor("x", x);
  x_view.expect_rank(2, x_view.rank, "[R, M, ...]");
  const Argument seq_lens_view = host.view_tensor("seq_lens", seq_lens).expect_per_row_ints();
  Pack pack = create_pack(host, x_view, seq_lens_view, seq_lens, "capacity", 0);
  pack.lengths.data = host.view_tensor_on_cpu(seq_lens_view.name, seq_lens).data;
  int64_t token_count = 0;
  for (int64_t row = 0; row < pack.batch_size; ++row) token_count += pack.get_length(row);
  return token_count;
}

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>> remove_padding(
    const Tensor<Host>& x, const Tensor<Host>& seq_lens, const OptionalTensor<Host>& row_map,
    Dim<Host> capacity, bool pad_left, const typename Host::Scalar& fill) {
  Host host(Op::remove_padding, x);
  const Argument x_view = host.view_tensor("x", x);
  x_view.expect_rank(2, x_view.rank, "[R, M, ...]");
  const Argument seq_lens_view = host.view_tensor("seq_lens", seq_lens).expect_per_row_ints();
  const Argument row_map_view =
      view_optional_tensor(host, "row_map", row_map).expect_per_row_ints();
  Pack pack;
  if constexpr (Host::kRuns) {
    if (!row_map_view) seq_lens_view.expect_row_count(x_view.sizes[0]);
    row_map_view.expect_row_count(seq_lens_view.get_row_count());
    pack = create_pack(host, x_view, seq_lens_view, seq_lens, "capacity", capacity);
    pack.fill = encode_fill(x_view, host.to_number(fill));
  }

  auto values = host.allocate_like(append_trailing_sizes({capacity}, host.get_shape(x), 2), x);
  auto cu_seqlens = host.allocate_tensor({host.get_shape(seq_lens)[0] + 1}, DType::kInt32);
  auto batch_ids = host.allocate_tensor({capacity}, DType::kInt32);
  auto padding_offsets = host.allocate_tensor({capacity}, DType::kInt32);
  if constexpr (Host::kRuns) {
    pack.pad_left = pad_left;
    pack.source = view_rows(host, x_view, x, 1);
    pack.row_map = view_ints(host, row_map_view, row_map);
    pack.values = host.get_data(values);
    pack.cu_seqlens = get_data_as<int32_t>(host, cu_seqlens);
    pack.batch_ids = get_data_as<int32_t>(host, batch_ids);
    pack.padding_offsets = get_data_as<int32_t>(host, padding_offsets);
    host.launch_op(PackParams{{pack, Pack{}}, 1});
  }
  return {std::move(values), std::move(cu_seqlens), std::move(batch_ids),
          std::move(padding_offsets)};
}

// Runs remove_padding with capacity = sum(seq_lens), which is unknown during shape inference.
template <class Host>
auto remove_padding_tight(const Tensor<Host>& x, const Tensor<Host>& seq_lens,
                          const OptionalTensor<Host>& row_map, bool pad_left,
                          const typename Host::Scalar& fill) {
  int64_t capacity = -1;
  if constexpr (Host::kRuns) capacity = read_packed_length<Host>(x, seq_lens);
  return remove_padding<Host>(x, seq_lens, row_map, capacity, pad_left, fill);
}

}  // namespace serveops
