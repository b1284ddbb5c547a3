#include "csrc_paddle/layout.h"

#include <algorithm>
#include <bit>
#include <charconv>

namespace serveops::paddle_binding {
namespace {

void pack_default_value(const Parameter& parameter, std::vector<int64_t>& attributes) {
  const std::string& text = parameter.default_value;
  if (parameter.type == "float") {
    if (parameter.is_optional()) attributes.push_back(text != "None");
    // from_chars, unlike atof, does not depend on the locale's decimal point.
    double value = 0;
    std::from_chars(text.data(), text.data() + text.size(), value);
    attributes.push_back(std::bit_cast<int64_t>(value));
  } else if (parameter.type == "Scalar") {
    attributes.insert(attributes.end(), 3, 0);
  } else if (!parameter.is_tensor()) {
    attributes.push_back(text == "True" ? 1 : atoll(text.c_str()));
  }
}

std::string get_output_name(const Layout& layout, size_t parameter_index) {
  const bool is_first = layout.input_indices[parameter_index] == layout.written_inputs[0];
  return is_first ? "written" : "written_" + layout.signature.parameters[parameter_index].name;
}

}  // namespace

Layout::Layout(const char* signature_text)
    : signature(signature_text), input_indices(signature.parameters.size(), -1) {
  const std::vector<Parameter>& parameters = signature.parameters;
  int input_count = 0;
  for (int revision = 1; revision <= parameters.back().revision; ++revision) {
    for (const bool is_size_pass : {false, true}) {
      for (size_t index = 0; index < parameters.size(); ++index) {
        const bool is_selected =
            is_size_pass ? parameters[index].type == "Size" : parameters[index].is_tensor();
        if (is_selected && parameters[index].revision == revision)
          input_indices[index] = input_count++;
      }
    }
  }
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (parameters[index].is_written()) written_inputs.push_back(input_indices[index]);
    pack_default_value(parameters[index], default_attributes);
  }
}

const std::string& Layout::get_parameter_name(int input_index) const {
  return signature.parameters[std::ranges::find(input_indices, input_index) - input_indices.begin()]
      .name;
}

std::vector<std::string> Layout::get_input_names(int revision) const {
  std::vector<std::string> names;
  for (size_t index = 0; index < input_indices.size(); ++index) {
    const Parameter& parameter = signature.parameters[index];
    if (input_indices[index] < 0 || parameter.revision > revision) continue;
    names.resize(std::max<size_t>(names.size(), input_indices[index] + 1));
    names[input_indices[index]] = !parameter.is_tensor()
                                      ? paddle::Optional(parameter.name + "_as_shape")
                                  : parameter.is_optional() ? paddle::Optional(parameter.name)
                                                            : parameter.name;
  }
  return names;
}

std::vector<std::string> Layout::get_attribute_declarations(int revision) const {
  for (const Parameter& parameter : signature.parameters) {
    if (parameter.revision <= revision && !parameter.is_tensor()) {
      return {"scalars: std::vector<int64_t>"};
    }
  }
  return {};
}

std::vector<std::string> Layout::get_output_names() const {
  std::vector<std::string> names = signature.results;
  for (size_t index = 0; index < input_indices.size(); ++index) {
    if (signature.parameters[index].is_written()) names.push_back(get_output_name(*this, index));
  }
  return names;
}

std::unordered_map<std::string, std::string> Layout::get_inplace_map() const {
  std::unordered_map<std::string, std::string> inplace_map;
  for (size_t index = 0; index < input_indices.size(); ++index) {
    const Parameter& parameter = signature.parameters[index];
    if (parameter.is_written()) inplace_map[parameter.name] = get_output_name(*this, index);
  }
  return inplace_map;
}

bool Layout::register_gradient_op(const char* name,
                                  void (*kernel)(paddle::CustomOpKernelContext*)) const {
  for (const Parameter& parameter : signature.parameters) {
    if (parameter.type != "Data") continue;
    std::vector<std::string> inputs{paddle::Grad(get_output_names()[0])};
    if (!parameter.is_written()) inputs.insert(inputs.begin(), parameter.name);
    paddle::OpMetaInfoBuilder(name, 1)
        .Inputs(std::move(inputs))
        .Outputs({paddle::Grad(parameter.name)})
        .SetKernelFn(kernel);
    return true;
  }
  return false;
}

const Layout& get_layout(std::string_view name) {
  static const auto& layouts = *new std::unordered_map<std::string_view, Layout>([] {
    std::unordered_map<std::string_view, Layout> layouts_by_name;
    static constexpr const char* kSignatures[][2] = {
#define OP(name, devices, signature) {#name, signature},
#define OVERLOAD(name, overload, signature) {#name "_" #overload, signature},
#include "csrc_common/ops.def"
    };
    for (const auto& [op_name, signature] : kSignatures)
      layouts_by_name.emplace(op_name, signature);
    return layouts_by_name;
  }());
  return layouts.at(name);
}

}  // namespace serveops::paddle_binding
