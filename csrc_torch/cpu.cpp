// Defines torch.ops.serveops, with its Meta and CPU kernels. Each device's library adds kernels.
#include "csrc_torch/cpu_host.h"
#include "csrc_torch/define_ops.h"
#include "csrc_torch/eager_call.h"
#include "csrc_torch/register_ops.h"

namespace serveops::torch_binding {

TORCH_LIBRARY(serveops, library) { define_ops(library); }
TORCH_LIBRARY_IMPL(serveops, Meta, library) { register_ops<MetaHost, CPU | CUDA | NPU>(library); }
TORCH_LIBRARY_IMPL(serveops, CPU, library) { register_ops<CpuHost, CPU>(library); }

PyMODINIT_FUNC PyInit_serveops_torch_cpu() {
  static PyMethodDef methods[] = {{"create_eager_call", create_eager_call, METH_VARARGS}, {}};
  return define_module("serveops_torch_cpu", methods);
}

}  // namespace serveops::torch_binding
