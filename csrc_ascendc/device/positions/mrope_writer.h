// Computes the positions of a run of tokens with the vector unit, and writes this core's part.
#pragma once

#include "csrc_ascendc/arguments/positions.h"
#include "csrc_ascendc/device/memory/queues.h"
#include "csrc_ascendc/device/vector/vector_ops.h"
#include "csrc_common/ops/positions/omni_layout.h"

namespace serveops::ascend {

// The tokens before `end`, indexed from `origin`. If `width` > 0, they belong to a frame at `time`
// whose top left position is `cursor`. Otherwise `time` and `cursor` increase by `step` per token.
struct PositionSpan {
  int64_t origin, end;
  OmniPosition time, cursor;  // Only Qwen3-Omni uses their fractional parts.
  int32_t step;
  int64_t width;

  __aicore__ inline static PositionSpan make_linear_span(int64_t origin, int64_t end,
                                                         OmniPosition first_position,
                                                         int32_t step) {
    return {origin, end, first_position, first_position, step, 0};
  }

  __aicore__ inline static PositionSpan make_zero_span(int64_t end) {
    return make_linear_span(0, end, {0, 0}, 0);
  }
};

// Spans must be passed in order and without gaps: each is written from the end of the previous one.
// An Omni result is always planar, and may be float32.
template <bool kOmni>
class PositionWriter {
 public:
  __aicore__ inline PositionWriter(const MRopeArgs& args, const Range& core_range)
      : args_(args),
        unwritten_range_(core_range),
        words_per_position_(static_cast<int32_t>(args.out.item_bytes / 4)),
        layout_(args.token_stride == 1                            ? kPlanar
                : args.token_stride == 3 && args.axis_stride == 1 ? kInterleaved
                                                                  : kStrided),
        max_segment_size_(args.token_stride * args.out.item_bytes < kMaxCopyGap ? kTileSize : 1),
        patterns_(allocate_tensor(4 * kTileSize)),
        scratch_(allocate_tensor(kTileSize)),
        planes_(allocate_tensor(3 * kPlaneWords)),
        gather_offsets_(allocate_tensor(kTileSize * kBlockWords)),
        output_queue_(kTileSize * kBlockBytes) {
    VectorOps(kTileSize).fill_lanes(get_pattern(kZeros), 0);
    VectorOps(kTileSize).fill_lane_indices(get_pattern(kSteps));
    if (!is_planar()) compute_gather_order();
  }

  __aicore__ inline void write_span(const PositionSpan& span) {
    while (unwritten_range_.begin < min_int64(span.end, unwritten_range_.end)) {
      const Segment segment = prepare_segment(span);
      const Int32Tensor planes = is_planar() ? output_queue_.allocate_tile() : planes_;
      for (int32_t axis = 0; axis < 3; ++axis) {
        fill_plane(planes[axis * kPlaneWords], axis == 0 ? span.time : span.cursor, segment, axis);
      }
      store_planes(planes, segment.token_count);
      unwritten_range_.begin += segment.token_count;
    }
  }

  __aicore__ inline const Range& get_unwritten_range() const { return unwritten_range_; }

 private:
  static constexpr int32_t kTileSize = 512, kPlaneWords = 2 * kTileSize;

  enum Layout { kPlanar, kInterleaved, kStrided };
  enum Pattern : int32_t { kZeros, kSteps, kRows, kColumns };

  // On each axis, a token's position is the span's start, plus the offset, plus the token's lane of
  // the pattern, which is below kTileSize.
  struct Segment {
    int64_t token_count, offsets[3];
    Pattern patterns[3];
  };

  __aicore__ inline bool is_planar() const { return kOmni || layout_ == kPlanar; }
  __aicore__ inline Int32Tensor get_pattern(Pattern pattern) const {
    return patterns_[pattern * kTileSize];
  }

  __aicore__ inline Segment prepare_segment(const PositionSpan& span) {
    const int64_t token_count = min_int64(
        min_int64(span.end, unwritten_range_.end) - unwritten_range_.begin, max_segment_size_);
    const int64_t index = unwritten_range_.begin - span.origin, width = span.width;
    if (width == 0) {
      const int64_t offset = index * span.step;
      const Pattern increments = span.step != 0 ? kSteps : kZeros;
      return {token_count, {offset, offset, offset}, {increments, increments, increments}};
    }
    const int64_t row = index / width, column = index - row * width;
    if (width > kTileSize) {
      return {min_int64(token_count, width - column), {0, row, column}, {kZeros, kZeros, kSteps}};
    }
    // This multiply-shift division is exact, since (column + token_count) * width is at most
    // 2^kDivisionShift.
    constexpr int32_t kDivisionShift = 20;
    const VectorOps ops(token_count);
    const Int32Tensor row_indices = get_pattern(kRows), column_indices = get_pattern(kColumns);
    ops.add_lanes(column_indices, get_pattern(kSteps), static_cast<int32_t>(column));
    ops.multiply_lanes(row_indices, column_indices,
                       static_cast<int32_t>((1 << kDivisionShift) / width + 1));
    ops.shift_lanes_right(row_indices, row_indices, kDivisionShift);
    ops.multiply_lanes(scratch_, row_indices, static_cast<int32_t>(width));
    ops.subtract_lanes(column_indices, column_indices, scratch_);
    return {token_count, {0, row, 0}, {kZeros, kRows, kColumns}};
  }

