// Registers every op of ops.def for one dispatch key.
#pragma once

#include <torch/library.h>

#include "all_ops.h"
#include "csrc_common/binding/signature.h"
#include "csrc_torch/host.h"

namespace serveops::torch_binding {

// Raises an error for an op that the device lacks. An unregistered op could fall back to the CPU.
inline void reject_device(const c10::OperatorHandle& op, c10::DispatchKeySet dispatch_keys,
                          c10::Stack*) {
  const c10::DeviceType device =
      c10::dispatchKeyToDeviceType(dispatch_keys.highestPriorityTypeId());
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.schema().name().substr(sizeof "serveops:"),
                              ": there is no kernel for torch's ",
                              c10::DeviceTypeName(device, /*lower_case=*/true), " device");
}

template <class Host, int kDevice>
void register_ops(torch::Library& library) {
#define OP(name, devices, signature)                                                  \
  if constexpr (((devices) & kDevice) != 0) {                                         \
    library.impl(#name, &name<Host>);                                                 \
  } else {                                                                            \
    library.impl(#name, torch::CppFunction::makeFromBoxedFunction<&reject_device>()); \
  }
// A C++ Meta kernel cannot express a data-dependent size, so overloads have Python fake kernels.
#define OVERLOAD(name, suffix, signature) \
  if constexpr (Host::kRuns) library.impl(#name "." #suffix, &name##_##suffix<Host>);
#include "csrc_common/ops.def"
}

}  // namespace serveops::torch_binding
