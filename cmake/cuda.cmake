# Adds the CUDA kernels to the library. They include no framework header.
# nvcc looks for its libraries in lib64, but NVIDIA's wheels install them in lib.
if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu[0-9]+)/bin/nvcc$")
  set(ENV{LIBRARY_PATH} "${CMAKE_MATCH_1}/lib:$ENV{LIBRARY_PATH}")
  target_link_options(serveops PRIVATE "-L${CMAKE_MATCH_1}/lib")
endif()
# FindCUDAToolkit is not used: it requires libcudart.so, which those wheels lack.
set_target_properties(serveops PROPERTIES CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
target_include_directories(serveops SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

file(GLOB_RECURSE cuda_sources "${PROJECT_SOURCE_DIR}/csrc_cuda/*.cu")
add_library(cuda_kernels OBJECT ${cuda_sources})
set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
target_compile_options(cuda_kernels PRIVATE --expt-relaxed-constexpr)
target_link_libraries(serveops PRIVATE cuda_kernels)
