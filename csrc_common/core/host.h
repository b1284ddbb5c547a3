// The interface between an op and a framework.
//
// Each op is one function template that checks its arguments, allocates its results, fills a plain
// Params struct and launches it. It is instantiated with a Host, which lives for one call:
//
//   Tensor, Dim, Scalar                   the framework's tensor, size and scalar types
//   kRuns                                 false when only shapes and dtypes are being inferred
//   Host(op, tensor)                      selects the device of `tensor`
//   view_tensor(name, tensor)             an Argument; rejects a tensor on another device
//   get_shape(tensor)                     a std::vector<Dim>
//   allocate_tensor(shape, dtype)         an uninitialised, contiguous, 16-byte aligned result
//   allocate_like(shape, tensor)          the same, with the dtype of `tensor`
//
// and, if kRuns:
//
//   get_data(result)                      the address of `result`
//   view_contiguous_tensor(name, tensor)  a contiguous Argument that outlives the launch
//   view_tensor_on_cpu(name, tensor)      the same in host memory; synchronises the device
//   to_number(scalar)                     a Number
//   is_capturing_scalars()                whether a graph capture makes the scalars constant
//   launch_op(params)                     runs the kernels, and raises or records their Fault
//
// Ranks and dtypes are always checked. Sizes may be symbolic, so they are checked only if kRuns.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "csrc_common/core/argument.h"
#include "csrc_common/core/kernels.h"
#include "csrc_common/math/ints.h"

namespace serveops {

template <class Host>
using Tensor = typename Host::Tensor;
template <class Host>
using OptionalTensor = std::optional<typename Host::Tensor>;
template <class Host>
using Dim = typename Host::Dim;
template <class Host>
using Shape = std::vector<typename Host::Dim>;

template <class Host>
Argument view_optional_tensor(Host& host, const char* name, const OptionalTensor<Host>& tensor) {
  return tensor ? host.view_tensor(name, *tensor) : Argument{};
}

template <class Host>
Ints view_ints(Host& host, const Argument& argument, const Tensor<Host>& tensor) {
  const char* data =
      argument.strides ? host.view_contiguous_tensor(argument.name, tensor).data : argument.data;
  return {data, argument.item_bytes};
}

template <class Host>
Ints view_ints(Host& host, const Argument& argument, const OptionalTensor<Host>& tensor) {
  return tensor ? view_ints(host, argument, *tensor) : Ints{};
}

template <class Element, class Host>
Element* get_data_as(Host& host, const Tensor<Host>& result) {
  return reinterpret_cast<Element*>(host.get_data(result));
}

// Returns `leading_sizes` followed by the sizes of `shape` from `first_axis` on.
template <class Size>
std::vector<Size> append_trailing_sizes(std::vector<Size> leading_sizes,
                                        const std::vector<Size>& shape, int first_axis) {
  leading_sizes.insert(leading_sizes.end(), shape.begin() + first_axis, shape.end());
  return leading_sizes;
}

}  // namespace serveops
