// geometric_decay_logits and populate_indices. A tile of columns is computed once, then copied to
// every row.
#include "csrc_ascendc/arguments/sampler_data.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/queues.h"
#include "csrc_ascendc/device/vector/vector_ops.h"

namespace serveops::ascend {

class ColumnGenerator {
 public:
  static constexpr int64_t kTileSize = 4096;

  __aicore__ inline explicit ColumnGenerator(int64_t max_columns)
      : lane_indices_(allocate_tensor(kTileSize)),
        column_(allocate_tensor<float>(kTileSize)),
        product_(allocate_tensor<float>(kTileSize)) {
    VectorOps(min_int64(max_columns, kTileSize)).fill_lane_indices(lane_indices_);
  }

  __aicore__ inline void write_indices(const Int32Tensor& out, int64_t first_column,
                                       int64_t column_count) {
    VectorOps(column_count).add_lanes(out, lane_indices_, static_cast<int32_t>(first_column));
  }

  // Zeros, the decay and the large values are nested prefixes, each written over the previous one.
  __aicore__ inline void write_logits(const GenerateRowsArgs& args, const Int32Tensor& out,
                                      int64_t first_column, int64_t column_count) {
    VectorOps(column_count).fill_lanes(out, 0);
    if (first_column == 0) write_decay(out, min_int64(column_count, 128));
    const int64_t large_count = min_int64(args.num_large - first_column, column_count);
    if (large_count <= 0) return;
    write_linear_logits(view_tensor_as<float>(out), first_column, large_count);
    VectorOps(large_count)
        .add_lanes(view_tensor_as<float>(out), view_tensor_as<float>(out), args.large_value);
  }

 private:
  // Writes 10 / 2^column to `out`, by decrementing the exponent of 10.
  __aicore__ inline void write_decay(const Int32Tensor& out, int64_t column_count) {
    constexpr int32_t kFloatTenBits = 0x41200000, kExponentOne = 1 << 23;
    VectorOps(column_count).multiply_lanes(out, lane_indices_, -kExponentOne);
    VectorOps(column_count).add_lanes(out, out, kFloatTenBits);
  }

  // Writes column / 10 to `out`, correctly rounded, which Div does not guarantee. The remainder of
  // the estimate q is exact when computed as column - 8 * q - 2 * q, and no quotient is near a
  // rounding tie.
  __aicore__ inline void write_linear_logits(const LocalTensor<float>& out, int64_t first_column,
                                             int64_t column_count) {
    const VectorOps ops(column_count);
    ops.cast_lanes(column_, lane_indices_);
    ops.add_lanes(column_, column_, static_cast<float>(first_column));
    ops.multiply_lanes(out, column_, 0.1f);
    ops.multiply_lanes(product_, out, 8.0f);
    ops.subtract_lanes(column_, column_, product_);
    ops.multiply_lanes(product_, out, 2.0f);
    ops.subtract_lanes(column_, column_, product_);
    ops.multiply_lanes(column_, column_, 0.1f);
    ops.add_lanes(out, out, column_);
  }

  Int32Tensor lane_indices_;
  LocalTensor<float> column_, product_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_generate_rows(GenerateRowsArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops;
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  const CorePartition partition = get_core_partition(args.grid);
  ColumnGenerator generator(partition.columns.get_size());
  OutputQueue output_queue(4 * ColumnGenerator::kTileSize);
  for (int64_t first_column = partition.columns.begin; first_column < partition.columns.end;
       first_column += ColumnGenerator::kTileSize) {
    const int64_t column_count =
        min_int64(ColumnGenerator::kTileSize, partition.columns.end - first_column);
    const Int32Tensor tile = output_queue.allocate_tile();
    if (args.writes_logits) {
      generator.write_logits(args, tile, first_column, column_count);
    } else {
      generator.write_indices(tile, first_column, column_count);
    }
    const Int32Tensor enqueued_tile = output_queue.enqueue_tile(tile);
    for (int64_t row = partition.rows.begin; row < partition.rows.end; ++row) {
      copy_to_global(slice_global_array(args.out, row * args.grid.column_count + first_column),
                     enqueued_tile, {4 * column_count});
    }
    output_queue.free_tile(enqueued_tile);
  }
}
