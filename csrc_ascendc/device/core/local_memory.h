// Tensor types, allocation in the Unified Buffer, and synchronisation between a core's pipes.
//
// Device code has no standard library, lambdas or doubles.
#pragma once

#define SERVEOPS_AICORE
#include "kernel_operator.h"

#include "csrc_ascendc/shared/tiling.h"

namespace serveops::ascend {

using AscendC::GlobalTensor;
using AscendC::HardEvent;
using AscendC::LocalTensor;
using AscendC::TPosition;

using Int32Tensor = LocalTensor<int32_t>;
using FloatTensor = LocalTensor<float>;
using ByteTensor = LocalTensor<uint8_t>;

// Copies and vector operands start on a block of the Unified Buffer.
constexpr int32_t kBlockBytes = 32, kBlockWords = 8;
__aicore__ inline int64_t round_up_to_multiple(int64_t value, int64_t alignment) {
  return ceil_div(value, alignment) * alignment;
}

// Blocks the second pipe of `kEvent` until the first has finished its issued instructions.
template <HardEvent kEvent>
__aicore__ inline void sync_pipes() {
  const int32_t event_id = GetTPipePtr()->FetchEventID(kEvent);
  AscendC::SetFlag<kEvent>(event_id);
  AscendC::WaitFlag<kEvent>(event_id);
}

// Allocates `element_count` elements of the Unified Buffer until the kernel ends.
template <class T = int32_t>
__aicore__ inline LocalTensor<T> allocate_tensor(int64_t element_count) {
  AscendC::TBuf<TPosition::VECCALC> buffer;
  GetTPipePtr()->InitBuffer(buffer, static_cast<uint32_t>(element_count * sizeof(T)));
  return buffer.Get<T>();
}

template <class T, class U>
__aicore__ inline LocalTensor<T> view_tensor_as(const LocalTensor<U>& tensor) {
  return tensor.template ReinterpretCast<T>();
}

// Reads `tensor[index]` with the scalar unit, between two vector instructions.
template <class T>
__aicore__ inline T read_lane(const LocalTensor<T>& tensor, int64_t index) {
  sync_pipes<HardEvent::V_S>();
  const T value = tensor.GetValue(static_cast<uint32_t>(index));
  sync_pipes<HardEvent::S_V>();
  return value;
}

// Writes `tensor[index]` with the scalar unit, between two vector instructions.
template <class T>
__aicore__ inline void write_lane(const LocalTensor<T>& tensor, int64_t index, T value) {
  sync_pipes<HardEvent::V_S>();
  tensor.SetValue(static_cast<uint32_t>(index), value);
  sync_pipes<HardEvent::S_V>();
}

}  // namespace serveops::ascend
