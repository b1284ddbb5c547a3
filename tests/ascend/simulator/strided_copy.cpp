// The only built-in operator that the binding needs: CANN's strided copy, for `.contiguous()` and
// `copy_`. It casts only to float32, for video seconds, so an implicit cast of ids fails.
#include <acl/acl_base.h>

#include <cstring>
#include <vector>

namespace {

struct Tensor {
  std::vector<int64_t> sizes, strides;
  aclDataType type;
  int64_t offset;
  char* storage;
};

struct CopyOperation {
  Tensor dst, src;
};

size_t get_item_bytes(aclDataType type) {
  switch (type) {
    case ACL_COMPLEX128:
      return 16;
    case ACL_INT64:
    case ACL_UINT64:
    case ACL_DOUBLE:
    case ACL_COMPLEX64:
      return 8;
    case ACL_INT32:
    case ACL_UINT32:
    case ACL_FLOAT:
    case ACL_COMPLEX32:
      return 4;
    case ACL_INT16:
    case ACL_UINT16:
    case ACL_FLOAT16:
    case ACL_BF16:
      return 2;
    default:
      return 1;
  }
}

bool is_cast_to_float(const CopyOperation& copy) {
  const aclDataType src_type = copy.src.type;
  return copy.dst.type == ACL_FLOAT &&
         (src_type == ACL_DOUBLE || src_type == ACL_INT64 || src_type == ACL_INT32);
}

float read_as_float(const Tensor& tensor, int64_t index) {
  if (tensor.type == ACL_DOUBLE) return reinterpret_cast<double*>(tensor.storage)[index];
  if (tensor.type == ACL_INT64) return reinterpret_cast<int64_t*>(tensor.storage)[index];
  return reinterpret_cast<int32_t*>(tensor.storage)[index];
}

void copy_axis(const CopyOperation& copy, size_t axis, int64_t dst_index, int64_t src_index) {
  if (axis == copy.dst.sizes.size()) {
    if (is_cast_to_float(copy)) {
      reinterpret_cast<float*>(copy.dst.storage)[dst_index] = read_as_float(copy.src, src_index);
      return;
    }
    const size_t item_bytes = get_item_bytes(copy.dst.type);
    std::memcpy(copy.dst.storage + dst_index * item_bytes,
                copy.src.storage + src_index * item_bytes, item_bytes);
    return;
  }
  for (int64_t i = 0; i < copy.dst.sizes[axis]; ++i)
    copy_axis(copy, axis + 1, dst_index + i * copy.dst.strides[axis],
              src_index + i * copy.src.strides[axis]);
}

}  // namespace

extern "C" {

void* aclCreateTensor(const int64_t* sizes, uint64_t rank, aclDataType type, const int64_t* strides,
                      int64_t offset, aclFormat, const int64_t*, uint64_t, char* storage) {
  return new Tensor{{sizes, sizes + rank}, {strides, strides + rank}, type, offset, storage};
}

int aclDestroyTensor(void* tensor) {
  delete static_cast<Tensor*>(tensor);
  return ACL_SUCCESS;
}

int aclnnInplaceCopyGetWorkspaceSize(void* dst, void* src, uint64_t* workspace_bytes,
                                     void** executor) {
  const CopyOperation copy{*static_cast<Tensor*>(dst), *static_cast<Tensor*>(src)};
  if ((copy.dst.type != copy.src.type && !is_cast_to_float(copy)) ||
      copy.dst.sizes != copy.src.sizes)
    return ACL_ERROR_FEATURE_UNSUPPORTED;
  *workspace_bytes = 0;
  *executor = new CopyOperation(copy);
  return ACL_SUCCESS;
}

int aclnnInplaceCopy(void*, uint64_t, void* executor, aclrtStream) {
  const auto* copy = static_cast<CopyOperation*>(executor);
  copy_axis(*copy, 0, copy->dst.offset, copy->src.offset);
  delete copy;
  return ACL_SUCCESS;
}

}  // extern "C"
