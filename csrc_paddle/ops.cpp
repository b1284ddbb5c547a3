// Registers every op of the table with Paddle.
#include "all_ops.h"
#include "csrc_paddle/adapter.h"
#include "csrc_paddle/gradient_error.h"

// FastDeploy's macro, which its own build defines.
#ifndef PD_BUILD_STATIC_OP
#define PD_BUILD_STATIC_OP(name) PD_BUILD_OP(static_op_##name)
#endif

using namespace serveops;
using namespace serveops::paddle_binding;

#define ADAPTER(op) Adapter<&op<RunHost>, &op<InferHost>, OpName{#op}>
#define REGISTER(name, op, revision)                                               \
  PD_BUILD_STATIC_OP(serveops_##name)                                              \
      .Inputs(get_layout(#op).get_input_names(revision))                           \
      .Attrs(get_layout(#op).get_attribute_declarations(revision))                 \
      .Outputs(get_layout(#op).get_output_names())                                 \
      .SetInplaceMap(get_layout(#op).get_inplace_map())                            \
      .SetKernelFn(ADAPTER(op)::run_kernel)                                        \
      .SetInferShapeFn(ADAPTER(op)::infer_shape)                                   \
      .SetInferDtypeFn(ADAPTER(op)::infer_dtype);                                  \
  static const bool name##_has_gradient_op = get_layout(#op).register_gradient_op( \
      "static_op_serveops_" #name,                                                 \
      [](paddle::CustomOpKernelContext*) { throw_gradient_error(#op); });

#define OP(name, devices, signature) REGISTER(name, name, 1)
#define OP_(name, devices, signature) REGISTER(name, name##_, 1)
#define PRIVATE(name, devices, signature)
#define OVERLOAD(name, overload, signature) REGISTER(name##_##overload, name##_##overload, 1)
#define REVISION(name, number) REGISTER(name##_rev##number, name, number)
#define REVISION_(name, number) REGISTER(name##_rev##number, name##_, number)
#include "csrc_common/ops.def"
