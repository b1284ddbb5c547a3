#include "csrc_ascendc/runtime/kernel_binary.h"

#include <acl/acl.h>

// CMake supplies the path of the binary, and the names of its kernels.
asm(".pushsection .rodata\n"
    ".balign 64\n"
    "serveops_binary_begin:\n"
    ".incbin \"" SERVEOPS_KERNEL_BINARY
    "\"\n"
    "serveops_binary_end:\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const char serveops_binary_begin[],
    serveops_binary_end[];

namespace serveops::ascend {

int KernelBinary::load_kernels() {
  aclrtBinaryLoadOption vector_core_option{ACL_RT_BINARY_LOAD_OPT_MAGIC, {}};
  vector_core_option.value.magic = ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE;
  const aclrtBinaryLoadOptions options{&vector_core_option, 1};
  aclrtBinHandle binary = nullptr;
  aclError error = aclrtBinaryLoadFromData(
      serveops_binary_begin, serveops_binary_end - serveops_binary_begin, &options, &binary);
  // The first lookup copies the code to the device, so that no launch has to.
  for (const char* name : {SERVEOPS_KERNEL_NAMES}) {
    if (error == ACL_SUCCESS) error = aclrtBinaryGetFunction(binary, name, &functions_[name]);
  }
  return error;
}

int KernelBinary::launch_kernel(std::string_view name, int64_t core_count, void* args,
                                size_t argument_bytes, void* stream) const {
  return aclrtLaunchKernelWithHostArgs(functions_.at(name), core_count, stream, nullptr, args,
                                       argument_bytes, nullptr, 0);
}

}  // namespace serveops::ascend
