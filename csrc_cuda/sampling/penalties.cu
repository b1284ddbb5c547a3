// One block processes one slice of one row's vocabulary, and counts the slice's tokens in shared
// memory. Every block reads the whole history, so a batch that occupies the whole GPU uses the
// fewest slices that fit shared memory. adjust_logits copies the slice to its result, and then
// updates the copy.
#include "csrc_common/ops/sampling/penalties.h"

#include "csrc_cuda/runtime/first_fault.cuh"
#include "csrc_cuda/runtime/kernel.cuh"
#include "csrc_cuda/sampling/logit_types.cuh"

namespace serveops::cuda {
namespace {

constexpr int kMaxThreads = 1024;

// Runs of kRunLength ids go to the slices round-robin, since frequent tokens often have adjacent
// ids.
struct SliceLayout {
  static constexpr int kRunBits = 7, kRunLength = 1 << kRunBits;

  int log2_count;       // A row has 2^log2_count slices.
  uint32_t slice_size;  // The number of ids in a slice.

  static SliceLayout create(int64_t vocab_size, int log2_count) {
    return {log2_count, static_cast<uint32_t>(
                            ceil_div(vocab_size, int64_t{kRunLength} << log2_count) * kRunLength)};
  }

  // Returns the size of a slice's occurrence table, with one scratch entry for each lane.
  int64_t get_table_bytes() const { return (int64_t{slice_size} + 32) * sizeof(OccurrenceCount); }

  __device__ bool has_token(uint32_t slice_index, uint32_t token) const {
    return (token & ((1u << log2_count) - 1) << kRunBits) == slice_index << kRunBits;
  }
  __device__ uint32_t get_table_index(uint32_t token) const {
    return token >> kRunBits >> log2_count << kRunBits | token % kRunLength;
  }
  __device__ uint32_t get_token(uint32_t slice_index, uint32_t table_index) const {
    return (table_index >> kRunBits << log2_count | slice_index) << kRunBits |
           table_index % kRunLength;
  }
};

// The rules are applied before the history is read, so the two phases share this memory.
union Scratch {
  static constexpr uint32_t kMaxShortHistory = 4096, kMaxTableEntries = 1 << 16;

  struct {
    int32_t columns[kMaxThreads];
    float values[kMaxThreads];
  } rules;
  // The table indices of a short history's tokens, with duplicates.
  uint16_t history_indices[kMaxShortHistory];
};

struct Slice {
  const PenaltyParams& params;
  const RowPenalties& penalties;
  SliceLayout slices;
  int64_t row;
  uint32_t slice_index;
  OccurrenceCount* occurrences;
  Scratch& scratch;
  uint32_t& history_count;

  // Whether iterating over the history's tokens is faster than scanning the occurrence table.
  __device__ bool is_history_short() const {
    return penalties.total_len <= Scratch::kMaxShortHistory;
  }

  __device__ float* get_output_row() const { return params.out + row * params.logits.vocab_size; }

  template <class Type>
  __device__ __forceinline__ void copy_logits(bool is_vectorized) const {
    constexpr int kLoadsInFlight = 5;
    const Logits& logits = params.logits;
    const uint32_t vocab_size = logits.vocab_size;
    const auto* const source =
        reinterpret_cast<const typename Type::Scalar*>(logits.data) + row * logits.row_stride;
    float* const out = get_output_row();
    // A block's threads cover whole runs, so each thread advances by a constant `token_step`.
    const uint32_t token_step = (is_vectorized ? 4 : 1) * blockDim.x << slices.log2_count;
    int64_t token = slices.get_token(slice_index, (is_vectorized ? 4 : 1) * threadIdx.x);
    if (!is_vectorized) {
#pragma unroll kLoadsInFlight
      for (; token < vocab_size; token += token_step)
        out[token] = Type::to_float(__ldg(source + token * logits.token_stride));
      return;
    }
    for (; token < vocab_size; token += int64_t{kLoadsInFlight} * token_step) {
      typename Type::Vector4 vectors[kLoadsInFlight];
#pragma unroll
      for (int u = 0; u < kLoadsInFlight; ++u) {
        vectors[u] = __ldg(reinterpret_cast<const typename Type::Vector4*>(
            source + min_int64(token + int64_t{u} * token_step, vocab_size - 4)));
      }
#pragma unroll
      for (int u = 0; u < kLoadsInFlight; ++u) {
        const int64_t column = token + int64_t{u} * token_step;
        if (column < vocab_size)
          *reinterpret_cast<float4*>(out + column) = Type::to_float(vectors[u]);
      }
    }
  }

