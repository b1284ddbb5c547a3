// Vector instructions over the first `lane_count` elements of their operands.
//
// Each instruction is followed by a barrier, so that the next may use its result. CANN does not
// define integer overflow and compares int32 only for equality. So callers must not overflow, and
// they compare integers by clamping.
#pragma once

#include "csrc_ascendc/device/core/local_memory.h"

namespace serveops::ascend {

// The int32 lanes of one repeat of the vector unit.
constexpr int32_t kRepeatWords = 64;

class VectorOps {
 public:
  __aicore__ inline explicit VectorOps(int64_t lane_count)
      : lane_count_(static_cast<int32_t>(lane_count)) {}

#define SERVEOPS_LANEWISE(name, Instruction, Operand)                             \
  template <class T>                                                              \
  __aicore__ inline void name(const LocalTensor<T>& out, const LocalTensor<T>& a, \
                              const Operand& b) const {                           \
    AscendC::Instruction(out, a, b, lane_count_);                                 \
    AscendC::PipeBarrier<PIPE_V>();                                               \
  }
  SERVEOPS_LANEWISE(add_lanes, Add, LocalTensor<T>)
  SERVEOPS_LANEWISE(subtract_lanes, Sub, LocalTensor<T>)
  SERVEOPS_LANEWISE(multiply_lanes, Mul, LocalTensor<T>)
  SERVEOPS_LANEWISE(add_lanes, Adds, T)
  SERVEOPS_LANEWISE(multiply_lanes, Muls, T)
  SERVEOPS_LANEWISE(clamp_lanes_min, Maxs, T)
  SERVEOPS_LANEWISE(clamp_lanes_max, Mins, T)
  SERVEOPS_LANEWISE(shift_lanes_right, ShiftRight, T)  // Keeps the sign of a signed type.
#undef SERVEOPS_LANEWISE