  // Computes the offset in `planes_` of each output word. A strided copy has one block per token.
  __aicore__ inline void compute_gather_order() {
    const uint32_t word_bits = words_per_position_ - 1;
    const int32_t word_count =
        layout_ == kInterleaved ? 3 * kTileSize * words_per_position_ : kTileSize * kBlockWords;
    const Int32Tensor element_indices = get_pattern(kRows), token_indices = get_pattern(kColumns);
    const VectorOps ops(kTileSize);
    for (int32_t first_word = 0; first_word < word_count; first_word += kTileSize) {
      const Int32Tensor offsets = gather_offsets_[first_word];
      ops.add_lanes(offsets, get_pattern(kSteps), first_word);
      ops.shift_unsigned_right(element_indices, offsets, word_bits);
      ops.multiply_lanes(scratch_, element_indices, words_per_position_);
      if (layout_ == kInterleaved) {
        ops.multiply_lanes(token_indices, element_indices, 21846);  // 2^16 / 3, rounded up.
        ops.shift_lanes_right(token_indices, token_indices, 16);
      } else {
        ops.shift_lanes_right(token_indices, offsets, 3);
      }
      ops.subtract_lanes(offsets, offsets, scratch_);
      ops.multiply_lanes(scratch_, token_indices, words_per_position_);
      ops.add_lanes(offsets, offsets, scratch_);
      if (layout_ == kInterleaved) {
        ops.multiply_lanes(scratch_, token_indices, 3);
        ops.subtract_lanes(scratch_, element_indices, scratch_);
        ops.multiply_lanes(scratch_, scratch_, int32_t{kPlaneWords});
        ops.add_lanes(offsets, offsets, scratch_);
      }
      ops.multiply_lanes(offsets, offsets, 4);
    }
  }

  __aicore__ inline void fill_plane(const Int32Tensor& plane, const OmniPosition& start,
                                    const Segment& segment, int32_t axis) {
    const VectorOps ops(segment.token_count);
    const Int32Tensor increments = get_pattern(segment.patterns[axis]);
    const bool is_fractional = kOmni && args_.is_fractional;
    const int64_t base_position = (is_fractional ? 0 : start.as_int) + segment.offsets[axis];
    if (words_per_position_ == 2 && base_position >= kMaxInt32 - kTileSize) {
      // The vector unit has no 64-bit addition. Real prompts stay below kMaxInt32.
      sync_pipes<HardEvent::V_S>();
      for (uint32_t lane = 0; lane < segment.token_count; ++lane) {
        view_tensor_as<int64_t>(plane).SetValue(lane, base_position + increments.GetValue(lane));
      }
      return sync_pipes<HardEvent::S_V>();
    }
    ops.add_lanes(words_per_position_ == 2 || is_fractional ? scratch_ : plane, increments,
                  static_cast<int32_t>(base_position));
    if (is_fractional) {
      ops.cast_lanes(view_tensor_as<float>(plane), scratch_, AscendC::RoundMode::CAST_RINT);
      ops.add_lanes(view_tensor_as<float>(plane), view_tensor_as<float>(plane), start.as_float);
    } else if (words_per_position_ == 2) {
      ops.cast_lanes(view_tensor_as<int64_t>(plane), scratch_);
    }
  }

  __aicore__ inline GlobalBytes get_destination(int32_t axis) const {
    return slice_global_array(
        args_.out, axis * args_.axis_stride + unwritten_range_.begin * args_.token_stride);
  }

  __aicore__ inline void store_planes(const Int32Tensor& planes, int64_t token_count) {
    const int64_t item_bytes = args_.out.item_bytes;
    if (is_planar()) {
      const Int32Tensor enqueued_planes = output_queue_.enqueue_tile(planes);
      for (int32_t axis = 0; axis < 3; ++axis)
        copy_to_global(get_destination(axis), enqueued_planes[axis * kPlaneWords],
                       {token_count * item_bytes});
      return output_queue_.free_tile(enqueued_planes);
    }
    const bool is_interleaved = layout_ == kInterleaved;
    const int64_t gap_bytes = token_count > 1 ? (args_.token_stride - 1) * item_bytes : 0;
    const CopyShape shape = is_interleaved ? CopyShape{3 * token_count * item_bytes}
                                           : CopyShape{item_bytes, token_count, gap_bytes};
    for (int32_t axis = 0; axis < (is_interleaved ? 1 : 3); ++axis) {
      const Int32Tensor tile = output_queue_.allocate_tile();
      VectorOps(token_count * (is_interleaved ? 3 * words_per_position_ : kBlockWords))
          .gather_lanes(tile, planes[axis * kPlaneWords], gather_offsets_);
      output_queue_.store_tile(tile, get_destination(axis), shape);
    }
  }

  const MRopeArgs& args_;
  Range unwritten_range_;
  const int32_t words_per_position_;  // 32-bit words per position.
  const Layout layout_;
  const int64_t max_segment_size_;
  const Int32Tensor patterns_, scratch_, planes_, gather_offsets_;
  OutputQueue output_queue_;
};

}  // namespace serveops::ascend
