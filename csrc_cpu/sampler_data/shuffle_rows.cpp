#include "csrc_common/ops/sampler_data/shuffle_rows.h"
#include "csrc_cpu/runtime/bytes.h"
#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {
namespace {

constexpr int kSegmentSize = 64;

SERVEOPS_VECTORISED void permute_segment(const Permutation permutation, const Philox key,
                                         uint32_t first_column, int column_count,
                                         int32_t* indices) {
  uint32_t values[kSegmentSize];
  for (int i = 0; i < kSegmentSize; ++i) values[i] = first_column + i;
  permutation.encrypt_values(values, key);
  for (int i = 0; i < column_count; ++i) indices[i] = permutation.walk_cycle(values[i], key);
}

template <class Bytes>
void shuffle_segments(const ShuffleRowsParams params, Bytes item_bytes, int64_t begin,
                      int64_t end) {
  const int64_t row_length = params.permutation.size,
                segments_per_row = ceil_div(row_length, kSegmentSize);
  for (int64_t row = begin / segments_per_row; row * segments_per_row < end; ++row) {
    const Philox key = params.make_row_key(row);
    const int64_t begin_column = max_int64(begin - row * segments_per_row, 0) * kSegmentSize;
    const int64_t end_column = min_int64((end - row * segments_per_row) * kSegmentSize, row_length);
    int32_t* indices = params.indices + row * row_length;
    for (int64_t column = begin_column; column < end_column; column += kSegmentSize) {
      permute_segment(params.permutation, key, column, min_int64(kSegmentSize, end_column - column),
                      indices + column);
    }
    for (int64_t column = begin_column; column < end_column; ++column) {
      memcpy(params.out + (row * row_length + column) * item_bytes,
             params.source.data + params.source.get_offset(row, indices[column]), item_bytes);
    }
  }
}

}  // namespace

Fault launch_op(const ShuffleRowsParams& params, Threads threads) {
  const int64_t segment_count = params.row_count * ceil_div(params.permutation.size, kSegmentSize);
  parallel_for(threads, segment_count, 64, [&](int64_t begin, int64_t end) {
    dispatch_byte_width(params.source.bytes,
                        [&](auto width) { shuffle_segments(params, width, begin, end); });
  });
  return {};
}

}  // namespace serveops::cpu
