// A stub of FastDeploy's library, which registers two of the names that paddle_ops offers.
#include "paddle/phi/api/ext/op_meta_info.h"

std::vector<paddle::Tensor> forward_input(const paddle::Tensor& x) { return {x}; }

PD_BUILD_OP(static_op_get_padding_offset)
    .Inputs({"x"})
    .Outputs({"y"})
    .SetKernelFn(PD_KERNEL(forward_input));
PD_BUILD_OP(static_op_rebuild_padding)
    .Inputs({"x"})
    .Outputs({"y"})
    .SetKernelFn(PD_KERNEL(forward_input));
