// get_masked_input_and_mask, in integer vector arithmetic.
#include "csrc_ascendc/arguments/vocab.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/int_tiles.h"
#include "csrc_ascendc/device/memory/queues.h"
#include "csrc_ascendc/device/vector/wide_ints.h"

namespace serveops::ascend {

// Each masker writes a tile's local indices to `masked_ids`, and adds 1 to `shard_flags` for each
// id in the shard.

// For shards whose bounds and local indices fit 31 bits, as in every real vocabulary.
class NarrowMasker {
 public:
  static constexpr int64_t kTileSize = 2048;

  __aicore__ inline NarrowMasker()
      : ids_(kTileSize),
        clamped_(allocate_tensor(kTileSize)),
        local_indices_(allocate_tensor(kTileSize)) {}

  __aicore__ inline void mask_tile(const MaskedInputArgs& args, int64_t first_index,
                                   int64_t id_count, const Int32Tensor& masked_ids,
                                   const Int32Tensor& shard_flags) {
    const VectorOps ops(id_count);
    const Int32Tensor &ids = ids_.low, &in_range = ids_.high;
    ids_.load_int32_values(args.ids, first_index, id_count, clamped_);
    ops.clamp_lanes_min(ids, ids, -1);  // So that no difference overflows.
    ops.fill_lanes(local_indices_, 0);
    for (const IdRange& range : args.ranges) {
      if (range.size == 0) continue;
      ops.clamp_lanes(clamped_, ids, static_cast<int32_t>(range.start),
                      static_cast<int32_t>(range.start + range.size - 1));
      ops.subtract_lanes(in_range, ids, clamped_);
      ops.flag_zero_lanes(in_range, in_range);
      ops.add_lanes(shard_flags, shard_flags, in_range);
      ops.add_lanes(clamped_, clamped_, static_cast<int32_t>(range.offset - range.start));
      ops.multiply_lanes(clamped_, clamped_, in_range);
      ops.add_lanes(local_indices_, local_indices_, clamped_);
    }
    if (args.ids.item_bytes == 8) {
      ops.cast_lanes(view_tensor_as<int64_t>(masked_ids), local_indices_);
    } else {
      ops.copy_lanes(masked_ids, local_indices_);
    }
  }

 private:
  IntTiles ids_;
  Int32Tensor clamped_, local_indices_;
};

// For int64 ids and any shard.
class WideMasker {
 public:
  static constexpr int64_t kTileSize = WideInts::kTileSize;

  __aicore__ inline WideMasker() : words_(kTileSize) {}

  __aicore__ inline void mask_tile(const MaskedInputArgs& args, int64_t first_index,
                                   int64_t id_count, const Int32Tensor& masked_ids,
                                   const Int32Tensor& shard_flags) {
    const VectorOps ops(id_count);
    words_.load_words(args.ids, first_index, id_count);
    ids_.assign_words(words_.low, words_.high, id_count);
    for (const Int32Tensor& digit : local_indices_.digits) ops.fill_lanes(digit, 0);
    const Int32Tensor &in_range = words_.low, &is_before_end = words_.high;
    for (const IdRange& range : args.ranges) {
      shifted_.assign_sum(ids_, -range.start, id_count);
      shifted_.write_sign_mask(in_range, id_count);
      shifted_.assign_sum(ids_, -range.start - range.size, id_count);
      shifted_.write_sign_mask(is_before_end, id_count);
      ops.subtract_lanes(in_range, in_range, is_before_end);
      ops.add_lanes(shard_flags, shard_flags, in_range);
      shifted_.assign_sum(ids_, range.offset - range.start, id_count);
      for (int32_t k = 0; k < WideInts::kDigitCount; ++k) {
        ops.multiply_lanes(shifted_.digits[k], shifted_.digits[k], in_range);
        ops.add_lanes(local_indices_.digits[k], local_indices_.digits[k], shifted_.digits[k]);
      }
    }
    local_indices_.store_as_int64(masked_ids, id_count);
  }

 private:
  IntTiles words_;
  WideInts ids_, shifted_, local_indices_;
};

template <class Masker>
__aicore__ inline void mask_ids(const MaskedInputArgs& args) {
  constexpr int64_t kTileSize = Masker::kTileSize;
  Masker masker;
  OutputQueue id_queue(8 * kTileSize), mask_queue(kTileSize);
  const Int32Tensor shard_flags = allocate_tensor(kTileSize),
                    scratch_buffer = allocate_tensor(kTileSize);
  const Range core_range = get_core_partition(args.grid).columns;
  for (int64_t first_index = core_range.begin; first_index < core_range.end;
       first_index += kTileSize) {
    const int64_t id_count = min_int64(kTileSize, core_range.end - first_index);
    const VectorOps ops(id_count);
    const Int32Tensor masked_ids = id_queue.allocate_tile();
    ops.fill_lanes(shard_flags, 0);
    masker.mask_tile(args, first_index, id_count, masked_ids, shard_flags);
    id_queue.store_tile(masked_ids, slice_global_array(args.masked_ids, first_index),
                        {id_count * args.masked_ids.item_bytes});

    // The only cast from int32 to uint8 goes through float and half, which hold 0 and 1 exactly.
    const Int32Tensor mask = mask_queue.allocate_tile();
    ops.flag_zero_lanes(shard_flags, shard_flags);
    ops.cast_lanes(view_tensor_as<float>(scratch_buffer), shard_flags);
    ops.cast_lanes(view_tensor_as<half>(shard_flags), view_tensor_as<float>(scratch_buffer));
    ops.cast_lanes(view_tensor_as<uint8_t>(mask), view_tensor_as<half>(shard_flags));
    mask_queue.store_tile(mask, slice_global_array(args.mask, first_index), {id_count});
  }
}

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_masked_input(MaskedInputArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  if (args.is_wide) {
    mask_ids<WideMasker>(args);
  } else {
    mask_ids<NarrowMasker>(args);
  }
}