  // The vendor gives no error bound for Exp and Ln, so no result may depend on their last bits.
  __aicore__ inline void compute_exp(const FloatTensor& out, const FloatTensor& a) const {
    AscendC::Exp(out, a, lane_count_);
    AscendC::PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void compute_ln(const FloatTensor& out, const FloatTensor& a) const {
    AscendC::Ln(out, a, lane_count_);
    AscendC::PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void copy_lanes(const Int32Tensor& out, const Int32Tensor& a) const {
    add_lanes(out, a, 0);
  }

  __aicore__ inline void clamp_lanes(const Int32Tensor& out, const Int32Tensor& a,
                                     int32_t min_value, int32_t max_value) const {
    clamp_lanes_min(out, a, min_value);
    clamp_lanes_max(out, out, max_value);
  }

  // Writes 1 where `a` is not 0, and otherwise 0.
  __aicore__ inline void flag_nonzero_lanes(const Int32Tensor& out, const Int32Tensor& a) const {
    clamp_lanes(out, a, -1, 1);
    multiply_lanes(out, out, out);
  }

  // Writes 1 where `a` is 0, and otherwise 0.
  __aicore__ inline void flag_zero_lanes(const Int32Tensor& out, const Int32Tensor& a) const {
    flag_nonzero_lanes(out, a);
    multiply_lanes(out, out, -1);
    add_lanes(out, out, 1);
  }

  // Shifts the lanes as unsigned values. A signed left shift would keep the sign bit.
  __aicore__ inline void shift_lanes_left(const Int32Tensor& out, const Int32Tensor& a,
                                          uint32_t bit_count) const {
    AscendC::ShiftLeft(view_tensor_as<uint32_t>(out), view_tensor_as<uint32_t>(a), bit_count,
                       lane_count_);
    AscendC::PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void shift_unsigned_right(const Int32Tensor& out, const Int32Tensor& a,
                                              uint32_t bit_count) const {
    shift_lanes_right(view_tensor_as<uint32_t>(out), view_tensor_as<uint32_t>(a), bit_count);
  }

  __aicore__ inline void keep_low_bits(const Int32Tensor& out, const Int32Tensor& a,
                                       uint32_t bit_count) const {
    shift_lanes_left(out, a, 32 - bit_count);
    shift_unsigned_right(out, out, 32 - bit_count);
  }

  // The bitwise instructions take only 16-bit lanes.
  template <class T>
  __aicore__ inline void compute_and(const LocalTensor<T>& out, const LocalTensor<T>& a,
                                     const LocalTensor<T>& b) const {
    AscendC::And(view_tensor_as<uint16_t>(out), view_tensor_as<uint16_t>(a),
                 view_tensor_as<uint16_t>(b), get_int16_count<T>());
    AscendC::PipeBarrier<PIPE_V>();
  }

  template <class T>
  __aicore__ inline void compute_or(const LocalTensor<T>& out, const LocalTensor<T>& a,
                                    const LocalTensor<T>& b) const {
    AscendC::Or(view_tensor_as<uint16_t>(out), view_tensor_as<uint16_t>(a),
                view_tensor_as<uint16_t>(b), get_int16_count<T>());
    AscendC::PipeBarrier<PIPE_V>();
  }

  // The vector unit has no XOR, but a ^ b is (a | b) - (a & b).
  __aicore__ inline void compute_xor(const Int32Tensor& out, const Int32Tensor& a,
                                     const Int32Tensor& b,
                                     const Int32Tensor& scratch_buffer) const {
    compute_and(scratch_buffer, a, b);
    compute_or(out, a, b);
    subtract_lanes(out, out, scratch_buffer);
  }

  __aicore__ inline void fill_lanes(const FloatTensor& out, float value) const {
    AscendC::Duplicate(out, value, lane_count_);
    AscendC::PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void fill_lanes(const Int32Tensor& out, int32_t value) const {
    AscendC::Duplicate(out, value, lane_count_);
    AscendC::PipeBarrier<PIPE_V>();
  }

  // Writes 0, 1, 2, ... CreateVecIndex starts with scalar stores and adds one repeat at a time, so
  // it is used only for the first repeat.
  __aicore__ inline void fill_lane_indices(const Int32Tensor& out) const {
    sync_pipes<HardEvent::V_S>();
    AscendC::CreateVecIndex(out, 0, static_cast<uint32_t>(min_int64(lane_count_, kRepeatWords)));
    AscendC::PipeBarrier<PIPE_V>();
    for (int32_t filled_count = kRepeatWords; filled_count < lane_count_; filled_count *= 2) {
      VectorOps(min_int64(filled_count, lane_count_ - filled_count))
          .add_lanes(out[filled_count], out, filled_count);
    }
  }

  template <class T, class U>
  __aicore__ inline void cast_lanes(const LocalTensor<T>& out, const LocalTensor<U>& a,
                                    AscendC::RoundMode mode = AscendC::RoundMode::CAST_NONE) const {
    AscendC::Cast(out, a, mode, static_cast<uint32_t>(lane_count_));
    AscendC::PipeBarrier<PIPE_V>();
  }

  template <class T>
  __aicore__ inline void gather_lanes(const LocalTensor<T>& out, const LocalTensor<T>& source,
                                      const Int32Tensor& byte_offsets) const {
    AscendC::Gather(out, source, view_tensor_as<uint32_t>(byte_offsets), 0,
                    static_cast<uint32_t>(lane_count_));
    AscendC::PipeBarrier<PIPE_V>();
  }

  // Splits int64 values into `low_words` and `high_words`.
  __aicore__ inline void split_words(const Int32Tensor& low_words, const Int32Tensor& high_words,
                                     const Int32Tensor& word_pairs) const {
    constexpr uint8_t kEvenLanePattern = 1, kOddLanePattern = 2;
    const AscendC::GatherMaskParams params{1, 1, 8, 0};
    uint64_t selected_count = 0;
    AscendC::GatherMask(low_words, word_pairs, kEvenLanePattern, true,
                        2 * static_cast<uint32_t>(lane_count_), params, selected_count);
    AscendC::GatherMask(high_words, word_pairs, kOddLanePattern, true,
                        2 * static_cast<uint32_t>(lane_count_), params, selected_count);
    AscendC::PipeBarrier<PIPE_V>();
  }

 private:
  template <class T>
  __aicore__ inline int32_t get_int16_count() const {
    return lane_count_ * static_cast<int32_t>(sizeof(T) / 2);
  }

  int32_t lane_count_;
};

// A comparison reads whole repeats, so the lanes after its `lane_count` must be initialised.
__aicore__ inline Int32Tensor allocate_zeroed_tensor(int64_t lane_count) {
  const Int32Tensor tensor = allocate_tensor(lane_count);
  VectorOps(lane_count).fill_lanes(tensor, 0);
  return tensor;
}

// One bit per lane, so that the scalar unit can test 64 lanes with one read.
class LaneFlags {
 public:
  __aicore__ inline explicit LaneFlags(int64_t max_lane_count)
      : bits_(allocate_tensor<uint64_t>(max_lane_count / 64)) {}

  __aicore__ inline void mark_equal_lanes(const Int32Tensor& values, int32_t value,
                                          int64_t lane_count) {
    sync_pipes<HardEvent::S_V>();
    AscendC::CompareScalar(view_tensor_as<uint8_t>(bits_), values, value, AscendC::CMPMODE::EQ,
                           static_cast<uint32_t>(round_up_to_multiple(lane_count, kRepeatWords)));
    AscendC::PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void intersect_flags(const LaneFlags& other, int64_t lane_count) {
    VectorOps(ceil_div(lane_count, 64)).compute_and(bits_, bits_, other.bits_);
  }

  // The reads below need a V_S event first.

  __aicore__ inline uint64_t read_word(int64_t index) const {
    return bits_.GetValue(static_cast<uint32_t>(index));
  }

  // Returns the first lane of [lane, end) that is not marked, or `end`.
  __aicore__ inline int64_t find_unmarked_lane(int64_t lane, int64_t end) const {
    for (; lane < end; lane = (lane | 63) + 1) {
      const uint64_t unmarked_bits = ~read_word(lane >> 6) >> (lane & 63);
      if (unmarked_bits != 0)
        return min_int64(lane + AscendC::ScalarGetSFFValue<1>(unmarked_bits), end);
    }
    return end;
  }

 private:
  LocalTensor<uint64_t> bits_;
};

}  // namespace serveops::ascend
