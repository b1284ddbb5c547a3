// Derives Paddle's kernel, infer-shape and infer-dtype functions from one op template.
#pragma once

#include <algorithm>
#include <bit>
#include <span>

#include "csrc_paddle/host.h"
#include "csrc_paddle/infer_host.h"
#include "csrc_paddle/layout.h"

namespace serveops::paddle_binding {

using Attributes = std::vector<paddle::any>;
using Shapes = std::vector<std::vector<int64_t>>;
using DataTypes = std::vector<phi::DataType>;

struct KernelInputs {
  const paddle::CustomOpKernelContext& context;

  const paddle::Tensor& get_tensor(size_t index) const { return context.InputAt(index); }
  bool has_input(size_t index) const {
    return index < context.InputRange().size() && get_tensor(index).defined();
  }
  int64_t get_size(size_t index) const { return get_tensor(index).dims().at(0); }
};

struct ShapeInputs {
  const Shapes& shapes;

  TensorMeta get_tensor(size_t index) const {
    return {{shapes[index].begin(), shapes[index].end()}};
  }
  // Returns false for an optional input of rank 0 too. The kernel still checks that input.
  bool has_input(size_t index) const { return index < shapes.size() && !shapes[index].empty(); }
  int64_t get_size(size_t index) const { return shapes[index][0]; }
};

// No result's dtype depends on a rank or an optional input. Each input gets as many unknown sizes
// as any op reads.
struct DTypeInputs {
  const DataTypes& dtypes;

  TensorMeta get_tensor(size_t index) const { return {{-1, -1, -1, -1}, dtypes[index], false}; }
  bool has_input(size_t) const { return false; }
  int64_t get_size(size_t) const { return -1; }
};

// Reads an op's arguments in order, selected by their parameter types under InferHost.
template <class Inputs>
struct ArgumentReader {
  const Layout& layout;
  Inputs inputs;
  std::span<const int64_t> attributes;
  size_t next_parameter = 0, next_attribute = 0;

  int64_t read_int() {
    const size_t index = next_attribute++;
    return index < attributes.size() ? attributes[index] : layout.default_attributes.at(index);
  }

  double read_double() { return std::bit_cast<double>(read_int()); }

  template <class Parameter>
  decltype(auto) read_argument() {
    [[maybe_unused]] const size_t input_index = layout.input_indices.at(next_parameter++);
    if constexpr (std::is_same_v<Parameter, TensorMeta>) {
      return inputs.get_tensor(input_index);
    } else if constexpr (std::is_same_v<Parameter, std::optional<TensorMeta>>) {
      return inputs.has_input(input_index) ? std::optional(inputs.get_tensor(input_index))
                                           : std::nullopt;
    } else if constexpr (std::is_same_v<Parameter, Size>) {
      // A SymInt has the input index -1, for which has_input is false.
      const int64_t static_size = read_int();
      return int64_t{inputs.has_input(input_index) ? inputs.get_size(input_index) : static_size};
    } else if constexpr (std::is_same_v<Parameter, double>) {
      return read_double();
    } else if constexpr (std::is_same_v<Parameter, std::optional<double>>) {
      const bool is_set = read_int();
      const double value = read_double();
      return is_set ? std::optional(value) : std::nullopt;
    } else if constexpr (std::is_same_v<Parameter, Number>) {
      const long double nearest_double = read_double();
      const int64_t remainder = read_int();
      // Adding zero would lose the sign of -0.
      return Number{remainder ? nearest_double + remainder : nearest_double, read_double()};
    } else {
      return static_cast<Parameter>(read_int());
    }
  }
};

// A string that can be a template argument.
template <size_t kLength>
struct OpName {
  char text[kLength];
  constexpr OpName(const char (&name)[kLength]) { std::copy_n(name, kLength, text); }
};

// Only PADDLE_THROW reaches Python from both eager mode and a running graph.
[[noreturn]] inline void throw_paddle_error(const ArgumentError& error) {
  const std::string& message = error.message;
  if (error.error == Error::kType) PADDLE_THROW(common::errors::InvalidType("%s", message));
  if (error.error == Error::kRuntime) PADDLE_THROW(common::errors::Unavailable("%s", message));
  PADDLE_THROW(common::errors::InvalidArgument("%s", message));
}

// RunHost reads a strided tensor, or one on the host, through a copy, so a write would be lost.
inline void expect_writable_tensor(const char* op_name, const std::string& parameter_name,
                                   const paddle::Tensor& tensor,
                                   const paddle::Tensor& first_input) {
  if (!tensor.is_dense_tensor() || !tensor.initialized() || tensor.numel() == 0) return;
  if (!tensor.is_contiguous()) {
    throw_error(Error::kValue, op_name + (": " + parameter_name) +
                                   " must be contiguous on Paddle, got strides " +
                                   tensor.strides().to_str());
  }
  if (first_input.initialized() && is_host(tensor.place()) && !is_host(first_input.place())) {
    throw_error(Error::kValue, op_name + (": " + parameter_name) + " must be on " +
                                   first_input.place().DebugString() + ", got " +
                                   tensor.place().DebugString());
  }
}

template <auto kRun, auto kInfer, OpName kName>
class Adapter;

template <auto kRun, class Result, class... Parameters, Result (*kInfer)(Parameters...),
          OpName kName>
class Adapter<kRun, kInfer, kName> {
 public:
  static void run_kernel(paddle::CustomOpKernelContext* context) try {
    for (const int input_index : get_op_layout().written_inputs) {
      expect_writable_tensor(kName.text, get_op_layout().get_parameter_name(input_index),
                             context->InputAt(input_index), context->InputAt(0));
    }
    const auto results = call_op<paddle::Tensor>(kRun, KernelInputs{*context}, context->Attrs());
    for (size_t index = 0; index < results.size(); ++index) {
      paddle::AssignTensorImpl(results[index], context->MutableOutputAt(index));
    }
  } catch (const ArgumentError& error) {
    throw_paddle_error(error);
  }

