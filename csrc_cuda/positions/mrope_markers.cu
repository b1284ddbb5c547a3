// A token is a placeholder if the last marker before it is a start marker and the token is no end
// marker.
#include "csrc_cuda/positions/mrope_tokens.cuh"
#include "csrc_cuda/runtime/first_fault.cuh"

namespace serveops::cuda {
namespace {

// Returns 2 * token + 3 for kVisionStartId, 2 * token + 2 for kVisionEndId, and otherwise 0, so
// that a max scan finds the last marker.
__device__ int64_t encode_marker(const MRopeParams& params, int64_t token) {
  const int64_t id = token < params.token_count ? params.tokens[token] : 0;
  return id == kVisionStartId ? 2 * token + 3 : id == kVisionEndId ? 2 * token + 2 : 0;
}

// Returns the last marker of all earlier threads, and sets `block_last_marker` to that of the
// block.
__device__ int64_t scan_markers(int64_t marker, int64_t& block_last_marker) {
  using BlockScan = cub::BlockScan<int64_t, kTileSize, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename BlockScan::TempStorage storage;
  int64_t previous_marker;
  BlockScan(storage).ExclusiveScan(
      marker, previous_marker, int64_t{0}, [](int64_t a, int64_t b) { return max_int64(a, b); },
      block_last_marker);
  __syncthreads();
  return previous_marker;
}

template <class GetMarker>
__device__ int64_t find_last_marker(int64_t begin, int64_t end, GetMarker get_marker) {
  int64_t thread_last_marker = 0, last_marker;
#pragma unroll 4
  for (int64_t i = begin + threadIdx.x; i < end; i += kTileSize)
    thread_last_marker = max_int64(thread_last_marker, get_marker(i));
  scan_markers(thread_last_marker, last_marker);
  return last_marker;
}

__global__ void __launch_bounds__(kTileSize)
    find_last_markers(const MRopeParams params, const ChunkLayout chunks, int64_t* last_markers) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int64_t begin = blockIdx.x * chunks.size;
  const int64_t last_marker = find_last_marker(
      begin, begin + chunks.size, [&](int64_t token) { return encode_marker(params, token); });
  if (threadIdx.x == 0) last_markers[blockIdx.x] = last_marker;
}

__global__ void __launch_bounds__(kTileSize)
    write_types(const MRopeParams params, const ChunkLayout chunks, const int64_t* last_markers,
                int32_t* token_types, Fault* record) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int64_t begin = blockIdx.x * chunks.size;
  int64_t carry =
      last_markers
          ? find_last_marker(0, blockIdx.x,
                             [&](int64_t chunk_index) { return last_markers[chunk_index]; })
          : find_last_marker(0, begin, [&](int64_t token) { return encode_marker(params, token); });
  FirstFault faults;
  for (int64_t start = begin; start < begin + chunks.size; start += kTileSize) {
    const int64_t token = start + threadIdx.x, marker = encode_marker(params, token);
    int64_t tile_last_marker;
    const bool is_inside_markers =
        max_int64(carry, scan_markers(marker, tile_last_marker)) % 2 == 1;
    const bool is_end_marker = marker > 0 && marker % 2 == 0;
    if (token < params.token_count)
      token_types[token] = is_inside_markers && !is_end_marker ? kImage : kText;
    if (token == params.token_count && is_inside_markers)
      faults.record_error(Fault::create(params.op, ErrorCode::kUnclosedVision, 0, token), 0);
    carry = max_int64(carry, tile_last_marker);
  }
  faults.report_first_fault(record);
}

}  // namespace

void mark_images(const MRopeParams& params, int32_t* token_types, int64_t* last_markers,
                 const LaunchContext& context) {
  const ChunkLayout chunks = make_token_chunks(params);
  if (last_markers)
    enqueue_kernel<Start::kEarly>(find_last_markers, chunks.count, kTileSize, context, params,
                                  chunks, last_markers);
  enqueue_kernel<Start::kEarly>(write_types, chunks.count, kTileSize, context, params, chunks,
                                last_markers, token_types, context.record);
}

}  // namespace serveops::cuda
