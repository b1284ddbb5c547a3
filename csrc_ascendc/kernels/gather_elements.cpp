// batch_gather of many small elements from each row, by the vector unit.
#include "csrc_ascendc/arguments/gather.h"
#include "csrc_ascendc/device/core/fault_log.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/element_gather.h"
#include "csrc_ascendc/device/memory/int_tiles.h"

namespace serveops::ascend {

// Loads indices, replaces each out-of-range index with -1, and reports the first such index.
class CheckedIndices {
 public:
  __aicore__ inline CheckedIndices(const GatherElementsArgs& args,
                                   const Int32Tensor& scratch_buffer)
      : args_(args),
        tiles_(kGatherLanes),
        clamped_(scratch_buffer),
        valid_flags_(kGatherLanes),
        faults_(args.faults) {}

  __aicore__ inline Int32Tensor load_indices(int64_t first_index, int64_t index_count) {
    const VectorOps ops(index_count);
    const Int32Tensor &indices = tiles_.low, &is_valid = tiles_.high;
    tiles_.load_int32_values(args_.indices, first_index, index_count, clamped_);
    ops.clamp_lanes(clamped_, indices, -1, static_cast<int32_t>(args_.source_length - 1));
    ops.clamp_lanes(indices, indices, -2, static_cast<int32_t>(args_.source_length));
    ops.subtract_lanes(is_valid, indices, clamped_);
    ops.flag_zero_lanes(is_valid, is_valid);
    valid_flags_.mark_equal_lanes(is_valid, 1, index_count);
    sync_pipes<HardEvent::V_S>();
    const int64_t invalid_index = first_index + valid_flags_.find_unmarked_lane(0, index_count);
    if (invalid_index == first_index + index_count) return indices;

    faults_.report_error(ErrorCode::kIndex, invalid_index / args_.indices_per_batch,
                         read_int(args_.indices, invalid_index));
    ops.add_lanes(indices, indices, 1);
    ops.multiply_lanes(indices, indices, is_valid);
    ops.add_lanes(indices, indices, -1);
    return indices;
  }

 private:
  const GatherElementsArgs& args_;
  IntTiles tiles_;
  Int32Tensor clamped_;
  LaneFlags valid_flags_;
  FaultLog faults_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_gather_elements(GatherElementsArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops;
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  const Int32Tensor scratch_buffer = allocate_tensor(kGatherLanes);
  CheckedIndices indices(args, scratch_buffer);
  ElementGather gather(args.out.item_bytes, scratch_buffer, allocate_tensor(kGatherLanes),
                       allocate_tensor(kGatherLanes));
  const int64_t tile_size = get_elements_per_gather(args.out.item_bytes);
  const CorePartition partition = get_core_partition(args.grid);
  for (int64_t row = partition.rows.begin; row < partition.rows.end; ++row) {
    const GlobalBytes source =
        slice_global_array(args.source.memory, row * args.source.outer_stride);
    for (int64_t column = partition.columns.begin; column < partition.columns.end;
         column += tile_size) {
      const int64_t first_index = row * args.grid.column_count + column;
      const int64_t index_count = min_int64(tile_size, partition.columns.end - column);
      gather.gather_elements(indices.load_indices(first_index, index_count), index_count, source,
                             args.source_length, slice_global_array(args.out, first_index));
    }
  }
}
