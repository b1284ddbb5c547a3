# Adds the AscendC kernels to the library. CANN's own CMake compiles them, with bisheng.
set(ASCEND_HOME_PATH "$ENV{ASCEND_HOME_PATH}" CACHE PATH "The CANN toolkit")
set(SOC_VERSION "$ENV{SOC_VERSION}" CACHE STRING "The chip, such as ascend910b1")

set(ASCEND_CANN_PACKAGE_PATH "${ASCEND_HOME_PATH}")
set(RUN_MODE npu)
# CANN writes the device binary under this prefix.
set(CMAKE_INSTALL_PREFIX "${PROJECT_BINARY_DIR}")
# CANN would put these in front of bisheng, and its build does not work through ccache.
set(CMAKE_C_COMPILER_LAUNCHER "")
set(CMAKE_CXX_COMPILER_LAUNCHER "")
enable_language(C)

find_file(
  ascendc_cmake ascendc.cmake
  PATHS "${ASCEND_HOME_PATH}"
  PATH_SUFFIXES tools/tikcpp/ascendc_kernel_cmake compiler/tikcpp/ascendc_kernel_cmake
                ascendc_devkit/tikcpp/samples/cmake
  NO_DEFAULT_PATH)
if(NOT ascendc_cmake)
  message(FATAL_ERROR "ASCEND_HOME_PATH (${ASCEND_HOME_PATH}) has no ascendc.cmake. Install the CANN "
                      "toolkit, not only its runtime, and source its set_env.sh.")
endif()
include("${ascendc_cmake}")

file(GLOB kernel_sources "${PROJECT_SOURCE_DIR}/csrc_ascendc/kernels/*.cpp")
ascendc_fatbin_library(ascend_kernels ${kernel_sources})
ascendc_include_directories(ascend_kernels PRIVATE "${PROJECT_SOURCE_DIR}")
# Nothing prints, so a kernel needs no buffer for it.
ascendc_compile_definitions(ascend_kernels PRIVATE ASCENDC_DUMP=0)
# Everything is inlined, so a jump in a large kernel can exceed the range of a direct one.
ascendc_compile_options(ascend_kernels PRIVATE "SHELL:-mllvm -cce-aicore-jump-expand=true")

add_custom_target(
  ascend_wrapper_check VERBATIM
  COMMAND "${CMAKE_COMMAND}" "-DWRAPPER_DIRECTORY=${CMAKE_BINARY_DIR}/auto_gen/ascend_kernels" -P
          "${CMAKE_CURRENT_LIST_DIR}/check_ascend_wrappers.cmake")
add_dependencies(ascend_wrapper_check ascend_kernels_fatbin_obj)

# The launchers include no framework's headers. One of them embeds the device binary.
file(GLOB launcher_sources csrc_ascendc/runtime/*.cpp csrc_ascendc/launch/*.cpp)
add_library(ascend_launchers OBJECT ${launcher_sources})
add_dependencies(ascend_launchers ascend_wrapper_check)
list(TRANSFORM kernel_sources REPLACE ".*/(.*)\\.cpp" "\"serveops_\\1\"" OUTPUT_VARIABLE kernel_names)
list(JOIN kernel_names "," kernel_names)
set_property(
  SOURCE csrc_ascendc/runtime/kernel_binary.cpp
  PROPERTY COMPILE_DEFINITIONS SERVEOPS_KERNEL_NAMES=${kernel_names}
           SERVEOPS_KERNEL_BINARY="${CMAKE_INSTALL_PREFIX}/fatbin/ascend_kernels/ascend_kernels.o")
target_compile_options(ascend_launchers PRIVATE -O2 -Wall)
target_include_directories(ascend_launchers SYSTEM PUBLIC "${ASCEND_HOME_PATH}/include")
target_link_libraries(serveops PRIVATE ascend_launchers ascendcl)
target_link_directories(serveops PRIVATE "${ASCEND_HOME_PATH}/lib64")
