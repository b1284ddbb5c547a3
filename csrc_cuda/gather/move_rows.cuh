// Kernels for ops that copy one source row, or the fill value, to each output row.
//
// Blocks tile the output as one flat array, so a single long row and a million short
// rows both occupy the whole GPU, and every store is coalesced.
#pragma once

#include "csrc_cuda/gather/row_tile.cuh"
#include "csrc_cuda/runtime/first_fault.cuh"

namespace serveops::cuda {

template <class Params>
__device__ __forceinline__ void report_invalid_row(const Params& params, int64_t invalid_row,
                                                   Fault* record) {
  FirstFault faults;
  if (invalid_row != kNoInvalidRow)
    faults.record_error(params.diagnose_row(invalid_row), invalid_row);
  faults.report_first_fault(record);
}

// Returns the bytes of the 16-byte `fill` pattern at byte `offset` of the output.
template <class Unit>
__device__ __forceinline__ Unit get_fill_unit(const Fill& fill, uint32_t offset) {
  if constexpr (sizeof(Unit) == 16) {
    return make_uint4(fill.low, fill.low >> 32, fill.high, fill.high >> 32);
  } else {
    return static_cast<Unit>((offset & 8 ? fill.high : fill.low) >> offset % 8 * 8);
  }
}

// Copies part of a tile whose row lengths and addresses are multiples of sizeof(Unit).
template <class Unit, int kUnrollCount, class Tile>
__device__ __forceinline__ void copy_units(const Tile& tile, uint32_t first_unit, const Fill& fill,
                                           char* out) {
  Unit values[kUnrollCount];
#pragma unroll
  for (int u = 0; u < kUnrollCount; ++u) {
    const uint32_t offset = (first_unit + u * kThreads) * sizeof(Unit);
    const uintptr_t origin = offset < tile.get_size() ? tile.get_origin(tile.get_row(offset)) : 0;
    values[u] = origin ? __ldg(reinterpret_cast<const Unit*>(origin + offset))
                       : get_fill_unit<Unit>(fill, offset);
  }
#pragma unroll
  for (int u = 0; u < kUnrollCount; ++u) {
    const uint32_t offset = (first_unit + u * kThreads) * sizeof(Unit);
    if (offset < tile.get_size()) *reinterpret_cast<Unit*>(out + offset) = values[u];
  }
}

template <class Params, class Unit, int kUnrollCount>
__global__ void __launch_bounds__(kThreads)
    move_aligned_rows(const Params params, const __grid_constant__ Tiling tiling, Fault* record) {
  constexpr int64_t kTileBytes = kThreads * kUnrollCount * sizeof(Unit);
  int64_t invalid_row = kNoInvalidRow;
  wait_for_previous_kernel();
#pragma unroll 1
  for (int64_t tile_start = blockIdx.x * kTileBytes; tile_start < tiling.output_bytes;
       tile_start += gridDim.x * kTileBytes) {
    if (tile_start != blockIdx.x * kTileBytes) __syncthreads();
    const RowTile<kTileBytes, sizeof(Unit)> tile(tiling, tile_start);
    tile.locate_rows(params, invalid_row, [](uint32_t, uintptr_t) {});
    __syncthreads();
    copy_units<Unit, kUnrollCount>(tile, threadIdx.x, params.move.fill,
                                   params.move.out + tile_start);
  }
  report_invalid_row(params, invalid_row, record);
}

// Copies rows of exactly one Unit, with one thread per row and no shared memory.
template <class Params, class Unit>
__global__ void __launch_bounds__(kThreads) move_single_units(const Params params, Fault* record) {
  const RowMove& move = params.move;
  int64_t invalid_row = kNoInvalidRow;
  wait_for_previous_kernel();
  for_each_tile<1>(move.row_count, [&](int64_t row) {
    if (row >= move.row_count) return;
    const RowLocation location = params.locate_row(row);
    reinterpret_cast<Unit*>(move.out)[row] =
        location.offset >= 0
            ? __ldg(reinterpret_cast<const Unit*>(move.source.data + location.offset))
            : get_fill_unit<Unit>(move.fill, 0);
    if (location.is_invalid) invalid_row = min_int64(invalid_row, row);
  });
  report_invalid_row(params, invalid_row, record);
}

// An unaligned 16-byte load, made of the aligned vectors that contain its bytes [begin, end).
class UnalignedVector {
 public:
  // An `origin` of 0 loads `fill`.
  __device__ __forceinline__ void load_vectors(uintptr_t origin, uint32_t offset, int begin,
                                               int end, const Fill& fill) {
    misalignment_ = origin % 16;
    const uint4* aligned_address = reinterpret_cast<const uint4*>(origin - misalignment_ + offset);
    low_vector_ = origin && misalignment_ + begin < 16 ? __ldg(aligned_address)
                                                       : get_fill_unit<uint4>(fill, 0);
    high_vector_ = misalignment_ + end > 16 ? __ldg(aligned_address + 1) : uint4{};
  }