  static Shapes infer_shape(const Shapes& inputs, const std::vector<Shapes>&,
                            const Attributes& attributes) {
    Shapes shapes;
    for (const TensorMeta& output : infer_outputs(ShapeInputs{inputs}, attributes)) {
      auto& shape = shapes.emplace_back();
      for (const Size size : output.shape) shape.push_back(size.value);
    }
    return shapes;
  }

  static DataTypes infer_dtype(const DataTypes& inputs, const std::vector<DataTypes>&,
                               const Attributes& attributes) {
    DataTypes dtypes;
    for (const TensorMeta& output : infer_outputs(DTypeInputs{inputs}, attributes)) {
      dtypes.push_back(output.dtype);
    }
    return dtypes;
  }

 private:
  static const Layout& get_op_layout() {
    static const Layout& layout = get_layout(kName.text);
    return layout;
  }

  template <class Output, class Function, class Inputs>
  static std::vector<Output> call_op(Function function, Inputs inputs,
                                     const Attributes& attributes) {
    ArgumentReader<Inputs> reader{get_op_layout(), inputs};
    if (!attributes.empty()) {
      reader.attributes = *paddle::any_cast<std::vector<int64_t>>(&attributes[0]);
    }
    // Brace initialisation reads the arguments from left to right.
    const std::tuple<decltype(reader.template read_argument<std::decay_t<Parameters>>())...>
        arguments{reader.template read_argument<std::decay_t<Parameters>>()...};
    if constexpr (std::is_void_v<Result>) {
      return std::apply(function, arguments), std::vector<Output>{};
    } else if constexpr (std::is_same_v<Result, TensorMeta>) {
      return {std::apply(function, arguments)};
    } else {
      return std::apply([](auto&&... result) { return std::vector<Output>{std::move(result)...}; },
                        std::apply(function, arguments));
    }
  }

  template <class Inputs>
  static std::vector<TensorMeta> infer_outputs(Inputs inputs, const Attributes& attributes) {
    std::vector<TensorMeta> outputs;
    try {
      outputs = call_op<TensorMeta>(kInfer, inputs, attributes);
    } catch (const ArgumentError& error) {
      // Overwrites a shape error: dtypes are inferred last, and the kernel checks them first.
      inference_error = error;
      outputs.resize(get_op_layout().signature.results.size(), {{-1}, phi::DataType::FLOAT32});
    }
    for (const int input_index : get_op_layout().written_inputs)
      outputs.push_back(inputs.get_tensor(input_index));
    return outputs;
  }
};

}  // namespace serveops::paddle_binding
