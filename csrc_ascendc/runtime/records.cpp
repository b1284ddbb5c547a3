#include "csrc_ascendc/runtime/records.h"

#include <acl/acl.h>

#include <vector>

#include "csrc_ascendc/shared/tiling.h"

namespace serveops::ascend {
namespace {

struct alignas(kCacheLineBytes) CacheLine {
  Fault fault;
};

}  // namespace

int Records::allocate_records(int64_t core_count) {
  const size_t byte_count = core_count * sizeof(CacheLine);
  void* memory = nullptr;
  aclError error = aclrtMalloc(&memory, byte_count, ACL_MEM_MALLOC_NORMAL_ONLY);
  if (error == ACL_SUCCESS) error = aclrtMemset(memory, byte_count, 0, byte_count);
  if (error == ACL_SUCCESS) address_ = memory, core_count_ = core_count;
  return error;
}

int Records::take_first_fault(Fault& first_fault) const {
  std::vector<CacheLine> cache_lines(core_count_);
  const size_t byte_count = core_count_ * sizeof(CacheLine);
  aclError error =
      aclrtMemcpy(cache_lines.data(), byte_count, address_, byte_count, ACL_MEMCPY_DEVICE_TO_HOST);
  for (int64_t core_index = 0; core_index < core_count_ && error == ACL_SUCCESS; ++core_index) {
    // An empty line is not cleared: a running kernel may have just written it.
    if (!cache_lines[core_index].fault) continue;
    first_fault.keep_first_fault(cache_lines[core_index].fault);
    error = aclrtMemset(static_cast<CacheLine*>(address_) + core_index, sizeof(CacheLine), 0,
                        sizeof(CacheLine));
  }
  return error;
}

}  // namespace serveops::ascend