  __device__ __forceinline__ uint4 get_bytes() const {
    const bool skips_two_words = misalignment_ & 8, skips_one_word = misalignment_ & 4;
    const uint32_t word0 = skips_two_words ? low_vector_.z : low_vector_.x,
                   word1 = skips_two_words ? low_vector_.w : low_vector_.y,
                   word2 = skips_two_words ? high_vector_.x : low_vector_.z;
    const uint32_t word3 = skips_two_words ? high_vector_.y : low_vector_.w,
                   word4 = skips_two_words ? high_vector_.z : high_vector_.x,
                   word5 = skips_two_words ? high_vector_.w : high_vector_.y;
    const uint32_t words[5] = {skips_one_word ? word1 : word0, skips_one_word ? word2 : word1,
                               skips_one_word ? word3 : word2, skips_one_word ? word4 : word3,
                               skips_one_word ? word5 : word4};
    const auto make_word = [&](int i) {
      return __funnelshift_r(words[i], words[i + 1], misalignment_ * 8);
    };
    return make_uint4(make_word(0), make_word(1), make_word(2), make_word(3));
  }

 private:
  uint4 low_vector_, high_vector_;
  int misalignment_;
};

// Returns the first `head_bytes` bytes of `head`, followed by the remaining bytes of `tail`.
__device__ __forceinline__ uint4 splice_vectors(const uint4& head, const uint4& tail,
                                                int head_bytes) {
  const auto make_word = [&](uint32_t head_word, uint32_t tail_word, int word_offset) {
    const uint32_t mask = __funnelshift_lc(~0u, 0, max(head_bytes - word_offset, 0) * 8);
    return (head_word & mask) | (tail_word & ~mask);
  };
  return make_uint4(make_word(head.x, tail.x, 0), make_word(head.y, tail.y, 4),
                    make_word(head.z, tail.z, 8), make_word(head.w, tail.w, 12));
}

// Stores the vectors that lie within one row, then the vectors that span two rows.
template <int kUnrollCount, class Tile>
__device__ __forceinline__ void copy_vectors(const Tile& tile, const Fill& fill, char* out) {
  UnalignedVector vectors[kUnrollCount];
  bool is_within_row[kUnrollCount];
#pragma unroll
  for (int u = 0; u < kUnrollCount; ++u) {
    const uint32_t offset = (threadIdx.x + u * kThreads) * 16, row = tile.get_row(offset);
    is_within_row[u] = offset + 16 <= min(tile.get_row_end(row), tile.get_size());
    vectors[u].load_vectors(is_within_row[u] ? tile.get_origin(row) : 0, offset, 0, 16, fill);
  }
#pragma unroll
  for (int u = 0; u < kUnrollCount; ++u) {
    if (is_within_row[u])
      reinterpret_cast<uint4*>(out)[threadIdx.x + u * kThreads] = vectors[u].get_bytes();
  }
#pragma unroll 1
  for (uint32_t row = threadIdx.x; tile.get_row_end(row) < tile.get_size(); row += kThreads) {
    const uint32_t head_bytes = tile.get_row_end(row) % 16,
                   offset = tile.get_row_end(row) - head_bytes;
    if (head_bytes == 0) continue;
    UnalignedVector head, tail;
    head.load_vectors(tile.get_origin(row), offset, 0, head_bytes, fill);
    tail.load_vectors(tile.get_origin(row + 1), offset, head_bytes, 16, fill);
    *reinterpret_cast<uint4*>(out + offset) =
        splice_vectors(head.get_bytes(), tail.get_bytes(), head_bytes);
  }
}

// Copies rows of 16 bytes or more at any alignment.
template <class Params, int kUnrollCount>
__global__ void __launch_bounds__(kThreads, 6)
    move_unaligned_rows(const Params params, const __grid_constant__ Tiling tiling, Fault* record) {
  constexpr int64_t kTileBytes = kThreads * kUnrollCount * 16;
  const RowMove& move = params.move;
  const uintptr_t source_begin = reinterpret_cast<uintptr_t>(move.source.data),
                  source_end = source_begin + move.source.extent;
  int64_t invalid_row = kNoInvalidRow;
  wait_for_previous_kernel();
#pragma unroll 1
  for (int64_t tile_start = blockIdx.x * kTileBytes; tile_start < tiling.output_bytes;
       tile_start += gridDim.x * kTileBytes) {
    if (tile_start != blockIdx.x * kTileBytes) __syncthreads();
    const RowTile<kTileBytes, 16> tile(tiling, tile_start);
    // At an unaligned end of the source or the output, a 16-byte access would be out of bounds.
    bool is_at_boundary = tile.get_size() % 16 != 0;
    tile.locate_rows(params, invalid_row, [&](uint32_t row, uintptr_t origin) {
      const uintptr_t first_address = origin + (row ? tile.get_row_end(row - 1) : 0);
      const uintptr_t last_address = origin + min(tile.get_row_end(row), tile.get_size()) - 1;
      is_at_boundary |= origin && (first_address - first_address % 16 < source_begin ||
                                   (last_address | 15) >= source_end);
    });
    if (!__syncthreads_or(is_at_boundary)) {
      copy_vectors<kUnrollCount>(tile, move.fill, move.out + tile_start);
      continue;
    }
#pragma unroll 1
    for (uint32_t offset = threadIdx.x; offset < tile.get_size(); offset += 16 * kThreads) {
      copy_units<uint8_t, 16>(tile, offset, move.fill, move.out + tile_start);
    }
  }
  report_invalid_row(params, invalid_row, record);
}

// Validates rows of 0 bytes.
template <class Params>
__global__ void __launch_bounds__(kThreads) check_rows(const Params params, Fault* record) {
  int64_t invalid_row = kNoInvalidRow;
  for_each_tile<1>(params.move.row_count, [&](int64_t row) {
    if (row < params.move.row_count && params.locate_row(row).is_invalid)
      invalid_row = min_int64(invalid_row, row);
  });
  report_invalid_row(params, invalid_row, record);
}

// Returns the widest access, up to 16 bytes, that every row of `source` allows.
inline int64_t get_widest_unit(const Rows& source) {
  const uint64_t alignment_bits = reinterpret_cast<uintptr_t>(source.data) | source.outer_stride |
                                  source.stride | source.bytes | 16;
  return alignment_bits & -alignment_bits;
}

template <class Params>
void move_rows(const Params& params, const LaunchContext& context) {
  const RowMove& move = params.move;
  const int64_t output_bytes = move.row_count * move.source.bytes,
                unit_bytes = get_widest_unit(move.source);
  if (move.row_count == 0) return;
  if (output_bytes == 0) {
    return enqueue_kernel(check_rows<Params>, get_block_count(move.row_count, kThreads), kThreads,
                          context, params, context.record);
  }
  const auto launch_tiled_kernel = [&](auto kernel, int64_t bytes_per_thread) {
    const int64_t tile_bytes = bytes_per_thread * kThreads;
    enqueue_kernel<Start::kEarly>(kernel, get_block_count(output_bytes, tile_bytes), kThreads,
                                  context, params, Tiling::create(move, tile_bytes),
                                  context.record);
  };
  const auto is_small_output = [&](int64_t access_bytes) {
    return output_bytes <= access_bytes * kResidentThreads / 4;
  };
  // Below 32 bytes per row most vectors would span two rows, so narrow units are faster.
  if (unit_bytes < 16 && move.source.bytes >= 32) {
    return is_small_output(16) ? launch_tiled_kernel(move_unaligned_rows<Params, 1>, 16)
                               : launch_tiled_kernel(move_unaligned_rows<Params, 2>, 32);
  }
  dispatch_unit_type(unit_bytes, [&](auto unit) {
    using Unit = decltype(unit);
    if (move.source.bytes == unit_bytes) {
      return enqueue_kernel<Start::kEarly>(move_single_units<Params, Unit>,
                                           get_block_count(move.row_count, kThreads), kThreads,
                                           context, params, context.record);
    }
    constexpr int kUnrollCount = sizeof(Unit) < 16 ? 8 : 4;
    is_small_output(unit_bytes)
        ? launch_tiled_kernel(move_aligned_rows<Params, Unit, 1>, unit_bytes)
        : launch_tiled_kernel(move_aligned_rows<Params, Unit, kUnrollCount>,
                              kUnrollCount * unit_bytes);
  });
}

}  // namespace serveops::cuda
