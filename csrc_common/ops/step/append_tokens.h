#pragma once

#include "csrc_common/ops/step/overlap.h"
#include "csrc_common/ops/step/sequence_table.h"
#include "csrc_common/ops/step/state.h"

namespace serveops {

struct AppendParams {
  StepState state;
  SlotTable sampled, kv_lens, max_lens, stop_ids;
  SequenceTable stop_sequences;
  SlotTable prompt_lens;  // Read only if there are stop sequences.
  int64_t* tokens;
  int32_t* finish;

  SERVEOPS_INLINE int64_t get_samples_per_slot() const { return sampled.column_count; }

  SERVEOPS_INLINE AppendState read_state(int64_t slot) const {
    return {state.computed_lens.get_value(slot),
            state.total_lens.get_value(slot),
            kv_lens.get_value(slot),
            max_lens.get_value(slot),
            state.get_row_length(),
            stop_sequences.sequence_count > 0 ? prompt_lens.get_value(slot) : 0};
  }

  // Whether the sample at `sample_index` completes a stop sequence. Only every `sequence_step`-th
  // sequence from `first_sequence` on is compared.
  SERVEOPS_INLINE bool is_stop_sequence_completed(int64_t slot, const AppendState& lengths,
                                                  int64_t sample_index, int64_t first_sequence,
                                                  int64_t sequence_step) const {
    const OutputRow<SlotRow> output{
        {state.token_ids, slot}, {sampled, slot}, lengths.prompt_len, lengths.total_len};
    for (int64_t sequence_index = first_sequence; sequence_index < stop_sequences.sequence_count;
         sequence_index += sequence_step) {
      const IdRow ids = stop_sequences.get_sequence(slot, sequence_index);
      if (output.is_sequence_completed(sample_index, ids, stop_sequences.length)) return true;
    }
    return false;
  }

  // Returns the fault of invalid `lengths`, or no fault if `slot` is not scheduled.
  SERVEOPS_INLINE Fault check_state(int64_t slot, const AppendState& lengths) const {
    if (!lengths.is_scheduled()) return {};
    return make_slot_fault(Op::append_tokens_, slot, lengths.check_lengths(get_samples_per_slot()));
  }

  SERVEOPS_INLINE AppendResult verify_sample(int64_t slot, const AppendState& lengths,
                                             int32_t index, int64_t token, bool is_stop) const {
    return lengths.verify_sample(SlotRow{state.token_ids, slot}, state.token_ids.is_int64, index,
                                 token, is_stop);
  }

  SERVEOPS_INLINE Fault make_token_fault(int64_t slot, int64_t index) const {
    return Fault::create(Op::append_tokens_, ErrorCode::kToken, slot,
                         sampled.get_value(slot, index));
  }

