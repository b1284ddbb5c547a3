// Parallel loops on the framework's thread pool.
#pragma once

#include <mutex>
#include <type_traits>

#include "csrc_common/core/kernels.h"
#include "csrc_common/math/float_mode.h"

// Compiles a loop for wider vectors too; the loader selects the version that the CPU supports.
#if defined(__x86_64__) && !defined(__clang__)
#define SERVEOPS_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
// AVX-512F has no 16-bit integer instructions.
#define SERVEOPS_VECTORISED_INT16 __attribute__((target_clones("avx2", "default")))
#else
#define SERVEOPS_VECTORISED
#define SERVEOPS_VECTORISED_INT16
#endif

namespace serveops::cpu {

// Waking a thread takes longer than processing this many bytes.
constexpr int64_t kGrainBytes = 64 << 10;

template <class Body>
void parallel_for(Threads threads, int64_t item_count, int64_t grain_size, Body body) {
  if (item_count <= 0) return;
  if (item_count <= grain_size) return body(0, item_count);
  const RangeBody run_range = [](int64_t begin, int64_t end, void* context) {
    const DefaultFloatMode mode;  // The Host sets the mode only in the calling thread.
    (*static_cast<Body*>(context))(begin, end);
  };
  threads(item_count, max_int64(grain_size, 1), run_range, &body);
}

// `parallel_for` with a `body` that returns a Fault. Returns the Fault of the earliest range.
template <class Body>
Fault parallel_for_with_fault(Threads threads, int64_t item_count, int64_t grain_size, Body body) {
  std::mutex mutex;
  Fault first_fault;
  int64_t first_fault_begin = item_count;
  parallel_for(threads, item_count, grain_size, [&](int64_t begin, int64_t end) {
    const Fault fault = body(begin, end);
    if (!fault) return;
    const std::lock_guard lock(mutex);
    if (begin < first_fault_begin) first_fault = fault, first_fault_begin = begin;
  });
  return first_fault;
}

}  // namespace serveops::cpu
