// How a kernel reports invalid input values to the fault record.
#pragma once

#include "csrc_common/core/fault.h"

namespace serveops::cuda {

// Writes `fault` with one 16-byte store, since two 8-byte stores could interleave with another
// block's.
__device__ __forceinline__ void store_fault(Fault* record, const Fault& fault) {
  asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" ::"l"(record), "l"(fault.header),
               "l"(fault.value)
               : "memory");
}

// The Fault with the lowest `sort_order` that this thread has recorded.
class FirstFault {
 public:
  // `sort_order` must be below 2^53.
  __device__ void record_error(const Fault& fault, uint64_t sort_order) {
    if (fault && sort_order < sort_order_) fault_ = fault, sort_order_ = sort_order;
  }

  __device__ bool has_error() const { return static_cast<bool>(fault_); }

  // Stores the block's Fault of lowest order in `record`, and returns whether the block had one.
  // Every thread of the block must call this.
  __device__ bool report_first_fault(Fault* record) const {
    if (!__syncthreads_or(has_error())) return false;
    __shared__ unsigned long long min_key;
    const unsigned long long thread_key = sort_order_ << 10 | threadIdx.x;
    if (threadIdx.x == 0) min_key = ~0ull;
    __syncthreads();
    if (fault_) atomicMin(&min_key, thread_key);
    __syncthreads();
    if (fault_ && min_key == thread_key) store_fault(record, fault_);
    return true;
  }

 private:
  Fault fault_;
  uint64_t sort_order_ = ~uint64_t{0};
};

}  // namespace serveops::cuda
