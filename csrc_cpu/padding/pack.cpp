#include <algorithm>

#include "csrc_common/ops/padding/pack.h"
#include "csrc_cpu/runtime/bytes.h"
#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {
namespace {

Fault finish_rows(const Pack pack) {
  pack.write_boundary(0, 0);
  for (int64_t batch_index = 0, start = 0; batch_index < pack.batch_size; ++batch_index) {
    const int64_t end = start + pack.get_length(batch_index);
    if (const Fault fault = pack.finish_row(batch_index, start, end)) return fault;
    start = end;
  }
  return {};
}

// Writing kShortRow tokens costs less than a mispredicted loop over a shorter row. So a short row
// writes kShortRow tokens if `remaining_count` allows, and the following rows overwrite the excess.
constexpr int64_t kShortRow = 16;
constexpr int64_t kPrefetchedRows = 8;

template <class Bytes>
SERVEOPS_INLINE void copy_tokens(const Pack& pack, Bytes token_bytes, int64_t batch_index,
                                 int64_t token_index, int64_t out_index, int64_t token_count,
                                 int64_t remaining_count) {
  if (pack.row_map && batch_index + kPrefetchedRows < pack.batch_size) {
    __builtin_prefetch(pack.get_token_address(batch_index + kPrefetchedRows, 0));
  }
  char* out = pack.values + out_index * token_bytes;
  const char* source = pack.get_token_address(batch_index, token_index);
  const int64_t stride = pack.get_token_stride(batch_index);
  constexpr bool kIsFixedWidth = !std::is_integral_v<Bytes>;
  if (stride != token_bytes) {
    for (int64_t i = 0; i < token_count; ++i)
      memcpy(out + i * token_bytes, source + i * stride, token_bytes);
  } else if (kIsFixedWidth && token_count <= kShortRow && remaining_count >= kShortRow &&
             !pack.is_draft_row(batch_index) &&
             source - pack.source.data + kShortRow * token_bytes <= pack.source.extent) {
    memcpy(out, source, kShortRow * token_bytes);
  } else {
    memcpy(out, source, token_count * token_bytes);
  }
}

SERVEOPS_INLINE void fill_int32(int32_t* out, int32_t value, int64_t out_index, int64_t token_count,
                                int64_t remaining_count) {
  if (!out) return;
  if (token_count <= kShortRow && remaining_count >= kShortRow) {
    std::fill_n(out + out_index, kShortRow, value);
  } else {
    std::fill_n(out + out_index, token_count, value);
  }
}

// Writes packed tokens [begin, end) of rows that have passed finish_rows.
template <class Bytes>
void write_tokens(const Pack pack, Bytes token_bytes, int64_t begin, int64_t end) {
  for (int64_t batch_index = 0, start = 0; batch_index < pack.batch_size && begin < end;
       ++batch_index) {
    const int64_t row_end = start + pack.get_length(batch_index);
    const int64_t token_count = min_int64(row_end, end) - begin, remaining_count = end - begin;
    if (token_count > 0) {
      if (token_bytes > 0)
        copy_tokens(pack, token_bytes, batch_index, begin - start, begin, token_count,
                    remaining_count);
      fill_int32(pack.batch_ids, batch_index, begin, token_count, remaining_count);
      fill_int32(pack.padding_offsets, pack.compute_padding_offset(batch_index, start), begin,
                 token_count, remaining_count);
      begin += token_count;
    }
    start = row_end;
  }
  const int64_t tail_count = end - begin;
  fill_bytes(pack.values + begin * token_bytes, tail_count * token_bytes, pack.fill);
  fill_int32(pack.batch_ids, -1, begin, tail_count, tail_count);
  fill_int32(pack.padding_offsets, 0, begin, tail_count, tail_count);
}

}  // namespace

Fault launch_op(const PackParams& params, Threads threads) {
  for (int pack_index = 0; pack_index < params.pack_count; ++pack_index) {
    const Pack& pack = params.packs[pack_index];
    if (const Fault fault = finish_rows(pack)) return fault;
    const int64_t token_bytes = pack.source.bytes;
    parallel_for(threads, pack.get_token_count(), 2 * kGrainBytes / (token_bytes + 8),
                 [&](int64_t begin, int64_t end) {
                   dispatch_byte_width(token_bytes,
                                       [&](auto width) { write_tokens(pack, width, begin, end); });
                 });
  }
  return {};
}

}  // namespace serveops::cpu
