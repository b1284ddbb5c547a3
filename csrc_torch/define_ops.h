// Defines the schemas of torch.ops.serveops from ops.def.
#pragma once

#include "csrc_common/binding/signature.h"
#include "csrc_torch/autograd.h"

namespace serveops::torch_binding {

inline std::string format_schema(const std::string& name, const Signature& signature) {
  std::string argument_list, result_list;
  for (const Parameter& parameter : signature.parameters) {
    argument_list += argument_list.empty() ? "" : ", ";
    // As a SymInt, a size can change without recompiling a graph.
    argument_list += parameter.is_tensor()      ? "Tensor"
                     : parameter.type == "Size" ? "SymInt"
                                                : parameter.type;
    argument_list += parameter.marks + " " + parameter.name;
    if (!parameter.default_value.empty()) argument_list += "=" + parameter.default_value;
  }
  for (size_t index = 0; index < signature.results.size(); ++index)
    result_list += index ? ", Tensor" : "Tensor";
  return name + "(" + argument_list + ") -> (" + result_list + ")";
}

[[gnu::noinline]] inline void define_op(torch::Library& library, const char* name,
                                        const char* signature_text, bool reads_device_data) {
  const Signature signature(signature_text);
  std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  if (reads_device_data) {
    tags.insert(tags.end(), {at::Tag::dynamic_output_shape, at::Tag::cudagraph_unsafe});
  }
  library.def(torch::schema(format_schema(name, signature).c_str()), std::as_const(tags));
  const bool is_in_place = std::ranges::any_of(signature.parameters, &Parameter::is_written);
  (is_in_place ? register_write_in_place : register_no_derivative)(library, name);
}

inline void define_ops(torch::Library& library) {
#define OP(name, devices, signature) define_op(library, #name, signature, false);
#define OVERLOAD(name, suffix, signature) define_op(library, #name "." #suffix, signature, true);
#include "csrc_common/ops.def"
  define_write_marker(library);
}

}  // namespace serveops::torch_binding
