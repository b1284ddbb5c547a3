# Adds the CPU kernels to the library.
file(GLOB_RECURSE cpu_sources "${PROJECT_SOURCE_DIR}/csrc_cpu/*.cpp")
add_library(cpu_kernels OBJECT ${cpu_sources})
# A fused multiply-add would round differently from the other backends.
target_compile_options(cpu_kernels PRIVATE -Wall -ffp-contract=off)
target_link_libraries(serveops PRIVATE cpu_kernels)
