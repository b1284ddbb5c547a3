// One block's tile of an output that consists of rows, and the source address of each byte.
#pragma once

#include "csrc_common/ops/gather/row_move.h"
#include "csrc_cuda/runtime/kernel.cuh"

namespace serveops::cuda {

constexpr int64_t kNoInvalidRow = INT64_MAX;

// An output of `output_bytes`, split into tiles of at most 32 KiB regardless of row boundaries.
struct Tiling {
  int64_t output_bytes;
  Divider row_size;
  // `capped_row_bytes` is the row size, capped at the tile size: a tile overlaps at most two longer
  // rows. `multiplier` is ceil(2^31 / capped_row_bytes), for division by multiplication.
  uint32_t capped_row_bytes, multiplier;

  static Tiling create(const RowMove& move, int64_t tile_bytes) {
    const uint32_t capped_row_bytes = min_int64(move.source.bytes, tile_bytes);
    return {move.row_count * move.source.bytes, Divider::create(move.source.bytes),
            capped_row_bytes, static_cast<uint32_t>(ceil_div(int64_t{1} << 31, capped_row_bytes))};
  }
};

// `offset` is in bytes from the tile's start, and `row` is relative to the tile's first row.
template <int kTileBytes, int kMinRowBytes>
class RowTile {
 public:
  __device__ __forceinline__ RowTile(const Tiling& tiling, int64_t tile_start)
      : tiling_(tiling),
        tile_start_(tile_start),
        first_row_(tiling.row_size.compute_quotient(tile_start)) {
    const int64_t first_row_bytes = (first_row_ + 1) * tiling.row_size.divisor - tile_start;
    first_row_offset_ =
        tiling.capped_row_bytes - min_int64(first_row_bytes, tiling.capped_row_bytes);
    size_bytes_ = min_int64(tiling.output_bytes - tile_start, kTileBytes);
  }

  __device__ uint32_t get_size() const { return size_bytes_; }
  __device__ uint32_t get_row_count() const { return get_row(size_bytes_ - 1) + 1; }
  __device__ uint32_t get_row(uint32_t offset) const {
    return __umulhi(2 * (offset + first_row_offset_), tiling_.multiplier);
  }
  __device__ uint32_t get_row_end(uint32_t row) const {
    return (row + 1) * tiling_.capped_row_bytes - first_row_offset_;
  }

  // The source address of tile byte `offset` in `row` is get_origin(row) + offset. An origin of 0
  // selects the fill value.
  __device__ static uintptr_t& get_origin(uint32_t row) {
    __shared__ uintptr_t origins[kTileBytes / kMinRowBytes + 2];
    return origins[row];
  }

  // Locates each row once, and calls `visit_row(row, origin)`. A barrier must follow.
  template <class Params, class Visit>
  __device__ __forceinline__ void locate_rows(const Params& params, int64_t& invalid_row,
                                              Visit visit_row) const {
    constexpr int kBatchRows = kTileBytes / kMinRowBytes > kThreads ? 4 : 1;
    if (kBatchRows == 1 || get_row_count() <= kThreads)
      return locate_row_batches<1>(params, invalid_row, visit_row);
    locate_row_batches<kBatchRows>(params, invalid_row, visit_row);
  }

 private:
  template <int kBatchRows, class Params, class Visit>
  __device__ __forceinline__ void locate_row_batches(const Params& params, int64_t& invalid_row,
                                                     Visit visit_row) const {
    const uint32_t row_count = get_row_count();
#pragma unroll 1
    for (uint32_t first_row = threadIdx.x; first_row < row_count;
         first_row += kBatchRows * kThreads) {
      RowLocation locations[kBatchRows];
#pragma unroll
      for (int u = 0; u < kBatchRows; ++u) {
        locations[u] = params.locate_row(first_row_ + min(first_row + u * kThreads, row_count - 1));
      }
#pragma unroll
      for (int u = 0; u < kBatchRows; ++u) {
        const uint32_t row = first_row + u * kThreads;
        if (row >= row_count) break;
        const int64_t row_offset = (first_row_ + row) * tiling_.row_size.divisor - tile_start_;
        const uintptr_t source =
            reinterpret_cast<uintptr_t>(params.move.source.data) + locations[u].offset;
        visit_row(row, get_origin(row) = locations[u].offset >= 0 ? source - row_offset : 0);
        if (locations[u].is_invalid) invalid_row = min_int64(invalid_row, first_row_ + row);
      }
    }
  }

  const Tiling& tiling_;
  int64_t tile_start_, first_row_;
  uint32_t first_row_offset_, size_bytes_;
};

}  // namespace serveops::cuda