  __device__ __forceinline__ void count_token(uint32_t table_index, bool is_in_prompt) const {
    is_in_prompt ? atomicOr(&occurrences[table_index], kInPrompt)
                 : atomicAdd(&occurrences[table_index], kInOutput);
  }

  // Counts whole batches of the contiguous positions [begin, end), and returns the first uncounted
  // position. The block must have kMaxThreads threads, which the launcher uses whenever a history
  // can be long.
  template <class Id, bool kIsPrompt, bool kIsSharded>
  __device__ __forceinline__ uint32_t count_batches(uint32_t begin, uint32_t end) const {
    constexpr uint32_t kLoadsInFlight = 8, kBatchSize = kLoadsInFlight * kMaxThreads;
    const uint32_t id_limit = params.get_id_limit();
    const Id* const history = static_cast<const Id*>(params.token_ids.data) +
                              penalties.request_index * params.row_stride + threadIdx.x;
#pragma unroll 1
    for (; end - begin >= kBatchSize; begin += kBatchSize) {
      Id tokens[kLoadsInFlight];
#pragma unroll
      for (int u = 0; u < kLoadsInFlight; ++u) tokens[u] = __ldg(history + begin + u * kMaxThreads);
#pragma unroll
      for (const Id token : tokens) {
        const bool is_valid_id = static_cast<std::make_unsigned_t<Id>>(token) < id_limit;
        const uint32_t column = kIsSharded ? params.shard.get_local_index(token) : token;
        // A token outside the slice is counted in the lane's scratch entry, which avoids a branch.
        const bool is_in_slice =
            is_valid_id & !(kIsSharded && column == ~0u) & slices.has_token(slice_index, column);
        count_token(
            is_in_slice ? slices.get_table_index(column) : slices.slice_size + threadIdx.x % 32,
            kIsPrompt);
      }
    }
    return begin;
  }

  // Counts the positions [begin, end) of the history.
  template <class Id>
  __device__ __forceinline__ void count_tokens(uint32_t begin, uint32_t end) const {
    constexpr int kLoadsInFlight = 4;
    const uint32_t id_limit = params.get_id_limit(), prompt_len = penalties.prompt_len;
    const bool is_short = is_history_short();
    const Id* const history =
        static_cast<const Id*>(params.token_ids.data) + penalties.request_index * params.row_stride;
#pragma unroll 1
    for (uint32_t first_position = begin + threadIdx.x; first_position < end;
         first_position += kLoadsInFlight * blockDim.x) {
      Id tokens[kLoadsInFlight];
#pragma unroll
      for (int u = 0; u < kLoadsInFlight; ++u) {
        tokens[u] =
            __ldg(history + min(first_position + u * blockDim.x, end - 1) * params.position_stride);
      }
#pragma unroll
      for (int u = 0; u < kLoadsInFlight; ++u) {
        const uint32_t position = first_position + u * blockDim.x;
        if (position >= end) break;
        const bool is_valid_id = static_cast<std::make_unsigned_t<Id>>(tokens[u]) < id_limit;
        const uint32_t column = params.get_column(tokens[u]);
        if (!is_valid_id || column == ~0u || !slices.has_token(slice_index, column)) continue;
        count_token(slices.get_table_index(column), position < prompt_len);
        if (is_short)
          scratch.history_indices[atomicAdd(&history_count, 1)] = slices.get_table_index(column);
      }
    }
  }

  template <class Id>
  __device__ __forceinline__ void count_history() const {
    const uint32_t prompt_len = penalties.prompt_len, total_len = penalties.total_len;
    uint32_t prompt_position = 0, output_position = prompt_len;
    if (!is_history_short() && params.position_stride == 1) {
      if (params.is_sharded) {
        prompt_position = count_batches<Id, true, true>(0, prompt_len);
        output_position = count_batches<Id, false, true>(prompt_len, total_len);
      } else {
        prompt_position = count_batches<Id, true, false>(0, prompt_len);
        output_position = count_batches<Id, false, false>(prompt_len, total_len);
      }
    }
    if (output_position != prompt_len) count_tokens<Id>(prompt_position, prompt_len);
    count_tokens<Id>(output_position != prompt_len ? output_position : prompt_position, total_len);
  }

