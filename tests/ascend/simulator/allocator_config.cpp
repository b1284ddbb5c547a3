// torch-npu 2.14 expects the CPU build of torch, and PyPI has only the CUDA build for x86-64. Both
// backends register the same allocator options, and torch aborts at the second registration.
#include <dlfcn.h>

#include <string>
#include <unordered_set>

// Runs after libc10_cuda's initializers and before libtorch_npu's, which links this library.
__attribute__((constructor)) static void unregister_cuda_allocator_options() {
  constexpr const char* kGetMutableKeys =
      "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev";
  void* c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  void* get_keys = c10 ? dlsym(c10, kGetMutableKeys) : nullptr;
  if (get_keys) reinterpret_cast<std::unordered_set<std::string>& (*)()>(get_keys)().clear();
}
