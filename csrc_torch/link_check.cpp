// Linked with --no-undefined, which fails if libtorch_python lacks one of these functions.
#include "csrc_torch/torch_python.h"

[[gnu::used]] const auto kWrapTensor = &THPVariable_Wrap;
[[gnu::used]] const auto kTranslateException = &torch::translate_exception_to_python;
