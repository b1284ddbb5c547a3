# A stub of CANN's file of this name, with the same inputs and functions. The kernels are built
# by the host compiler against the CPU model.
foreach(input RUN_MODE SOC_VERSION CMAKE_BUILD_TYPE ASCEND_CANN_PACKAGE_PATH ASCEND_PYTHON_EXECUTABLE)
  if(NOT ${input})
    message(FATAL_ERROR "${input} must be set before ascendc.cmake is included")
  endif()
endforeach()
if(NOT CMAKE_GENERATOR STREQUAL "Unix Makefiles" OR CMAKE_CXX_COMPILER_LAUNCHER)
  message(FATAL_ERROR
    "CMAKE_GENERATOR must be Unix Makefiles and CMAKE_CXX_COMPILER_LAUNCHER empty, "
    "got '${CMAKE_GENERATOR}' and '${CMAKE_CXX_COMPILER_LAUNCHER}'")
endif()
set(CMAKE_SKIP_RPATH TRUE)

# The device binary is a shared library, which the simulated runtime opens.
function(ascendc_fatbin_library target)
  set(entry_points "${CMAKE_BINARY_DIR}/auto_gen/${target}/auto_gen_entry_points.cpp")
  add_custom_command(
    OUTPUT "${entry_points}" DEPENDS ${ARGN} VERBATIM
    COMMAND "${ASCEND_PYTHON_EXECUTABLE}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/entry_points.py"
            "${entry_points}" ${ARGN})
  add_library(${target} MODULE ${ARGN} "${entry_points}")
  set_target_properties(${target} PROPERTIES
    PREFIX "" SUFFIX .o LIBRARY_OUTPUT_DIRECTORY "${CMAKE_INSTALL_PREFIX}/fatbin/${target}")
  target_compile_options(${target} PRIVATE -std=c++17 -O2 -ffp-contract=off -Wall -Wextra -Werror)
  target_include_directories(${target} PRIVATE "${ASCEND_CANN_PACKAGE_PATH}/model")
  target_link_directories(${target} PRIVATE "${ASCEND_CANN_PACKAGE_PATH}/lib64")
  target_link_libraries(${target} PRIVATE ascendc_model)
  # CANN configures subprojects during the build, which would pass CXX and CXXFLAGS to bisheng.
  add_custom_command(TARGET ${target} PRE_LINK COMMAND sh -c "! printenv CXX && ! printenv CXXFLAGS" VERBATIM)
  add_custom_target(${target}_fatbin_obj ALL)
  add_dependencies(${target}_fatbin_obj ${target})
endfunction()

# The options are for bisheng, so the host compiler does not get them.
function(ascendc_compile_options target scope)
  if("-mllvm" IN_LIST ARGN)
    message(FATAL_ERROR "-mllvm needs a SHELL: prefix, or CMake merges it with CANN's; got ${ARGN}")
  endif()
endfunction()

function(ascendc_include_directories target scope)
  target_include_directories(${target} ${scope} ${ARGN})
endfunction()

function(ascendc_compile_definitions target scope)
  target_compile_definitions(${target} ${scope} ${ARGN})
endfunction()