  // Each thread evaluates one rule. The first thread that has a token adds all of that token's
  // values, in rule order.
  __device__ __forceinline__ void add_biases(FirstFault& faults) const {
    auto& [columns, values] = scratch.rules;
    for (int64_t first_rule = 0; first_rule < params.rules.sequences.sequence_count;
         first_rule += blockDim.x) {
      const uint32_t rule_count =
          min_int64(params.rules.sequences.sequence_count - first_rule, blockDim.x);
      Fault fault;
      const Bias bias = threadIdx.x < rule_count
                            ? params.evaluate_rule(row, penalties, first_rule + threadIdx.x, fault)
                            : Bias{-1};
      if (slice_index == 0) faults.record_error(fault, first_rule + threadIdx.x);
      const int32_t token = bias.column;
      bool is_first_rule = token >= 0 && slices.has_token(slice_index, token);
      columns[threadIdx.x] = token, values[threadIdx.x] = bias.value;
      if (!__syncthreads_or(is_first_rule)) continue;
      for (uint32_t rule_index = 0; is_first_rule && rule_index < threadIdx.x; ++rule_index)
        is_first_rule = columns[rule_index] != token;
      if (is_first_rule) {
        float logit = get_output_row()[token];
        for (uint32_t rule_index = threadIdx.x; rule_index < rule_count; ++rule_index) {
          if (columns[rule_index] == token) logit = add_bias(logit, values[rule_index]);
        }
        get_output_row()[token] = logit;
      }
      __syncthreads();
    }
  }

  // A token may be in the list several times. The thread that clears its entry updates its logit.
  template <class ReadLogit, class WriteLogit>
  __device__ __forceinline__ void update_history_logits(ReadLogit read_logit,
                                                        WriteLogit write_logit) const {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < history_count; i += blockDim.x) {
      const uint32_t table_index = scratch.history_indices[i],
                     token = slices.get_token(slice_index, table_index);
      const OccurrenceCount occurrence_count = atomicExch(&occurrences[table_index], 0);
      if (occurrence_count)
        write_logit(token, penalties.penalize_logit(read_logit(token), occurrence_count));
    }
  }

  // Each thread first builds a mask of its non-zero entries, which limits warp divergence.
  template <class ReadLogit, class WriteLogit>
  __device__ __forceinline__ void update_logits(ReadLogit read_logit,
                                                WriteLogit write_logit) const {
    if (is_history_short()) return update_history_logits(read_logit, write_logit);
    constexpr int kVectorsPerThread = 10, kLoadsInFlight = 4;
    for (uint32_t first_vector = threadIdx.x; first_vector < slices.slice_size / 4;
         first_vector += kVectorsPerThread * blockDim.x) {
      uint64_t nonzero_mask = 0;
#pragma unroll
      for (int u = 0; u < kVectorsPerThread; ++u) {
        const uint32_t vector_index = first_vector + u * blockDim.x;
        if (vector_index >= slices.slice_size / 4) break;
        const uint4 entries = reinterpret_cast<uint4*>(occurrences)[vector_index];
        nonzero_mask |= uint64_t{min(entries.x, 1) + 2 * min(entries.y, 1) + 4 * min(entries.z, 1) +
                                 8 * min(entries.w, 1)}
                        << 4 * u;
      }
      while (nonzero_mask) {
        uint32_t table_indices[kLoadsInFlight];
        float logits[kLoadsInFlight];
#pragma unroll
        for (int u = 0; u < kLoadsInFlight; ++u, nonzero_mask &= nonzero_mask - 1) {
          const uint32_t bit_index = __ffsll(nonzero_mask) - 1;
          table_indices[u] =
              nonzero_mask ? (first_vector + bit_index / 4 * blockDim.x) * 4 + bit_index % 4 : ~0u;
          if (nonzero_mask) logits[u] = read_logit(slices.get_token(slice_index, table_indices[u]));
        }
#pragma unroll
        for (int u = 0; u < kLoadsInFlight; ++u) {
          if (table_indices[u] == ~0u) break;
          write_logit(slices.get_token(slice_index, table_indices[u]),
                      penalties.penalize_logit(logits[u], occurrences[table_indices[u]]));
        }
      }
    }
  }

