#include "csrc_common/ops/vocab/get_masked_input_and_mask.h"
#include "csrc_cuda/runtime/kernel.cuh"

namespace serveops::cuda {
namespace {

template <class Element, int kElementCount>
struct alignas(sizeof(Element) * kElementCount) Vector {
  Element elements[kElementCount];
};

// Each thread processes kUnrollCount 16-byte vectors. The outputs are aligned; `ids` is if
// kIsAligned.
template <class Id, int kUnrollCount, bool kIsAligned>
__global__ void __launch_bounds__(kThreads) mask_ids(const MaskedInputParams params) {
  constexpr int kVectorSize = 16 / sizeof(Id);
  using Ids = Vector<Id, kVectorSize>;
  using Flags = Vector<uint8_t, kVectorSize>;
  const Id* ids = static_cast<const Id*>(params.ids.data);
  const int64_t vector_count = params.id_count / kVectorSize;
  const auto mask_id = [&](Id id, Id& masked_id, uint8_t& is_outside_shard) {
    const int64_t local_index = params.shard.get_local_index(id);
    masked_id = static_cast<Id>(max_int64(local_index, 0));
    is_outside_shard = local_index < 0;
  };

  wait_for_previous_kernel();
  for_each_tile<kUnrollCount>(vector_count, [&](int64_t first_vector) {
    Ids input_vectors[kUnrollCount];
#pragma unroll
    for (int u = 0; u < kUnrollCount; ++u) {
      const Id* source =
          ids + min_int64(first_vector + u * kThreads, vector_count - 1) * kVectorSize;
      if constexpr (kIsAligned) {
        input_vectors[u] = *reinterpret_cast<const Ids*>(source);
      } else {
        for (int i = 0; i < kVectorSize; ++i) input_vectors[u].elements[i] = source[i];
      }
    }
#pragma unroll
    for (int u = 0; u < kUnrollCount; ++u) {
      const int64_t vector_index = first_vector + u * kThreads;
      if (vector_index >= vector_count) break;
      Ids masked_ids;
      Flags mask;
      for (int i = 0; i < kVectorSize; ++i)
        mask_id(input_vectors[u].elements[i], masked_ids.elements[i], mask.elements[i]);
      static_cast<Ids*>(params.masked_ids)[vector_index] = masked_ids;
      reinterpret_cast<Flags*>(params.mask)[vector_index] = mask;
    }
  });

  // The block's last threads process the tail, since they are idle for a short input.
  const int64_t tail_index = params.id_count - (kThreads - threadIdx.x);
  if (blockIdx.x == gridDim.x - 1 && tail_index >= vector_count * kVectorSize) {
    mask_id(ids[tail_index], static_cast<Id*>(params.masked_ids)[tail_index],
            params.mask[tail_index]);
  }
}

template <class Id, int kUnrollCount>
void launch_unrolled_kernel(const MaskedInputParams& params, const LaunchContext& context) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(params.ids.data) % 16 == 0;
  enqueue_kernel<Start::kEarly>(
      is_aligned ? mask_ids<Id, kUnrollCount, true> : mask_ids<Id, kUnrollCount, false>,
      get_block_count(params.id_count * sizeof(Id), 16 * kThreads * kUnrollCount), kThreads,
      context, params);
}

template <class Id>
void launch_mask_ids(const MaskedInputParams& params, const LaunchContext& context) {
  const bool is_small_input = params.id_count * params.ids.item_bytes <= 16 * kResidentThreads;
  is_small_input ? launch_unrolled_kernel<Id, 1>(params, context)
                 : launch_unrolled_kernel<Id, 2>(params, context);
}

}  // namespace

void launch_op(const MaskedInputParams& params, const LaunchContext& context) {
  if (params.id_count == 0) return;
  params.ids.item_bytes == 8 ? launch_mask_ids<int64_t>(params, context)
                             : launch_mask_ids<int32_t>(params, context);
}

}  // namespace serveops::cuda