  SERVEOPS_INLINE void write_lengths(int64_t slot, const AppendState& lengths,
                                     int64_t appended_count, Finish reason) const {
    const int64_t total_len = lengths.total_len + appended_count;
    state.total_lens.set_value(slot, 0, total_len);
    state.computed_lens.set_value(slot, 0, lengths.get_next_computed_len(total_len, reason));
  }
};
SERVEOPS_DECLARE_KERNELS(AppendParams)

// Returns `read_view`, or an omitted Argument if it is identical to `written_view`. A slot reads
// its lengths before it writes them, so `total_lens` itself may serve as `kv_lens`.
inline Argument omit_identical_view(const Argument& written_view, const Argument& read_view) {
  const bool is_identical =
      read_view && read_view.data == written_view.data &&
      read_view.item_bytes == written_view.item_bytes &&
      (read_view.sizes[0] == 1 || read_view.get_stride(0) == written_view.get_stride(0));
  return is_identical ? Argument{} : read_view;
}

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>> append_tokens_(
    const Tensor<Host>& token_ids, const Tensor<Host>& computed_lens,
    const Tensor<Host>& total_lens, const Tensor<Host>& sampled, const Tensor<Host>& kv_lens,
    const Tensor<Host>& max_lens, const OptionalTensor<Host>& stop_ids,
    const OptionalTensor<Host>& stop_sequences, const OptionalTensor<Host>& prompt_lens) {
  Host host(Op::append_tokens_, token_ids);
  const StateArguments state(host, token_ids, computed_lens, total_lens);
  const Argument sampled_view =
      host.view_tensor("sampled", sampled).expect_ints().expect_rank(1, 2, "[R * W] or [R, W]");
  const Argument kv_lens_view = view_slot_values(host, "kv_lens", kv_lens);
  const Argument max_lens_view = view_slot_values(host, "max_lens", max_lens);
  const Argument stop_ids_view = view_optional_tensor(host, "stop_ids", stop_ids)
                                     .expect_ints()
                                     .expect_rank(0, 2, "[S] or [R, S]");
  const Argument sequences_view = view_optional_tensor(host, "stop_sequences", stop_sequences)
                                      .expect_ints()
                                      .expect_rank(2, 3, "[S, N] or [R, S, N]");
  const Argument prompt_lens_view =
      view_optional_tensor(host, "prompt_lens", prompt_lens).expect_per_row_ints();
  if (sequences_view && !prompt_lens_view) {
    reject_argument(Error::kValue, Op::append_tokens_,
                    "stop_sequences requires prompt_lens, since a sequence must lie in the output, "
                    "got None");
  }
  const Dim<Host> slot_count = host.get_shape(token_ids)[0];
  const Shape<Host> sampled_shape = host.get_shape(sampled);
  Dim<Host> samples_per_slot = sampled_view.rank == 2 ? sampled_shape[1] : Dim<Host>(1);
  if (slot_count != 0) samples_per_slot = sampled_shape[0] * samples_per_slot / slot_count;
  AppendParams params{};
  if constexpr (Host::kRuns) {
    params = {state.create_state(),
              SlotTable::create(sampled_view),
              SlotTable::create(kv_lens_view),
              SlotTable::create(max_lens_view),
              SlotTable::create(stop_ids_view),
              SequenceTable::create(sequences_view),
              SlotTable::create(prompt_lens_view)};
    if (sampled_shape[0] != slot_count) {
      if (params.sampled.column_count != 1 || sampled_shape[0] != slot_count * samples_per_slot) {
        sampled_view.reject_shape("shape [R * W] or [R, W] with R = ", slot_count);
      }
      params.sampled = {sampled_view.data, samples_per_slot,
                        samples_per_slot * sampled_view.get_stride(0), sampled_view.get_stride(0),
                        params.sampled.is_int64};
    }
    if (samples_per_slot > kMaxInt32)
      sampled_view.reject_shape("fewer than 2^31 samples for each slot");
    kv_lens_view.expect_row_count(slot_count);
    max_lens_view.expect_row_count(slot_count);
    prompt_lens_view.expect_row_count(slot_count);
    if (sequences_view.rank == 3 && sequences_view.sizes[0] != slot_count)
      sequences_view.reject_shape(slot_count, " rows");
    if (stop_ids_view.rank == 2 && stop_ids_view.sizes[0] != slot_count)
      stop_ids_view.reject_shape(slot_count, " rows");
    if (stop_ids_view.rank == 1) {  // One id, of rank 0, already has strides of 0.
      params.stop_ids = {stop_ids_view.data, stop_ids_view.sizes[0], 0, stop_ids_view.get_stride(0),
                         params.stop_ids.is_int64};
    }
    const auto& [token_ids_view, computed_view, total_lens_view] = state;
    expect_exclusive_memory(host, token_ids_view, token_ids,
                            {computed_view, total_lens_view, sampled_view, kv_lens_view,
                             max_lens_view, stop_ids_view, sequences_view, prompt_lens_view});
    expect_exclusive_memory(
        host, computed_view, computed_lens,
        {total_lens_view, sampled_view, omit_identical_view(computed_view, kv_lens_view),
         omit_identical_view(computed_view, max_lens_view), stop_ids_view, sequences_view,
         omit_identical_view(computed_view, prompt_lens_view)});
    expect_exclusive_memory(
        host, total_lens_view, total_lens,
        {sampled_view, omit_identical_view(total_lens_view, kv_lens_view),
         omit_identical_view(total_lens_view, max_lens_view), stop_ids_view, sequences_view,
         omit_identical_view(total_lens_view, prompt_lens_view)});
  }

  auto tokens = host.allocate_tensor({slot_count, samples_per_slot}, DType::kInt64);
  auto finish = host.allocate_tensor({slot_count}, DType::kInt32);
  if constexpr (Host::kRuns) {
    params.tokens = get_data_as<int64_t>(host, tokens);
    params.finish = get_data_as<int32_t>(host, finish);
    host.launch_op(params);
  }
  return {std::move(tokens), std::move(finish)};
}

}  // namespace serveops
