// Where Paddle stores each argument of a signature. Saved graphs depend on these rules.
//
// Each tensor is an input. The other arguments are packed, in order, into one attribute of int64
// elements, because Paddle's own float attributes round:
//
//   bool, int, SymInt   one element
//   Size                one element, and an optional input whose shape [size, 0] overrides it, so
//                       that the size can be dynamic without being on a device
//   float               its bits
//   float?              whether it is set, and its bits
//   Scalar              the nearest double, an integer's remainder, and the imaginary part
//
// A revision's inputs, tensors first and then sizes, follow those of the previous revision. So an
// earlier graph has a prefix of the current inputs and attributes, and one kernel serves both.
// The outputs are the results, and then each written argument.
#pragma once

#include <unordered_map>

#include "csrc_common/binding/signature.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace serveops::paddle_binding {

struct Layout {
  Signature signature;
  std::vector<int> input_indices;           // For each parameter; -1 if it has no input.
  std::vector<int> written_inputs;          // In the order of their outputs.
  std::vector<int64_t> default_attributes;  // For the attributes that an earlier graph lacks.

  explicit Layout(const char* signature_text);

  const std::string& get_parameter_name(int input_index) const;
  std::vector<std::string> get_input_names(int revision) const;
  std::vector<std::string> get_attribute_declarations(int revision) const;
  std::vector<std::string> get_output_names() const;
  std::unordered_map<std::string, std::string> get_inplace_map() const;

  // If the op has a Data parameter, registers `kernel`, which must throw, as its gradient op.
  // Without a gradient op, Paddle would treat the result as a constant and compute a wrong
  // gradient.
  bool register_gradient_op(const char* name, void (*kernel)(paddle::CustomOpKernelContext*)) const;
};

// `name` is an op's name in the table, with `_<overload>` appended for an overload.
const Layout& get_layout(std::string_view name);

}  // namespace serveops::paddle_binding