  __device__ __forceinline__ void apply_penalties() const {
    const Logits& logits = params.logits;
    if (!params.out && logits.dtype != DType::kFloat32) {
      return update_logits(
          [&](uint32_t token) { return logits.load_logit(row, token); },
          [&](uint32_t token, float logit) { params.write_logit_in_place(row, token, logit); });
    }
    float* const row_logits = params.out
                                  ? get_output_row()
                                  : reinterpret_cast<float*>(logits.data) + row * logits.row_stride;
    const int64_t stride = params.out ? 1 : logits.token_stride;
    update_logits([&](uint32_t token) { return row_logits[token * stride]; },
                  [&](uint32_t token, float logit) { row_logits[token * stride] = logit; });
  }
};

__global__ void __launch_bounds__(kMaxThreads, 1)
    adjust_slices(const __grid_constant__ PenaltyParams params, const SliceLayout slices,
                  bool is_vectorized, Fault* record) {
  extern __shared__ uint4 table[];
  __shared__ RowPenalties penalties;
  __shared__ Scratch scratch;
  __shared__ uint32_t history_count;
  FirstFault faults;
  for (int64_t work_index = blockIdx.x; work_index < params.logits.row_count << slices.log2_count;
       work_index += gridDim.x) {
    const Slice slice{params,
                      penalties,
                      slices,
                      work_index >> slices.log2_count,
                      static_cast<uint32_t>(work_index) & (1u << slices.log2_count) - 1,
                      reinterpret_cast<OccurrenceCount*>(table),
                      scratch,
                      history_count};
    Fault fault;
    if (threadIdx.x == 0)
      penalties = params.read_row_penalties(slice.row, fault), history_count = 0;
    if (params.out && params.map.get_request(params.op, slice.row, fault) >= 0) {
      dispatch_logit_type(params.logits.dtype,
                          [&](auto type) { slice.copy_logits<decltype(type)>(is_vectorized); });
    }
    if (slice.slice_index == 0) faults.record_error(fault, 0);
    for (uint32_t i = threadIdx.x; i < slices.slice_size / 4; i += blockDim.x) table[i] = {};
    __syncthreads();
    if (penalties.is_valid) {
      slice.add_biases(faults);
      if (!penalties.is_identity()) {
        params.token_ids.item_bytes == 8 ? slice.count_history<int64_t>()
                                         : slice.count_history<int32_t>();
        __syncthreads();
        slice.apply_penalties();
      }
    }
    __syncthreads();
  }
  faults.report_first_fault(record);
}

}  // namespace

void launch_op(const PenaltyParams& params, const LaunchContext& context) {
  const Logits& logits = params.logits;
  if (logits.row_count == 0) return;
  // Smaller blocks hide more memory latency, which outweighs reading a short history more often.
  const bool is_history_short = params.max_len <= Scratch::kMaxShortHistory;
  constexpr int kStaticBytes = 9 << 10, kDefaultSharedBytes = 48 << 10, kSmallTableBytes = 76 << 10;
  constexpr int kMaxOccupancyBits = 6;
  const int64_t max_table_bytes =
      min_int64(get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticBytes,
                Scratch::kMaxTableEntries * sizeof(OccurrenceCount));
  const int64_t table_bytes =
      is_history_short ? min_int64(kSmallTableBytes, max_table_bytes) : max_table_bytes;
  const int64_t multiprocessor_count = get_device_attribute(cudaDevAttrMultiProcessorCount);
  SliceLayout slices = SliceLayout::create(logits.vocab_size, 0);
  while (slices.get_table_bytes() > table_bytes ||
         (slices.log2_count < kMaxOccupancyBits && slices.slice_size > 4096 &&
          logits.row_count << (slices.log2_count + 1) <= multiprocessor_count)) {
    slices = SliceLayout::create(logits.vocab_size, slices.log2_count + 1);
  }
  const int64_t block_count = logits.row_count << slices.log2_count;
  const int thread_count =
      is_history_short && block_count > multiprocessor_count ? kMaxThreads / 2 : kMaxThreads;
  if (slices.get_table_bytes() + kStaticBytes > kDefaultSharedBytes) {
    // The limit is constant, because another host thread may be launching this kernel.
    cudaFuncSetAttribute(adjust_slices, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         max_table_bytes);
  }
  enqueue_kernel(adjust_slices,
                 LaunchShape(get_block_count(block_count, 1), 1, slices.get_table_bytes()),
                 thread_count, context, params, slices, can_load_vectors(logits), context.record);
}

}  // namespace serveops::cuda
