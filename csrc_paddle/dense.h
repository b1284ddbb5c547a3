// Creates dense tensors, and inspects their memory.
#pragma once

#include <vector>

#include "paddle/phi/api/include/tensor.h"

namespace serveops::paddle_binding {

// Returns a tensor without an allocation, which is what Paddle expects as a kernel's output.
paddle::Tensor create_unallocated_tensor();

// Unlike paddle::empty, this function needs no kernel for `dtype` on `place`.
paddle::Tensor create_tensor(const std::vector<int64_t>& shape, phi::DataType dtype,
                             const phi::Place& place);

// Returns the number of dense tensors that share the allocation of `tensor`, or 0 if it has none.
int64_t count_memory_owners(const paddle::Tensor& tensor);

// Returns the start of the allocation that contains `tensor`, or null if it has none.
void* get_allocation_address(const paddle::Tensor& tensor);

// Whether the byte ranges that two tensors span intersect. A range includes a stride's gaps.
bool has_overlap(const paddle::Tensor& first_tensor, const paddle::Tensor& second_tensor);

}  // namespace serveops::paddle_binding
