// Global memory: its allocations, and the checks for races between cores.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "state.h"

namespace model {
namespace {

constexpr int kPoisonByte = 0xA5;

struct Allocation {
  uintptr_t end;
  int device;
};

// Never destroyed: torch frees tensors while the process exits.
auto& allocations = *new std::map<uintptr_t, Allocation>;

void require_allocated_range(uintptr_t begin, uint64_t byte_count) {
  auto next_allocation = allocations.upper_bound(begin);
  require_rule(next_allocation != allocations.begin(),
               "require_allocated_range: begin must be inside a global memory allocation, got {}",
               begin);
  const Allocation& allocation = std::prev(next_allocation)->second;
  require_rule(
      begin < allocation.end && byte_count <= allocation.end - begin,
      "require_allocated_range: begin + byte_count must be inside one allocation, got {} + {}",
      begin, byte_count);
  require_rule(allocation.device == current_launch.device,
               "require_allocated_range: begin must be on the stream's device {}, got device {}",
               current_launch.device, allocation.device);
}

auto find_write_ending_after(uintptr_t address) {
  auto write = current_launch.writes.upper_bound(address);
  if (write != current_launch.writes.begin() && std::prev(write)->second.end > address) --write;
  return write;
}

// A core may overwrite its input only after the copy that reads it has finished.
void require_input_copied(uintptr_t begin, uintptr_t end) {
  auto& copies = core.unfinished_copies_in;
  const uint32_t finished_copy_count = core.finished_clocks[core.pipe][kCopyIn];
  copies.erase(copies.begin(),
               std::find_if(copies.begin(), copies.end(), [&](const ReadRange& copy) {
                 return copy.issuer > finished_copy_count;
               }));
  for (const ReadRange& copy : copies) {
    if (copy.begin < end && begin < copy.end) throw_missing_sync(kCopyIn);
  }
}

}  // namespace

void* allocate_memory(size_t byte_count, int device) {
  void* address = std::aligned_alloc(512, (byte_count + 511) / 512 * 512);
  if (address == nullptr) return nullptr;
  // Bytes beyond the first 64 MiB are not written, so they use no physical memory.
  std::memset(address, kPoisonByte, std::min<size_t>(byte_count, 64 << 20));
  const auto begin = reinterpret_cast<uintptr_t>(address);
  const std::lock_guard lock(mutex);
  allocations[begin] = {begin + byte_count, device};
  return address;
}

void free_memory(void* address) {
  const std::lock_guard lock(mutex);
  allocations.erase(reinterpret_cast<uintptr_t>(address));
  std::free(address);
}

void read_global_memory(const void* address, uint64_t byte_count) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  require_allocated_range(begin, byte_count);
  // The scalar cache is not coherent with the copy engines.
  const auto write = find_write_ending_after(begin);
  require_rule(write == current_launch.writes.end() || write->first >= begin + byte_count,
               "read_global_memory: address must not have been written in this launch, got {}",
               begin);
  if (core.pipe == kCopyIn) {
    counters.bytes_copied_in += byte_count;
    core.unfinished_copies_in.push_back({begin, begin + byte_count, core.issued_counts[kCopyIn]});
  }
  // Merges adjacent reads. Interleaved loops over arrays would otherwise add an entry per element.
  auto& reads = current_launch.reads;
  for (size_t distance = 1; distance <= std::min<size_t>(reads.size(), 8); ++distance) {
    auto& [read_begin, read_end, reading_core] = reads[reads.size() - distance];
    if (reading_core == current_launch.block_index && read_begin <= begin && begin <= read_end) {
      read_end = std::max<uintptr_t>(read_end, begin + byte_count);
      return;
    }
  }
  reads.push_back({begin, begin + byte_count, current_launch.block_index});
}

void write_global_memory(void* address, uint64_t byte_count) {
  auto begin = reinterpret_cast<uintptr_t>(address);
  require_allocated_range(begin, byte_count);
  counters.bytes_written += byte_count;
  core.has_written = true;
  uintptr_t end = begin + byte_count;
  require_input_copied(begin, end);
  if (core.pipe == kScalar) {  // The scalar cache writes whole lines back.
    begin -= begin % kCacheLineBytes;
    end = begin + kCacheLineBytes;
  }
  const auto overlap = find_write_ending_after(begin);
  if (overlap != current_launch.writes.end() && overlap->first < end) {
    const WriteRange& earlier_write = overlap->second;
    const bool is_cached = earlier_write.pipe == kScalar || core.pipe == kScalar;
    require_rule(earlier_write.core == current_launch.block_index,
                 is_cached
                     ? "write_global_memory: address must not be in a cache line that another core "
                       "writes, got {}, which core {} wrote"
                     : "write_global_memory: address must not be written by another core, got {}, "
                       "which core {} wrote",
                 begin, earlier_write.core);
    // The hardware allows a second write after a barrier, but `bytes_written` would count it.
    require_rule(earlier_write.pipe == kScalar && core.pipe == kScalar,
                 "write_global_memory: address must be written at most once, except by SetValue, "
                 "got a second write to {}",
                 begin);
  }
  current_launch.writes[begin] = {end, current_launch.block_index, core.pipe};
}

// Cores are not synchronised with each other, so no core may write another core's input.
void require_inputs_unwritten() {
  for (const ReadRange& read : current_launch.reads) {
    for (auto write = find_write_ending_after(read.begin);
         write != current_launch.writes.end() && write->first < read.end; ++write) {
      require_rule(write->second.core == read.issuer,
                   "read_global_memory: address must not be written by another core, got {}, "
                   "which core {} reads and core {} writes",
                   std::max(read.begin, write->first), read.issuer, write->second.core);
    }
  }
}

}  // namespace model
