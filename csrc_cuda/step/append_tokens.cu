// One warp processes a slot, and each lane verifies one of its samples. The lowest lane with a
// final AppendResult determines the slot's result.
#include "csrc_common/ops/step/append_tokens.h"
#include "csrc_cuda/runtime/first_fault.cuh"
#include "csrc_cuda/runtime/kernel.cuh"

namespace serveops::cuda {
namespace {

constexpr int kLaneCount = 32, kSlotsPerBlock = 4;
constexpr unsigned kAllLanes = ~0u;

// Clamps `column` to the last column. Returns -1, the padding id, if `table` has no columns.
__device__ __forceinline__ int64_t load_clamped_value(const SlotTable& table, int64_t slot,
                                                      int64_t column) {
  return table.column_count > 0 ? table.get_value(slot, min_int64(column, table.column_count - 1))
                                : -1;
}

// `stop_id` is the slot's stop id at this lane's index. The whole warp must call this.
__device__ __forceinline__ bool is_stop_id(const SlotTable& stop_ids, int64_t slot, int64_t stop_id,
                                           int64_t token) {
  bool has_match = false;
#pragma unroll 1
  for (int64_t first_column = 0; first_column < stop_ids.column_count; first_column += kLaneCount) {
    if (first_column > 0)
      stop_id = load_clamped_value(stop_ids, slot, first_column + threadIdx.x % kLaneCount);
    const int column_count = min_int64(stop_ids.column_count - first_column, kLaneCount);
    for (int lane = 0; lane < column_count; ++lane)
      has_match |= __shfl_sync(kAllLanes, stop_id, lane) == token;
  }
  return has_match;
}

// Returns a mask whose bit `i` is set if sample `first_sample + i` completes a stop sequence. The
// lanes partition the sequences, so the whole warp must call this.
__device__ __forceinline__ unsigned match_stop_sequences(const AppendParams& params, int64_t slot,
                                                         const AppendState& append_state,
                                                         int64_t first_sample) {
  if (params.stop_sequences.sequence_count == 0) return 0;
  const int sample_count = min_int64(append_state.count_samples() - first_sample, kLaneCount);
  unsigned completed_mask = 0;
#pragma unroll 1
  for (int i = 0; i < sample_count; ++i) {
    const bool is_completed = params.is_stop_sequence_completed(
        slot, append_state, first_sample + i, threadIdx.x % kLaneCount, kLaneCount);
    if (__any_sync(kAllLanes, is_completed)) completed_mask |= 1u << i;
  }
  return completed_mask;
}

__device__ __forceinline__ AppendResult broadcast_result(const AppendResult& result, int lane) {
  return {true, __shfl_sync(kAllLanes, result.appended_count, lane),
          static_cast<Finish>(__shfl_sync(kAllLanes, static_cast<int>(result.finish), lane)),
          __shfl_sync(kAllLanes, static_cast<int>(result.has_invalid_token), lane) != 0};
}

__device__ __forceinline__ Fault append_to_slot(const AppendParams& params, int64_t slot) {
  const int lane = threadIdx.x % kLaneCount;
  // Loaded together with the lengths, so that a step without drafts waits for memory only once.
  const int64_t lane_token = load_clamped_value(params.sampled, slot, lane);
  const int64_t lane_stop_id = load_clamped_value(params.stop_ids, slot, lane);
  const AppendState append_state = params.read_state(slot);
  Fault fault = params.check_state(slot, append_state);
  const int64_t sample_count =
      append_state.is_scheduled() && !fault ? append_state.count_samples() : 0;

  AppendResult result;
#pragma unroll 1
  for (int64_t first_sample = 0; first_sample < sample_count; first_sample += kLaneCount) {
    const int64_t index = first_sample + lane;
    const int64_t token =
        first_sample == 0 ? lane_token : load_clamped_value(params.sampled, slot, index);
    const unsigned sequence_mask = match_stop_sequences(params, slot, append_state, first_sample);
    const bool is_stop =
        is_stop_id(params.stop_ids, slot, lane_stop_id, token) || (sequence_mask >> lane & 1) != 0;
    const AppendResult lane_result =
        index < sample_count ? params.verify_sample(slot, append_state, index, token, is_stop)
                             : AppendResult{};
    const unsigned final_lanes = __ballot_sync(kAllLanes, lane_result.is_final);
    if (final_lanes == 0) continue;
    result = broadcast_result(lane_result, __ffs(final_lanes) - 1);
    break;
  }
  if (result.has_invalid_token) {
    fault = params.make_token_fault(slot, result.appended_count);
    result = {};
  }

  __syncwarp();  // Every lane must have read the lengths before lane 0 writes them.
#pragma unroll 1
  for (int64_t index = lane; index < params.get_samples_per_slot(); index += kLaneCount) {
    const int64_t token = index == lane ? lane_token : params.sampled.get_value(slot, index);
    const bool is_appended = index < result.appended_count;
    if (is_appended) params.state.token_ids.set_value(slot, append_state.total_len + index, token);
    params.tokens[slot * params.get_samples_per_slot() + index] = is_appended ? token : -1;
  }
  if (lane == 0) {
    params.finish[slot] = static_cast<int32_t>(result.finish);
    if (append_state.is_scheduled() && !fault) {
      params.write_lengths(slot, append_state, result.appended_count, result.finish);
    }
  }
  return fault;
}

__global__ void __launch_bounds__(kSlotsPerBlock* kLaneCount, 4)
    append_to_slots(const __grid_constant__ AppendParams params, Fault* record) {
  wait_for_previous_kernel();
  FirstFault faults;
#pragma unroll 1
  for (int64_t slot = blockIdx.x * kSlotsPerBlock + threadIdx.x / kLaneCount;
       slot < params.state.slot_count; slot += gridDim.x * kSlotsPerBlock) {
    faults.record_error(append_to_slot(params, slot), slot);
  }
  faults.report_first_fault(record);
}

}  // namespace

void launch_op(const AppendParams& params, const LaunchContext& context) {
  enqueue_kernel<Start::kEarly>(append_to_slots,
                                get_block_count(params.state.slot_count, kSlotsPerBlock),
                                kSlotsPerBlock * kLaneCount, context, params, context.record);
}

}  // namespace serveops::cuda
