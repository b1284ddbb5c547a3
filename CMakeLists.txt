# Builds one native library. serveops/builder/cmake.py supplies every variable below.
cmake_minimum_required(VERSION 3.25)
project(serveops LANGUAGES CXX)

set(SERVEOPS_LIBRARY "" CACHE STRING "torch_{cpu,cuda,npu}, paddle_{cpu,cuda} or kernels_{cpu,cuda}")
set(SERVEOPS_INCLUDE_DIRS "" CACHE STRING "The framework's header directories, and Python's")
set(SERVEOPS_LINK_LIBRARIES "" CACHE STRING "The framework's libraries")
set(SERVEOPS_DEFINITIONS "" CACHE STRING "Macros that the framework's headers need")
set(SERVEOPS_LIMITED_API "" CACHE STRING "Py_LIMITED_API, or empty for Python's full API")
set(SERVEOPS_KERNEL_LIBRARY "" CACHE FILEPATH "A built kernels_<device> to link, or empty to compile the kernels")

# project() has cached an empty build type by now, which would mean no optimisation.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The same kernels sit in several libraries of one process, so each keeps its own.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# The framework has loaded its libraries already, wherever it is installed by then.
set(CMAKE_SKIP_RPATH ON)
include_directories("${PROJECT_SOURCE_DIR}")

# The bindings include every op's contract.
file(GLOB_RECURSE contracts RELATIVE "${PROJECT_SOURCE_DIR}" csrc_common/ops/*.h)
list(TRANSFORM contracts REPLACE ".+" "#include \"\\0\"\n")
file(WRITE "${PROJECT_BINARY_DIR}/all_ops.h" "#pragma once\n" ${contracts})

add_library(serveops MODULE)
target_include_directories(serveops SYSTEM PRIVATE ${SERVEOPS_INCLUDE_DIRS})
target_include_directories(serveops PRIVATE "${PROJECT_BINARY_DIR}")
target_compile_definitions(serveops PRIVATE ${SERVEOPS_DEFINITIONS})
if(SERVEOPS_LIMITED_API)
  target_compile_definitions(serveops PRIVATE Py_LIMITED_API=${SERVEOPS_LIMITED_API})
endif()
# A binding only checks and launches, and -O3 would lengthen the first build for nothing.
target_compile_options(serveops PRIVATE -O2 -Wall)
target_link_libraries(serveops PRIVATE ${SERVEOPS_LINK_LIBRARIES})
target_link_options(serveops PRIVATE LINKER:--exclude-libs,ALL)

# Python's own symbols stay undefined in a binding, so those that it declares by hand are checked
# in a library that uses nothing else.
function(check_links source)
  add_library(link_check MODULE ${source})
  target_include_directories(link_check SYSTEM PRIVATE ${SERVEOPS_INCLUDE_DIRS})
  target_compile_definitions(link_check PRIVATE ${SERVEOPS_DEFINITIONS})
  target_link_libraries(link_check PRIVATE ${SERVEOPS_LINK_LIBRARIES})
  target_link_options(link_check PRIVATE LINKER:--no-undefined)
endfunction()

macro(add_kernels device)
  if(SERVEOPS_KERNEL_LIBRARY)
    target_link_libraries(serveops PRIVATE "${SERVEOPS_KERNEL_LIBRARY}")
  else()
    include(cmake/${device}.cmake)
  endif()
endmacro()

if(SERVEOPS_LIBRARY MATCHES "^kernels_(cpu|cuda)$")
  # The kernels without a binding, which the bindings of the prebuilt wheel share.
  add_compile_definitions(SERVEOPS_EXPORT_KERNELS)
  target_link_options(serveops PRIVATE LINKER:--no-undefined LINKER:-soname,libserveops_${SERVEOPS_LIBRARY}.so)
  include(cmake/${CMAKE_MATCH_1}.cmake)
elseif(SERVEOPS_LIBRARY STREQUAL "torch_cpu")
  check_links(csrc_torch/link_check.cpp)
  target_sources(serveops PRIVATE csrc_torch/cpu.cpp)
  add_kernels(cpu)
elseif(SERVEOPS_LIBRARY STREQUAL "torch_cuda")
  target_sources(serveops PRIVATE csrc_torch/cuda.cpp)
  add_kernels(cuda)
elseif(SERVEOPS_LIBRARY STREQUAL "torch_npu")
  target_sources(serveops PRIVATE csrc_torch/npu.cpp)
  include(cmake/ascend.cmake)
elseif(SERVEOPS_LIBRARY MATCHES "^paddle_(cpu|cuda)$")
  # Paddle registers an op once for all devices, so the CUDA library has the CPU kernels too.
  target_sources(serveops PRIVATE csrc_paddle/ops.cpp csrc_paddle/module.cpp csrc_paddle/eager_call.cpp
                                  csrc_paddle/layout.cpp csrc_paddle/dense.cpp)
  check_links(csrc_paddle/link_check.cpp)
  add_kernels(cpu)
  if(SERVEOPS_LIBRARY STREQUAL "paddle_cuda")
    target_compile_definitions(serveops PRIVATE PADDLE_WITH_CUDA SERVEOPS_WITH_GPU)
    add_kernels(cuda)
    # Paddle's headers include Thrust, which CUDA 13 keeps in a directory of its own.
    list(TRANSFORM CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES APPEND /cccl OUTPUT_VARIABLE thrust_dirs)
    target_include_directories(serveops SYSTEM PRIVATE ${thrust_dirs})
  endif()
else()
  message(FATAL_ERROR "Unknown SERVEOPS_LIBRARY '${SERVEOPS_LIBRARY}'; `serveops build` sets it")
endif()
