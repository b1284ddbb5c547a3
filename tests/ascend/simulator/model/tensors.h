// LocalTensor and GlobalTensor, with their scalar accesses.
#pragma once

#include <cstring>
#include <type_traits>

#include "machine.h"

struct half {
  uint16_t bits;
};

struct bfloat16_t {
  uint16_t bits;
};

namespace model {

template <class T, class... Allowed>
constexpr bool kOneOf = (std::is_same_v<T, Allowed> || ...);

template <class T>
T load_element(const uint8_t* data, uint64_t index = 0) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store_element(uint8_t* data, uint64_t index, T value) {
  std::memcpy(data + index * sizeof(T), &value, sizeof(T));
}

inline const Span& require_block_alignment(const Span& span) {
  require_rule(span.offset % kBlockBytes == 0,
               "require_block_alignment: span.offset must be a multiple of 32, got {}",
               span.offset);
  return span;
}

}  // namespace model

namespace AscendC {

template <class T>
class LocalTensor {
 public:
  LocalTensor operator[](uint32_t index) const {
    const uint64_t byte_offset = uint64_t{index} * sizeof(T);
    model::require_rule(
        span.buffer >= 0,
        "LocalTensor::operator[]: span.buffer must refer to a buffer from InitBuffer, got {}",
        span.buffer);
    model::require_rule(byte_offset <= span.bytes,
                        "LocalTensor::operator[]: index must be at most {}, got {}",
                        span.bytes / sizeof(T), index);
    LocalTensor slice = *this;
    slice.span.offset += byte_offset;
    slice.span.bytes -= byte_offset;
    return slice;
  }

  template <class U>
  LocalTensor<U> ReinterpretCast() const {
    return {span};
  }

  T GetValue(uint32_t index) const {
    model::start_scalar_instruction(model::kScalarLoadCycles);
    return model::load_element<T>(
        model::read_local_memory(span, uint64_t{index} * sizeof(T), sizeof(T)));
  }

  void SetValue(uint32_t index, T value) const {
    model::start_scalar_instruction(model::kScalarStoreCycles);
    model::store_element(model::write_local_memory(span, uint64_t{index} * sizeof(T), sizeof(T)), 0,
                         value);
  }

  model::Span span;
};

template <class T>
class GlobalTensor {
 public:
  // `count` is optional in CANN. The model checks every access against it.
  void SetGlobalBuffer(T* data, uint64_t count) {
    data_ = reinterpret_cast<uint8_t*>(data);
    byte_count_ = count * sizeof(T);
  }

  GlobalTensor operator[](uint64_t index) const {
    model::require_rule(index <= byte_count_ / sizeof(T),
                        "GlobalTensor::operator[]: index must be at most {}, got {}",
                        byte_count_ / sizeof(T), index);
    GlobalTensor slice = *this;
    slice.data_ += index * sizeof(T);
    slice.byte_count_ -= index * sizeof(T);
    return slice;
  }

  T GetValue(uint64_t index) const {
    model::start_scalar_instruction(model::kScalarLoadCycles);
    return model::load_element<T>(
        (*this)[index].require_scalar_alignment().read_bytes(0, sizeof(T)));
  }

  void SetValue(uint64_t index, T value) {
    model::start_scalar_instruction(model::kScalarStoreCycles);
    model::store_element((*this)[index].require_scalar_alignment().write_bytes(0, sizeof(T)), 0,
                         value);
  }

  const uint8_t* read_bytes(uint64_t offset, uint64_t byte_count) const {
    model::read_global_memory(get_checked_address(offset, byte_count), byte_count);
    return data_ + offset;
  }

  uint8_t* write_bytes(uint64_t offset, uint64_t byte_count) const {
    model::write_global_memory(get_checked_address(offset, byte_count), byte_count);
    return data_ + offset;
  }

 private:
  const GlobalTensor& require_scalar_alignment() const {
    model::require_rule(reinterpret_cast<uintptr_t>(data_) % sizeof(T) == 0,
                        "GetValue, SetValue: the global address must be a multiple of {}, got {}",
                        sizeof(T), reinterpret_cast<uintptr_t>(data_));
    return *this;
  }

  uint8_t* get_checked_address(uint64_t offset, uint64_t byte_count) const {
    model::require_rule(
        offset + byte_count <= byte_count_,
        "GlobalTensor: offset + byte_count must be at most the size set by SetGlobalBuffer "
        "({}), got {} + {}",
        byte_count_, offset, byte_count);
    return data_ + offset;
  }

  uint8_t* data_ = nullptr;
  uint64_t byte_count_ = 0;
};

}  // namespace AscendC
