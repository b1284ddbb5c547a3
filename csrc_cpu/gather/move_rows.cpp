// The ops that copy one source row, or the fill value, to each output row.
#include "csrc_common/ops/gather/batch_gather.h"
#include "csrc_common/ops/gather/gather_last_token.h"
#include "csrc_common/ops/gather/rebuild_padding.h"
#include "csrc_common/ops/padding/restore_padding.h"
#include "csrc_common/ops/vocab/vocab_parallel_embedding.h"
#include "csrc_cpu/runtime/bytes.h"
#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {
namespace {

constexpr int64_t kNarrowBatchRows = 256, kWideBatchRows = 32, kPrefetchedBytes = 256;

// Locates and prefetches kBatchRows rows before it copies them, so that their cache misses overlap.
// `fill_source` is the source pointer of a row that gets the fill value.
template <int64_t kBatchRows, class Params, class PrefetchRow, class CopyRow>
Fault move_row_batches(const Params params, const char* fill_source, PrefetchRow prefetch_row,
                       CopyRow copy_row, int64_t begin, int64_t end) {
  const RowMove& move = params.move;
  const int64_t row_bytes = move.source.bytes;
  for (int64_t first_row = begin; first_row < end; first_row += kBatchRows) {
    const int64_t row_count = min_int64(kBatchRows, end - first_row);
    const char* sources[kBatchRows];
    for (int64_t i = 0; i < row_count; ++i) {
      const RowLocation location = params.locate_row(first_row + i);
      if (location.is_invalid) return params.diagnose_row(first_row + i);
      sources[i] = location.offset == kNoRow ? fill_source : move.source.data + location.offset;
      prefetch_row(sources[i]);
    }
    for (int64_t i = 0; i < row_count; ++i)
      copy_row(move.out + (first_row + i) * row_bytes, sources[i]);
  }
  return {};
}

template <class Params>
Fault move_narrow_rows(const Params& params, int64_t begin, int64_t end) {
  const int64_t row_bytes = params.move.source.bytes;
  char fill_row[kNarrowBytes];
  fill_bytes(fill_row, row_bytes, params.move.fill);
  const auto prefetch_row = [](const char* source) { __builtin_prefetch(source); };
  return dispatch_narrow_copy(row_bytes, [&](auto copy_row) {
    return move_row_batches<kNarrowBatchRows>(params, fill_row, prefetch_row, copy_row, begin, end);
  });
}

template <class Params>
Fault move_wide_rows(const Params& params, int64_t begin, int64_t end) {
  const int64_t row_bytes = params.move.source.bytes;
  const auto prefetch_row = [row_bytes](const char* source) {
    for (int64_t byte_offset = 0; source && byte_offset < min_int64(row_bytes, kPrefetchedBytes);
         byte_offset += 64) {
      __builtin_prefetch(source + byte_offset);
    }
  };
  const auto copy_row = [row_bytes, fill = params.move.fill](char* out, const char* source) {
    if (!source) return fill_bytes(out, row_bytes, fill);
    if (row_bytes > 0) memcpy(out, source, row_bytes);
  };
  return move_row_batches<kWideBatchRows>(params, nullptr, prefetch_row, copy_row, begin, end);
}

// Splits each row into `segments_per_row` segments, so that several threads copy a long row.
template <class Params>
Fault move_row_segments(const Params& params, int64_t segments_per_row, int64_t begin,
                        int64_t end) {
  const RowMove& move = params.move;
  for (int64_t segment_index = begin; segment_index < end; ++segment_index) {
    const int64_t row = segment_index / segments_per_row,
                  byte_offset = segment_index % segments_per_row * kGrainBytes;
    const int64_t segment_bytes = min_int64(kGrainBytes, move.source.bytes - byte_offset);
    const RowLocation location = params.locate_row(row);
    if (location.is_invalid) return params.diagnose_row(row);
    char* out = move.out + row * move.source.bytes + byte_offset;
    if (location.offset == kNoRow) {
      fill_bytes(out, segment_bytes, move.fill);
    } else {
      memcpy(out, move.source.data + location.offset + byte_offset, segment_bytes);
    }
  }
  return {};
}

template <class Params>
Fault move_rows(const Params& params, Threads threads) {
  const int64_t row_count = params.move.row_count, row_bytes = params.move.source.bytes;
  if (row_bytes > kGrainBytes) {
    const int64_t segments_per_row = ceil_div(row_bytes, kGrainBytes);
    return parallel_for_with_fault(threads, row_count * segments_per_row, 1,
                                   [&](int64_t begin, int64_t end) {
                                     return move_row_segments(params, segments_per_row, begin, end);
                                   });
  }
  const int64_t grain_size = kGrainBytes / max_int64(row_bytes, 16);
  return parallel_for_with_fault(threads, row_count, grain_size, [&](int64_t begin, int64_t end) {
    if (row_bytes == 0 || row_bytes > kNarrowBytes) return move_wide_rows(params, begin, end);
    return move_narrow_rows(params, begin, end);
  });
}

}  // namespace

Fault launch_op(const BatchGatherParams& params, Threads threads) {
  return move_rows(params, threads);
}
Fault launch_op(const GatherLastTokenParams& params, Threads threads) {
  return move_rows(params, threads);
}
Fault launch_op(const RebuildPaddingParams& params, Threads threads) {
  return move_rows(params, threads);
}
Fault launch_op(const RestorePaddingParams& params, Threads threads) {
  return move_rows(params, threads);
}
Fault launch_op(const VocabEmbeddingParams& params, Threads threads) {
  return move_rows(params, threads);
}

}  // namespace serveops::cpu
