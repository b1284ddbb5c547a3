// With this macro, dense_tensor.h would need the headers of cuBLAS and cuDNN. Nothing used here
// depends on it.
#undef PADDLE_WITH_CUDA

#include "csrc_paddle/dense.h"

#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"

namespace serveops::paddle_binding {
namespace {

// Returns null unless `tensor` is dense and has an allocation.
const phi::DenseTensor* get_allocated_dense_tensor(const paddle::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_dense_tensor()) return nullptr;
  const auto* dense_tensor = static_cast<const phi::DenseTensor*>(tensor.impl().get());
  return dense_tensor->Holder() ? dense_tensor : nullptr;
}

struct ByteRange {
  intptr_t begin = 0, end = 0;
};

ByteRange get_byte_range(const paddle::Tensor& tensor) {
  const phi::DenseTensor* dense_tensor = get_allocated_dense_tensor(tensor);
  if (!dense_tensor || dense_tensor->numel() <= 0) return {};
  const intptr_t item_bytes = phi::SizeOf(dense_tensor->dtype());
  const intptr_t address =
      reinterpret_cast<intptr_t>(dense_tensor->Holder()->ptr()) + dense_tensor->meta().offset;
  if (dense_tensor->strides().size() != dense_tensor->dims().size()) {
    return {address, address + dense_tensor->numel() * item_bytes};
  }
  ByteRange range{address, address + item_bytes};
  for (int axis = 0; axis < dense_tensor->dims().size(); ++axis) {
    const intptr_t extent =
        (dense_tensor->dims()[axis] - 1) * dense_tensor->strides()[axis] * item_bytes;
    (extent < 0 ? range.begin : range.end) += extent;
  }
  return range;
}

}  // namespace

paddle::Tensor create_unallocated_tensor() {
  return paddle::Tensor(std::make_shared<phi::DenseTensor>());
}

paddle::Tensor create_tensor(const std::vector<int64_t>& shape, phi::DataType dtype,
                             const phi::Place& place) {
  auto dense_tensor = std::make_shared<phi::DenseTensor>();
  dense_tensor->Resize(common::make_ddim(shape));
  paddle::experimental::DeviceContextPool::Instance().Get(place)->Alloc(dense_tensor.get(), dtype);
  return paddle::Tensor(std::move(dense_tensor));
}

int64_t count_memory_owners(const paddle::Tensor& tensor) {
  const phi::DenseTensor* dense_tensor = get_allocated_dense_tensor(tensor);
  return dense_tensor ? dense_tensor->Holder().use_count() : 0;
}

void* get_allocation_address(const paddle::Tensor& tensor) {
  const phi::DenseTensor* dense_tensor = get_allocated_dense_tensor(tensor);
  return dense_tensor ? dense_tensor->Holder()->ptr() : nullptr;
}

bool has_overlap(const paddle::Tensor& first_tensor, const paddle::Tensor& second_tensor) {
  const ByteRange first_range = get_byte_range(first_tensor),
                  second_range = get_byte_range(second_tensor);
  return first_range.begin < second_range.end && second_range.begin < first_range.end;
}

}  // namespace serveops::paddle_binding
