// Copies between global memory and the Unified Buffer.
#pragma once

#include "tensors.h"

namespace AscendC {

// The strides are gaps between blocks: bytes in global memory, 32-byte units in the buffer.
struct DataCopyExtParams {
  uint16_t blockCount;
  uint32_t blockLen;
  uint32_t srcStride;
  uint32_t dstStride;
  uint32_t rsv;
};

template <class T>
struct DataCopyPadExtParams {
  bool isPad;
  uint8_t leftPadding;
  uint8_t rightPadding;
  T paddingValue;
};

}  // namespace AscendC

namespace model {

// Checks `params`, and returns the bytes that each of its blocks occupies in the Unified Buffer.
template <class T>
uint64_t start_copy(Pipe pipe, const AscendC::DataCopyExtParams& params) {
  static_assert(kOneOf<T, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t,
                       half, float>,
                "DataCopyPad: T must be an 8- to 64-bit integer type, half or float");
  require_rule(params.blockCount <= 4095, "DataCopyPad: blockCount must be at most 4095, got {}",
               params.blockCount);
  require_rule(params.blockLen % sizeof(T) == 0,
               "DataCopyPad: blockLen must be a multiple of sizeof(T) ({}), got {}", sizeof(T),
               params.blockLen);
  const uint64_t padded_bytes =
      (uint64_t{params.blockLen} + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  start_transfer(pipe, padded_bytes * params.blockCount);
  return padded_bytes;
}

}  // namespace model

namespace AscendC {

template <class T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                 const DataCopyExtParams& params, const DataCopyPadExtParams<T>& pad) {
  const uint64_t padded_bytes = model::start_copy<T>(model::kCopyIn, params);
  model::require_rule(!pad.isPad && !pad.leftPadding && !pad.rightPadding,
                      "DataCopyPad: isPad, leftPadding and rightPadding must be 0 in the model, "
                      "got {}, {} and {}",
                      pad.isPad, pad.leftPadding, pad.rightPadding);
  for (uint64_t block_index = 0; params.blockLen > 0 && block_index < params.blockCount;
       ++block_index) {
    const uint64_t offset =
        block_index * (padded_bytes + uint64_t{params.dstStride} * model::kBlockBytes);
    uint8_t* dst_data =
        model::write_local_memory(model::require_block_alignment(dst.span), offset, padded_bytes);
    const uint64_t pitch = uint64_t{params.blockLen} + params.srcStride;
    std::memcpy(dst_data, src.read_bytes(block_index * pitch, params.blockLen), params.blockLen);
    // The copy pads its last block with unspecified bytes.
    model::mark_span_uninitialised({dst.span.buffer, dst.span.lease,
                                    uint32_t(dst.span.offset + offset + params.blockLen),
                                    uint32_t(padded_bytes - params.blockLen)});
  }
}

template <class T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                 const DataCopyExtParams& params) {
  const uint64_t padded_bytes = model::start_copy<T>(model::kCopyOut, params);
  const uint64_t pitch = uint64_t{params.blockLen} + params.dstStride;
  const bool is_contiguous = params.dstStride == 0;
  if (params.blockLen == 0 || params.blockCount == 0) return;
  uint8_t* contiguous_dst = is_contiguous ? dst.write_bytes(0, pitch * params.blockCount) : nullptr;
  for (uint64_t block_index = 0; block_index < params.blockCount; ++block_index) {
    const uint64_t offset =
        block_index * (padded_bytes + uint64_t{params.srcStride} * model::kBlockBytes);
    const uint8_t* src_data =
        model::read_local_memory(model::require_block_alignment(src.span), offset, params.blockLen);
    std::memcpy(is_contiguous ? contiguous_dst + block_index * pitch
                              : dst.write_bytes(block_index * pitch, params.blockLen),
                src_data, params.blockLen);
  }
}

}  // namespace AscendC
