// The Host for torch's CPU tensors.
#pragma once

#include <sys/mman.h>
#include <torch/csrc/stable/c/shim.h>

#include "all_ops.h"
#include "csrc_common/core/fault_text.h"
#include "csrc_torch/host.h"

namespace serveops::torch_binding {

class CpuHost : public DeviceHost {
 public:
  using DeviceHost::DeviceHost;

  Tensor allocate_tensor(at::IntArrayRef shape, DType dtype) const {
    return advise_huge_pages(DeviceHost::allocate_tensor(shape, dtype));
  }

  Tensor allocate_like(at::IntArrayRef shape, const Tensor& like) const {
    return advise_huge_pages(DeviceHost::allocate_like(shape, like));
  }

  template <class Params>
  void launch_op(const Params& params) {
    const Fault fault = cpu::launch_op(params, run_range_on_torch_threads);
    if (fault) throw_error(Error::kValue, format_fault(fault));
  }

 private:
  // at::parallel_for is a header template, and would need a second OpenMP runtime.
  static void run_range_on_torch_threads(int64_t item_count, int64_t grain_size,
                                         cpu::RangeBody body, void* context) {
    TORCH_CHECK(torch_parallel_for(0, item_count, grain_size, body, context) == AOTI_TORCH_SUCCESS,
                "serveops: torch_parallel_for failed for ", item_count, " items");
  }

  // malloc maps new pages for a result of 32 MiB or more, and faults on 4 KiB pages would take
  // longer than the kernel.
  static Tensor advise_huge_pages(Tensor result) {
    constexpr uintptr_t kHugePageBytes = 2 << 20;
    if (result.nbytes() < 16 * kHugePageBytes) return result;
    const uintptr_t address = reinterpret_cast<uintptr_t>(result.const_data_ptr());
    const uintptr_t alignment_offset = -address % kHugePageBytes;
    madvise(reinterpret_cast<void*>(address + alignment_offset),
            (result.nbytes() - alignment_offset) & -kHugePageBytes, MADV_HUGEPAGE);
    return result;
  }
};

}  // namespace serveops::torch_binding
