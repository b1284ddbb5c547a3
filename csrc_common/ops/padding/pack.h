// Concatenates padded rows, for remove_padding and the get_padding_offset family.
//
// A token's output index always comes from the prefix sum of the clamped lengths. The caller's
// `cum_offsets` are only validated against that sum, so they cannot cause an out-of-bounds write.
#pragma once

#include "csrc_common/ops/gather/row_move.h"

namespace serveops {

struct Pack {
  Op op{};
  int64_t batch_size = 0, width = 0;
  int64_t capacity = 0;
  Ints lengths;
  int64_t max_length = 0;
  bool pad_left = false;
  Ints cum_offsets;

  Rows source;
  int64_t source_row_count = 0;
  Ints row_map;
  Fill fill;

  // Row i reads from `draft` if draft_width >= 0 and encoder_lens[i] <= 0. If `decoder_lens` is set
  // and encoder_lens[i] > 0, the row's length includes decoder_lens[i].
  Ints encoder_lens, decoder_lens;
  Rows draft;
  int64_t draft_width = -1;
  // For packing rows of logits: a row with encoder_lens[i] != 0 has a length of at most 1.
  bool has_one_row_per_prefill = false;

  // Any output may be null. `row_offsets` has `batch_size` elements, and `cu_seqlens` one more.
  int32_t *cu_seqlens = nullptr, *cu_seqlens_copy = nullptr, *row_offsets = nullptr;
  // The per-token outputs have `capacity` elements.
  char* values = nullptr;
  int32_t *batch_ids = nullptr, *padding_offsets = nullptr;

  SERVEOPS_INLINE int64_t get_token_count() const {
    return batch_ids || padding_offsets ? capacity : 0;
  }

  SERVEOPS_INLINE bool is_draft_row(int64_t batch_index) const {
    return draft_width >= 0 && encoder_lens[batch_index] <= 0;
  }

  SERVEOPS_INLINE int64_t get_length_limit(int64_t batch_index) const {
    return is_draft_row(batch_index) ? draft_width : max_length;
  }

  // Returns the clamped length of row `batch_index`, in [0, 2^31).
  SERVEOPS_INLINE int64_t get_length(int64_t batch_index) const {
    const int64_t clamped_length = clamp(lengths[batch_index], 0, get_length_limit(batch_index));
    if (has_one_row_per_prefill && encoder_lens[batch_index] != 0)
      return min_int64(clamped_length, 1);
    if (!decoder_lens || encoder_lens[batch_index] <= 0) return clamped_length;
    return min_int64(clamped_length + clamp(decoder_lens[batch_index], 0, kMaxInt32), kMaxInt32);
  }

  SERVEOPS_INLINE int64_t get_first_column(int64_t batch_index) const {
    return pad_left ? width - get_length(batch_index) : 0;
  }

  SERVEOPS_INLINE int32_t compute_padding_offset(int64_t batch_index, int64_t start) const {
    return static_cast<int32_t>(batch_index * width + get_first_column(batch_index) - start);
  }

  // Returns the address of token `token_index` of row `batch_index`, or null for the fill.
  SERVEOPS_INLINE const char* get_token_address(int64_t batch_index, int64_t token_index) const {
    if (is_draft_row(batch_index)) return draft.data + draft.get_offset(batch_index, token_index);
    const int64_t source_row = row_map ? row_map[batch_index] : batch_index;
    if (!is_in_range(source_row, source_row_count)) return nullptr;
    return source.data + source.get_offset(source_row, get_first_column(batch_index) + token_index);
  }

  SERVEOPS_INLINE int64_t get_token_stride(int64_t batch_index) const {
    return is_draft_row(batch_index) ? draft.stride : source.stride;
  }

  SERVEOPS_INLINE void write_boundary(int64_t index, int64_t prefix_sum) const {
    const int32_t boundary = static_cast<int32_t>(min_int64(prefix_sum, capacity));
    if (cu_seqlens) cu_seqlens[index] = boundary;
    if (cu_seqlens_copy) cu_seqlens_copy[index] = boundary;
  }

  // Writes the per-row outputs of row `batch_index`, which covers tokens [start, end), and
  // validates the row.
  SERVEOPS_INLINE Fault finish_row(int64_t batch_index, int64_t start, int64_t end) const {
    const int64_t raw_length = lengths[batch_index],
                  source_row = row_map ? row_map[batch_index] : batch_index;
    const int64_t cum_offset = cum_offsets ? cum_offsets[batch_index] : 0;
    const int64_t previous_cum_offset =
        cum_offsets && batch_index > 0 ? cum_offsets[batch_index - 1] : 0;
    write_boundary(batch_index + 1, end);
    if (row_offsets)
      row_offsets[batch_index] = compute_padding_offset(batch_index, min_int64(start, capacity));

    if (raw_length < 0 || raw_length > get_length_limit(batch_index))
      return Fault::create(op, ErrorCode::kLength, batch_index, raw_length);
    if (row_map && raw_length > 0 && !is_in_range(source_row, source_row_count)) {
      return Fault::create(op, ErrorCode::kSourceRow, batch_index, source_row);
    }
    if (start <= capacity && end > capacity)
      return Fault::create(op, ErrorCode::kCapacity, batch_index, end);
    if (cum_offsets && wrapping_sub(cum_offset, previous_cum_offset) != width - raw_length) {
      return Fault::create(op, ErrorCode::kRunningSum, batch_index, cum_offset);
    }
    return {};
  }
};

// Two packs over the same rows share a launch. Only packs[0] has `values`.
struct PackParams {
  Pack packs[2];
  int pack_count;
};
SERVEOPS_DECLARE_KERNELS(PackParams)
SERVEOPS_DECLARE_CUDA_WORKSPACE(PackParams)

// Validates the arguments that all packing ops share. `padded_view` is [R, M, ...].
template <class Host>
Pack create_pack(Host& host, const Argument& padded_view, const Argument& lengths_view,
                 const Tensor<Host>& lengths, const char* capacity_name, int64_t capacity) {
  Pack pack;
  pack.op = padded_view.op;
  pack.batch_size = lengths_view.get_row_count();
  pack.width = pack.max_length = padded_view.sizes[1];
  if (pack.width > kMaxInt32 / max_int64(pack.batch_size, 1) || pack.batch_size > kMaxInt32) {
    reject_argument(Error::kValue, pack.op, "rows times columns of ", padded_view.name,
                    " must stay below 2^31, since offsets are int32, got ", pack.batch_size, " x ",
                    pack.width);
  }
  expect_between(pack.op, capacity_name, capacity, 0, kMaxInt32);
  expect_result_fits(pack.op, capacity, padded_view.multiply_sizes(2, padded_view.rank));
  pack.capacity = capacity;
  pack.source_row_count = padded_view.sizes[0];
  pack.lengths = view_ints(host, lengths_view, lengths);
  return pack;
}

// Copies the one-element `token_num` to the host, which synchronizes. Returns -1, for unknown,
// during shape inference.
template <class Host>
int64_t read_token_num(Op op, const Tensor<Host>& token_num) {
  if constexpr (Host::kRuns) {
    Host host(op, token_num);
    const Argument token_num_view = host.view_tensor("token_num", token_num).expect_ints();
    if (token_num_view.get_element_count() != 1) token_num_view.reject_shape("one element");
    return Ints{host.view_tensor_on_cpu(token_num_view.name, token_num).data,
                token_num_view.item_bytes}[0];
  }
  return -1;
}

}  // namespace serveops
