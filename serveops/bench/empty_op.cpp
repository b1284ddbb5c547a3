// The cheapest possible Paddle custom op: it only allocates its one-element results.
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

static void allocate_results(paddle::CustomOpKernelContext* context) {
  std::vector<paddle::Tensor> results(context->AllMutablePlainOutput()->size());
  for (paddle::Tensor& result : results) {
    result = paddle::experimental::empty({1}, phi::DataType::INT32, context->InputAt(0).place());
  }
  context->ValidateAndAssignOutputs(results);
}

// Each registered op slows every call, so the benchmark registers only those that it needs.
extern "C" void register_empty_op(int result_count) {
  std::vector<std::string> names;
  for (int index = 0; index < result_count; ++index) names.push_back("out" + std::to_string(index));
  paddle::OpMetaInfoBuilder("empty_op_" + std::to_string(result_count), 0)
      .Inputs({"like"})
      .Outputs(std::move(names))
      .SetKernelFn(allocate_results);
}
