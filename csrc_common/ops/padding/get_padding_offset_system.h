#pragma once

#include "csrc_common/ops/padding/pack.h"

namespace serveops {

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>>
get_padding_offset_system(const Tensor<Host>& input_ids, const Tensor<Host>& cum_offsets,
                          const Tensor<Host>& cum_offsets_merged, Dim<Host> token_num,
                          const Tensor<Host>& seq_len, const Tensor<Host>& seq_len_merged,
                          const Tensor<Host>& seq_mapping) {
  Host host(Op::get_padding_offset_system, input_ids);
  const Argument input_ids_view =
      host.view_tensor("input_ids", input_ids).expect_ints().expect_rank(2, 2, "[R, M]");
  const Argument cum_offsets_view =
      host.view_tensor("cum_offsets", cum_offsets).expect_per_row_ints();
  const Argument merged_offsets_view =
      host.view_tensor("cum_offsets_merged", cum_offsets_merged).expect_per_row_ints();
  const Argument seq_len_view = host.view_tensor("seq_len", seq_len).expect_per_row_ints();
  const Argument merged_len_view =
      host.view_tensor("seq_len_merged", seq_len_merged).expect_per_row_ints();
  const Argument seq_mapping_view =
      host.view_tensor("seq_mapping", seq_mapping).expect_per_row_ints();
  Pack pack;
  if constexpr (Host::kRuns) {
    for (const Argument& view :
         {cum_offsets_view, merged_offsets_view, merged_len_view, seq_mapping_view}) {
      view.expect_row_count(seq_len_view.get_row_count());
    }
    pack = create_pack(host, input_ids_view, seq_len_view, seq_len, "token_num", token_num);
  }

  const Shape<Host> token_shape{token_num}, row_shape{host.get_shape(seq_len)[0]};
  auto packed_ids = host.allocate_like(token_shape, input_ids);
  auto row_offsets = host.allocate_tensor(row_shape, DType::kInt32);
  auto merged_row_offsets = host.allocate_tensor(row_shape, DType::kInt32);
  auto padding_offsets = host.allocate_tensor(token_shape, DType::kInt32);
  auto merged_padding_offsets = host.allocate_tensor(token_shape, DType::kInt32);
  if constexpr (Host::kRuns) {
    Pack merged_pack = pack;
    merged_pack.lengths = view_ints(host, merged_len_view, seq_len_merged);
    merged_pack.max_length = kMaxInt32;
    merged_pack.cum_offsets = view_ints(host, merged_offsets_view, cum_offsets_merged);
    merged_pack.row_offsets = get_data_as<int32_t>(host, merged_row_offsets);
    merged_pack.padding_offsets = get_data_as<int32_t>(host, merged_padding_offsets);

    pack.source = view_rows(host, input_ids_view, input_ids, 1);
    pack.row_map = view_ints(host, seq_mapping_view, seq_mapping);
    pack.cum_offsets = view_ints(host, cum_offsets_view, cum_offsets);
    pack.values = host.get_data(packed_ids);
    pack.row_offsets = get_data_as<int32_t>(host, row_offsets);
    pack.padding_offsets = get_data_as<int32_t>(host, padding_offsets);
    host.launch_op(PackParams{{pack, merged_pack}, 2});
  }
  return {std::move(packed_ids), std::move(row_offsets), std::move(merged_row_offsets),
          std::move(padding_offsets), std::move(merged_padding_offsets)};
}

template <class Host>
auto get_padding_offset_system_tensor(const Tensor<Host>& input_ids,
                                      const Tensor<Host>& cum_offsets,
                                      const Tensor<Host>& cum_offsets_merged,
                                      const Tensor<Host>& token_num, const Tensor<Host>& seq_len,
                                      const Tensor<Host>& seq_len_merged,
                                      const Tensor<Host>& seq_mapping) {
  const int64_t token_count = read_token_num<Host>(Op::get_padding_offset_system, token_num);
  return get_padding_offset_system<Host>(input_ids, cum_offsets, cum_offsets_merged, token_count,
                                         seq_len, seq_len_merged, seq_mapping);
}

}  // namespace serveops
