// Frameworks flush denormals to zero, and any program may change the rounding mode. An op's results
// must depend on neither.
#pragma once

#include <cstdint>

namespace serveops {

// Sets this thread to IEEE's default floating-point mode until the end of the scope.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : previous_mode_(read_mode()) {
    if (previous_mode_ & kModeBits) write_mode(previous_mode_ & ~kModeBits);
  }

  ~DefaultFloatMode() {
    if (previous_mode_ & kModeBits) write_mode(previous_mode_);
  }

  DefaultFloatMode(const DefaultFloatMode&) = delete;

 private:
  // <cfenv> is not used because it saves the x87 state too, which costs as much as a small op.
#ifdef __x86_64__
  static constexpr uint64_t kModeBits = 0xe040;  // MXCSR: flush to zero, rounding, denormal inputs.
  static uint64_t read_mode() { return __builtin_ia32_stmxcsr(); }
  static void write_mode(uint32_t mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#else
  static constexpr uint64_t kModeBits = 0x1c80000;  // FPCR: flush to zero, rounding, 16-bit flush.
  static uint64_t read_mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  const uint64_t previous_mode_;
};

}  // namespace serveops
