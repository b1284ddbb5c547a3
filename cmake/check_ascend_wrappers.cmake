# Fails if a kernel wrapper in WRAPPER_DIRECTORY takes a dump pointer. CANN 8.5 and 9.0 put that
# pointer before the kernel's arguments, so the kernel would read every argument 8 bytes late.
file(GLOB wrappers "${WRAPPER_DIRECTORY}/auto_gen_*.cpp")
foreach(wrapper IN LISTS wrappers)
  file(STRINGS "${wrapper}" dump_lines REGEX "dumpAddr")
  if(dump_lines)
    message(FATAL_ERROR "${wrapper} has a dumpAddr argument, which serveops' launch does not pass. "
                        "Remove printf, DumpTensor and assert from that kernel, or debug on CANN 9.1 or newer.")
  endif()
endforeach()
