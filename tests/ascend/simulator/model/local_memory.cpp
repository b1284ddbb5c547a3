// The Unified Buffer: its allocation, and the checks on each access.
#include <utility>

#include "state.h"

namespace model {
namespace {

constexpr size_t kMaxBuffers = 64;
constexpr int kMaxQueueBuffers = 8;

alignas(64) uint8_t unified_buffer[kUnifiedBufferBytes];

inline void require_instruction_finished(Pipe earlier_pipe, uint32_t instruction_number) {
  const bool is_same_instruction =
      earlier_pipe == core.pipe && instruction_number == core.issued_counts[earlier_pipe];
  if (instruction_number > core.finished_clocks[core.pipe][earlier_pipe] && !is_same_instruction)
    throw_missing_sync(earlier_pipe);
}

const Buffer& get_buffer(const Span& span) {
  require_rule(span.buffer >= 0,
               "get_buffer: span.buffer must refer to a buffer allocated by InitBuffer, got {}",
               span.buffer);
  const Buffer& buffer = core.buffers.at(span.buffer);
  require_rule(buffer.lease == span.lease,
               "get_buffer: span must not be used after EnQue or FreeTensor, got lease {} of {}",
               span.lease, buffer.lease);
  return buffer;
}

// Calls `visit_block(block, byte_mask)` for each 32-byte block of the access.
template <class Visit>
uint8_t* access_local_memory(const Span& span, uint64_t offset, uint64_t byte_count,
                             Visit visit_block) {
  const uint32_t base_address = get_buffer(span).address + span.offset;
  require_rule(
      offset <= span.bytes && byte_count <= span.bytes - offset,
      "access_local_memory: offset + byte_count must be at most span.bytes ({}), got {} + {}",
      span.bytes, offset, byte_count);
  const uint32_t end = base_address + offset + byte_count;
  for (uint32_t position = base_address + offset; position < end;) {
    if (position % kBlockBytes == 0) {
      for (; end - position >= kBlockBytes; position += kBlockBytes)
        visit_block(core.blocks[position / kBlockBytes], ~0u);
      if (position == end) break;
    }
    const uint32_t first_byte = position % kBlockBytes,
                   partial_byte_count = std::min(kBlockBytes - first_byte, end - position);
    visit_block(core.blocks[position / kBlockBytes],
                static_cast<uint32_t>(((1ull << partial_byte_count) - 1) << first_byte));
    position += partial_byte_count;
  }
  return unified_buffer + base_address + offset;
}

}  // namespace

void open_pipe() {
  require_rule(!std::exchange(core.has_pipe, true),
               "TPipe: at most one instance may exist at a time, got 2");
}

void close_pipe() { core.has_pipe = false; }

int add_buffer(uint32_t byte_count) {
  require_rule(byte_count > 0, "InitBuffer: bytes must be positive, got {}", byte_count);
  require_rule(core.buffers.size() < kMaxBuffers,
               "InitBuffer: the total buffer count must be at most 64, got {}",
               core.buffers.size() + 1);
  const uint64_t first_block = core.blocks.size(),
                 block_count = (uint64_t{byte_count} + 31) / kBlockBytes;
  require_rule((first_block + block_count) * kBlockBytes <= kUnifiedBufferBytes,
               "InitBuffer: total bytes must be at most kUnifiedBufferBytes ({}), got {}",
               kUnifiedBufferBytes, (first_block + block_count) * kBlockBytes);
  core.blocks.resize(first_block + block_count);
  core.buffers.push_back(
      {uint32_t(first_block * kBlockBytes), uint32_t(block_count * kBlockBytes), 0});
  return core.buffers.size() - 1;
}

void reserve_queue_buffers(int position, int buffer_count) {
  const int total_count = core.queue_buffer_counts[position] += buffer_count;
  require_rule(total_count <= kMaxQueueBuffers,
               "InitBuffer: total count must be at most 8 per queue position, got {}", total_count);
}

Span lease_buffer(int buffer) {
  return {buffer, core.buffers.at(buffer).lease, 0, core.buffers.at(buffer).bytes};
}

uint32_t get_address(const Span& span) { return get_buffer(span).address + span.offset; }

void end_lease(const Span& span) {
  get_buffer(span);
  ++core.buffers[span.buffer].lease;
}

void mark_span_uninitialised(const Span& span) {
  access_local_memory(span, 0, span.bytes, [](Block& block, uint32_t byte_mask) {
    block.initialised_mask &= ~byte_mask;
  });
}

const uint8_t* read_local_memory(const Span& span, uint64_t offset, uint64_t byte_count) {
  return access_local_memory(span, offset, byte_count, [&](Block& block, uint32_t byte_mask) {
    require_rule((block.initialised_mask & byte_mask) == byte_mask,
                 "read_local_memory: span must be initialised, got {} bytes at {} of buffer {}",
                 byte_count, span.offset + offset, span.buffer);
    require_instruction_finished(block.writer, block.write_instruction);
    block.read_instructions[core.pipe] = core.issued_counts[core.pipe];
  });
}

uint8_t* write_local_memory(const Span& span, uint64_t offset, uint64_t byte_count) {
  return access_local_memory(span, offset, byte_count, [](Block& block, uint32_t byte_mask) {
    require_instruction_finished(block.writer, block.write_instruction);
    for (int pipe = 0; pipe < kPipeCount; ++pipe)
      require_instruction_finished(Pipe(pipe), block.read_instructions[pipe]);
    block = {block.initialised_mask | byte_mask, core.pipe, core.issued_counts[core.pipe], {}};
  });
}

}  // namespace model
