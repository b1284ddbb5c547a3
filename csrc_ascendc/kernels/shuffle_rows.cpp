// shuffle_rows: permutes a tile of column numbers, then gathers the values at them.
#include "csrc_ascendc/arguments/sampler_data.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/element_gather.h"
#include "csrc_ascendc/device/memory/queues.h"
#include "csrc_ascendc/device/memory/row_copier.h"
#include "csrc_ascendc/device/sampler_data/vector_permutation.h"

namespace serveops::ascend {

class VectorValueCopier {
 public:
  __aicore__ inline VectorValueCopier(const ShuffleRowsArgs& args,
                                      const Int32Tensor (&scratch_buffer)[3])
      : args_(args),
        gather_(args.out.item_bytes, scratch_buffer[0], scratch_buffer[1], scratch_buffer[2]) {}

  __aicore__ inline void copy_values(const Int32Tensor& indices, int64_t index_count, int64_t row,
                                     int64_t first_index) {
    gather_.gather_elements(
        indices, index_count,
        slice_global_array(args_.source.memory, row * args_.source.outer_stride),
        args_.grid.column_count, slice_global_array(args_.out, first_index));
  }

 private:
  const ShuffleRowsArgs& args_;
  ElementGather gather_;
};

// One copy per element, for rows that are strided or too long for ElementGather.
class ElementValueCopier {
 public:
  __aicore__ inline ElementValueCopier(const ShuffleRowsArgs& args, const Int32Tensor (&)[3])
      : source_(args.source),
        copier_({{args.out.element_count, args.out.item_bytes, 1, 1, 1}, args.out, 0, 0},
                {{0, args.out.element_count}, {0, args.out.item_bytes}}) {}

  __aicore__ inline void copy_values(const Int32Tensor& indices, int64_t index_count, int64_t row,
                                     int64_t first_index) {
    for (uint32_t i = 0; i < index_count; ++i) {
      copier_.copy_rows(first_index + i, 1, source_,
                        row * source_.outer_stride + indices.GetValue(i) * source_.stride);
    }
    copier_.flush_rows();
  }

 private:
  const GmRows source_;
  RowCopier copier_;
};

template <class ValueCopier>
__aicore__ inline void shuffle_partition(const ShuffleRowsArgs& args) {
  const Int32Tensor scratch_buffer[3] = {
      allocate_tensor(kGatherLanes), allocate_tensor(kGatherLanes), allocate_tensor(kGatherLanes)};
  const Permutation permutation{static_cast<uint32_t>(args.grid.column_count),
                                static_cast<uint32_t>(args.high_count), args.low_bits,
                                args.round_count};
  VectorPermutation vector_permutation(permutation, scratch_buffer[0], scratch_buffer[1],
                                       scratch_buffer[2]);
  ValueCopier value_copier(args, scratch_buffer);
  OutputQueue output_queue(4 * kGatherLanes);
  const int64_t seed = args.seed_tensor.address != 0 ? read_int(args.seed_tensor, 0) : args.seed;
  const int64_t tile_size = get_elements_per_gather(args.out.item_bytes);
  const CorePartition partition = get_core_partition(args.grid);
  for (int64_t row = partition.rows.begin; row < partition.rows.end; ++row) {
    const Philox key = permutation.make_key(seed, row);
    for (int64_t column = partition.columns.begin; column < partition.columns.end;
         column += tile_size) {
      const int64_t first_index = row * args.grid.column_count + column;
      const int64_t index_count = min_int64(tile_size, partition.columns.end - column);
      const Int32Tensor indices = vector_permutation.permute_columns(key, column, index_count);
      const Int32Tensor result = output_queue.allocate_tile();
      VectorOps(index_count).copy_lanes(result, indices);
      output_queue.store_tile(result, slice_global_array(args.indices, first_index),
                              {4 * index_count});
      value_copier.copy_values(indices, index_count, row, first_index);
    }
  }
}

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_shuffle_rows(ShuffleRowsArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  if (args.is_on_chip) {
    shuffle_partition<VectorValueCopier>(args);
  } else {
    shuffle_partition<ElementValueCopier>(args);
  }
}
