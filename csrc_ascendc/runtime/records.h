// The fault records of one device: a cache line for each vector core, so that cores share no line.
#pragma once

#include <cstdint>

#include "csrc_common/core/fault.h"

namespace serveops::ascend {

// Every call returns an aclError, and needs the device to be current.
class Records {
 public:
  // The memory is never freed, since captured graphs keep its address.
  int allocate_records(int64_t core_count);

  void* get_address() const { return address_; }

  // Clears the records and sets `first_fault` to the fault of the lowest core, which has the
  // earliest rows. Does not wait for kernels.
  int take_first_fault(Fault& first_fault) const;

 private:
  void* address_ = nullptr;
  int64_t core_count_ = 0;
};

}  // namespace serveops::ascend
