// Fault records are in mapped host memory. A kernel stores to one only for an invalid input value,
// and the host reads it with a plain load, so a valid call neither copies nor synchronises.
#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>

#include "csrc_common/core/fault_text.h"
#include "csrc_common/core/strict_mode.h"
#include "csrc_cuda/runtime/launch_scope.h"

namespace serveops::cuda {
namespace {

// Strict calls have a separate record, so that they never raise for an earlier graph replay.
struct Records {
  Fault deferred, strict;
};

std::atomic<Records*> records{nullptr};
std::atomic<uint64_t> used_device_mask{0};
std::atomic<bool> has_warned{false};
std::atomic<LaunchScope::ErrorCallback> binding_error_callback{nullptr};
std::mutex allocation_mutex, strict_mutex;

Records* allocate_records() {
  const std::lock_guard lock(allocation_mutex);
  if (records) return records;
  // The first call may come during a graph capture, which an allocation would otherwise invalidate.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  void* memory = nullptr;
  const auto error =
      cudaHostAlloc(&memory, sizeof(Records), cudaHostAllocMapped | cudaHostAllocPortable);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (error == cudaSuccess) records = new (memory) Records{};
  return records;
}

// A kernel may store a new record between the loads of its two halves.
Fault read_record(const volatile Fault& record) {
  for (;;) {
    const uint64_t header = record.header;
    if (header == 0) return {};
    std::atomic_thread_fence(std::memory_order_acquire);
    const Fault fault{header, record.value};
    std::atomic_thread_fence(std::memory_order_acquire);
    if (record.header == header) return fault;
  }
}

Fault take_record(Fault& record) {
  const Fault fault = read_record(record);
  return fault && __atomic_exchange_n(&record.header, 0, __ATOMIC_ACQ_REL) ? fault : Fault{};
}

std::string format_cuda_error(cudaError_t error) {
  return std::string("serveops: CUDA error: ") + cudaGetErrorString(error);
}

}  // namespace

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status);
  return status != cudaStreamCaptureStatusNone;
}

LaunchScope::LaunchScope(void* stream, int device, ErrorCallback throw_binding_error)
    : stream_(stream) {
  binding_error_callback.store(throw_binding_error, std::memory_order_relaxed);
  Records* const fault_records = records ? records.load() : allocate_records();
  if (!fault_records) throw_error(Error::kRuntime, format_cuda_error(cudaGetLastError()));
  const uint64_t device_bit = uint64_t{1} << device % 64;
  if (!(used_device_mask & device_bit)) used_device_mask |= device_bit;
  if (is_strict_mode() && !is_capturing(stream)) strict_lock_ = std::unique_lock(strict_mutex);
  record_ = strict_lock_ ? &fault_records->strict : &fault_records->deferred;
}

std::string LaunchScope::finish_launch() {
  if (strict_lock_) cudaStreamSynchronize(static_cast<cudaStream_t>(stream_));
  if (const cudaError_t error = cudaGetLastError()) {
    throw_error(Error::kRuntime, format_cuda_error(error));
  }
  if (strict_lock_) {
    if (const Fault fault = take_record(*record_)) throw_error(Error::kValue, format_fault(fault));
    return {};
  }
  const Fault fault = read_record(*record_);
  if (!fault || has_warned.exchange(true)) return {};
  return "serveops found an invalid input value and wrote the fallback output; serveops.check() "
         "raises and clears this error: " +
         format_fault(fault);
}

uint64_t get_used_devices() { return used_device_mask; }

std::string take_fault_message() {
  const Fault fault = records ? take_record(records.load()->deferred) : Fault{};
  if (!fault) return {};
  has_warned = false;
  return format_fault(fault);
}

}  // namespace serveops::cuda

#ifdef SERVEOPS_EXPORT_KERNELS
// A library of kernels alone has no binding, so this forwards to the calling binding's function.
void serveops::throw_error(Error error, const std::string& message) {
  if (const auto throw_binding_error = cuda::binding_error_callback.load())
    throw_binding_error(error, message);
  throw std::runtime_error(message);  // Before the first LaunchScope.
}
#endif
