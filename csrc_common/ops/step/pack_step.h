#pragma once

#include "csrc_common/ops/step/state.h"

namespace serveops {

// The columns that a slot packs. `token_count` is 0 if `fault` is set.
struct SlotChunk {
  int32_t first_column = 0, token_count = 0, total_len = 0;
  Fault fault;
};

struct PackStepParams {
  StepState state;
  SlotTable quotas, block_table, draft_lens;
  int64_t quota;  // Every slot's quota, if `quotas` is omitted.
  uint32_t block_size, capacity, width, vocab_size;
  int64_t last_block;  // The largest block id whose cache indices all fit in an int64.

  SlotTable ids;
  int64_t *positions, *slots, *sources;
  int32_t *batch_ids, *cu_seqlens, *kv_lens, *logit_indices, *logit_rows, *logit_lens;

  // Validates the slot's lengths and quota. The caller checks its blocks and the capacity.
  SERVEOPS_INLINE SlotChunk get_slot_chunk(int64_t slot) const {
    constexpr Op op = Op::pack_step;
    const int64_t computed_len = state.computed_lens.get_value(slot),
                  total_len = state.total_lens.get_value(slot);
    // `total_lens` is loaded in place of an omitted table, so that no load depends on a branch.
    const int64_t loaded_quota = (quotas.data ? quotas : state.total_lens).get_value(slot);
    const int64_t loaded_draft_len =
        (draft_lens.data ? draft_lens : state.total_lens).get_value(slot);
    const int64_t slot_quota = quotas.data ? loaded_quota : quota,
                  draft_len = draft_lens.data ? loaded_draft_len : 0;

    if (const SlotError error =
            check_slot_lengths(computed_len, total_len, state.get_row_length())) {
      return {0, 0, 0, make_slot_fault(op, slot, error)};
    }
    if (slot_quota < 0) return {0, 0, 0, Fault::create(op, ErrorCode::kQuota, slot, slot_quota)};
    const bool is_idle = computed_len == total_len;
    if (!is_in_range(draft_len, width) ||
        (!is_idle && total_len + draft_len > state.get_row_length())) {
      return {0, 0, 0, Fault::create(op, ErrorCode::kDraftLength, slot, draft_len)};
    }
    const int64_t token_count =
        is_idle ? 0 : min_int64(total_len + draft_len - computed_len, slot_quota);
    return {static_cast<int32_t>(computed_len), static_cast<int32_t>(token_count),
            static_cast<int32_t>(total_len)};
  }

  SERVEOPS_INLINE uint32_t get_block_entry(uint32_t column) const { return column / block_size; }

  SERVEOPS_INLINE bool has_block(int64_t slot, int64_t entry_index) const {
    if (block_table.column_count == 0) return false;
    // `entry_index` is clamped without a branch, so that a GPU thread can have several loads in
    // flight.
    const int64_t block_id =
        block_table.get_value(slot, min_int64(entry_index, block_table.column_count - 1));
    return (entry_index < block_table.column_count) & (block_id >= 0) & (block_id <= last_block);
  }

  // A draft outside the vocabulary is packed as id 0. append_tokens_ still compares the sample with
  // the draft in `token_ids`, and so rejects it.
  SERVEOPS_INLINE void write_token(int64_t packed_index, int64_t slot, uint32_t column,
                                   uint32_t total_len) const {
    const int64_t id = state.token_ids.get_value(slot, column),
                  block_id = block_table.get_value(slot, get_block_entry(column));
    ids.set_value(packed_index, 0, column < total_len || is_in_range(id, vocab_size) ? id : 0);
    positions[packed_index] = column;
    slots[packed_index] = block_id * block_size + column % block_size;
    sources[packed_index] = slot * state.get_row_length() + column;
    batch_ids[packed_index] = static_cast<int32_t>(slot);
  }

  SERVEOPS_INLINE void write_padding(int64_t index) const {
    ids.set_value(index, 0, 0);
    positions[index] = 0;
    slots[index] = sources[index] = batch_ids[index] = -1;
  }

  // The packed tokens [start, end) are the columns of `slot` from `first_column` on.
  SERVEOPS_INLINE void write_lengths(int64_t slot, int64_t first_column, int64_t start,
                                     int64_t end) const {
    cu_seqlens[slot + 1] = static_cast<int32_t>(end);
    kv_lens[slot] = static_cast<int32_t>(end > start ? first_column + end - start : 0);
  }

  SERVEOPS_INLINE void write_logit_row(int64_t slot, int64_t offset, int64_t first_column,
                                       int64_t total_len, int64_t start, int64_t end) const {
    const int64_t packed_index = start + total_len - 1 + offset - first_column,
                  row = slot * width + offset;
    const bool is_packed = start < end && packed_index < end;
    logit_indices[row] = static_cast<int32_t>(is_packed ? packed_index : -1);
    logit_rows[row] = static_cast<int32_t>(is_packed ? slot : -1);
    logit_lens[row] = static_cast<int32_t>(is_packed ? total_len + offset : 0);
  }
};
SERVEOPS_DECLARE_KERNELS(PackStepParams)

template <class T>
using PackedStep = std::tuple<T, T, T, T, T, T, T, T, T, T>;

// `quota` is used only if `quotas_tensor` is omitted.
template <class Host>
PackedStep<Tensor<Host>> pack_step(const Tensor<Host>& token_ids, const Tensor<Host>& computed_lens,
                                   const Tensor<Host>& total_lens,
                                   const OptionalTensor<Host>& quotas_tensor,
                                   const Tensor<Host>& block_table,
                                   const OptionalTensor<Host>& draft_lens, Dim<Host> quota,
                                   Dim<Host> block_size, Dim<Host> capacity, Dim<Host> width,
                                   Dim<Host> vocab_size) {
  constexpr Op op = Op::pack_step;
  Host host(op, token_ids);
  const StateArguments state(host, token_ids, computed_lens, total_lens);
  const Argument quotas_view = view_optional_tensor(host, "quotas", quotas_tensor)
                                   .expect_ints()
                                   .expect_rank(0, 2, "[B] or [B, 1]");
  const Argument block_table_view =
      host.view_tensor("block_table", block_table).expect_ints().expect_rank(2, 2, "[R, M]");
  const Argument draft_lens_view =
      view_optional_tensor(host, "draft_lens", draft_lens).expect_per_row_ints();
  const Dim<Host> slot_count = host.get_shape(token_ids)[0];
  PackStepParams params{};
  if constexpr (Host::kRuns) {
    params.state = state.create_state();
    params.quotas = SlotTable::create(quotas_view);
    if (quotas_view && quotas_view.get_element_count() == 1) {
      params.quotas.row_stride = 0;
    } else {
      quotas_view.expect_row_count(slot_count);
    }
    if (block_table_view.sizes[0] != slot_count) block_table_view.reject_shape(slot_count, " rows");
    draft_lens_view.expect_row_count(slot_count);
    if (!quotas_view && quota < 0)
      reject_argument(Error::kValue, op, "quotas must be 0 or more, got ", quota);
    expect_between(op, "block_size", block_size, 1, kMaxInt32);
    expect_between(op, "capacity", capacity, 0, kMaxInt32);
    expect_between(op, "width", width, 1, kMaxInt32 / max_int64(slot_count, 1));
    expect_between(op, "vocab_size", vocab_size, 1, kMaxInt32);
  }

  auto ids = host.allocate_like({capacity}, token_ids);
  auto positions = host.allocate_tensor({capacity}, DType::kInt64);
  auto slots = host.allocate_tensor({capacity}, DType::kInt64);
  auto sources = host.allocate_tensor({capacity}, DType::kInt64);
  auto batch_ids = host.allocate_tensor({capacity}, DType::kInt32);
  auto cu_seqlens = host.allocate_tensor({slot_count + 1}, DType::kInt32);
  auto kv_lens = host.allocate_tensor({slot_count}, DType::kInt32);
  auto logit_indices = host.allocate_tensor({slot_count * width}, DType::kInt32);
  auto logit_rows = host.allocate_tensor({slot_count * width}, DType::kInt32);
  auto logit_lens = host.allocate_tensor({slot_count * width}, DType::kInt32);
  if constexpr (Host::kRuns) {
    params.block_table = SlotTable::create(block_table_view);
    params.draft_lens = SlotTable::create(draft_lens_view);
    params.quota = quota;
    params.block_size = block_size;
    params.capacity = capacity;
    params.width = width;
    params.vocab_size = vocab_size;
    params.last_block = (INT64_MAX - (block_size - 1)) / block_size;
    params.ids = {host.get_data(ids), 1, 1, 0, params.state.token_ids.is_int64};
    params.positions = get_data_as<int64_t>(host, positions);
    params.slots = get_data_as<int64_t>(host, slots);
    params.sources = get_data_as<int64_t>(host, sources);
    params.batch_ids = get_data_as<int32_t>(host, batch_ids);
    params.cu_seqlens = get_data_as<int32_t>(host, cu_seqlens);
    params.kv_lens = get_data_as<int32_t>(host, kv_lens);
    params.logit_indices = get_data_as<int32_t>(host, logit_indices);
    params.logit_rows = get_data_as<int32_t>(host, logit_rows);
    params.logit_lens = get_data_as<int32_t>(host, logit_lens);
    host.launch_op(params);
  }
  return {std::move(ids),       std::move(positions),     std::move(slots),
          std::move(sources),   std::move(batch_ids),     std::move(cu_seqlens),
          std::move(kv_lens),   std::move(logit_indices), std::move(logit_rows),
          std::move(logit_lens)};
}

}  // namespace serveops
