# This runs the Metal driver and the shipped MSL on Linux, in a second copy of the library with a mock of Metal under it.
# Tests whose names begin with DISABLED_ are slow, and left to .ci/full.
find_program(ANYATTN_CLANG clang++)
if(NOT TARGET anyattn_shader OR NOT CMAKE_SYSTEM MATCHES "^Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64
   OR CMAKE_CXX_FLAGS MATCHES sanitize) # The sanitizers cannot follow the mock from stack to stack.
  return()
endif()
if(ANYATTN_CLANG)
  anyattn_find_metal_cpp()
endif()
if(NOT TARGET anyattn_dep::metal_cpp)
  add_test(NAME metal COMMAND sh -c "echo Skipped for want of clang++ or metal-cpp; exit ${skipped_status}")
  # With clang++ and downloads, only a fault can be the cause.
  if(NOT ANYATTN_CLANG OR NOT ANYATTN_DOWNLOADS)
    anyattn_may_skip(metal)
  endif()
  return()
endif()

set(aliases ${CMAKE_CURRENT_BINARY_DIR}/include)
foreach(header CoreFoundation/CoreFoundation.h IOSurface/IOSurfaceRef.h TargetConditionals.h dispatch/dispatch.h mach/mach.h
               objc/message.h objc/runtime.h)
  file(CONFIGURE OUTPUT ${aliases}/${header} CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/apple/sdk.h\"\n")
endforeach()
foreach(header metal_atomic metal_math metal_simdgroup_matrix metal_texture)
  file(CONFIGURE OUTPUT ${aliases}/${header} CONTENT "#include <metal_stdlib>\n")
endforeach()

get_target_property(metal_cpp anyattn_dep::metal_cpp INTERFACE_INCLUDE_DIRECTORIES)
get_target_property(fmt anyattn_dep::fmt INTERFACE_INCLUDE_DIRECTORIES)
set(clang_flags -std=c++20 -fblocks -DMETALCPP_SYMBOL_VISIBILITY_HIDDEN -I${PROJECT_SOURCE_DIR}/include
  -I${PROJECT_SOURCE_DIR}/src -isystem${fmt} -isystem${metal_cpp} -isystem${aliases})
list(JOIN clang_flags "\n" lines)
file(CONFIGURE OUTPUT compile_flags.txt CONTENT "${lines}\n") # clang-tidy reads this.

# metal-cpp is written with blocks, which only clang has.
function(anyattn_compile_with_clang object source)
  cmake_path(ABSOLUTE_PATH source)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${ANYATTN_CLANG} ${clang_flags} -fPIC -fvisibility=hidden
      -ffunction-sections -fdata-sections
      -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${ANYATTN_WERROR}>:-Werror>
      -MD -MF ${object}.d -c ${source} -o ${CMAKE_CURRENT_BINARY_DIR}/${object})
endfunction()

set(driver)
foreach(name IN ITEMS metal_cpp adapters driver pipelines)
  anyattn_compile_with_clang(${name}.o ${PROJECT_SOURCE_DIR}/src/drivers/metal/${name}.cpp)
  list(APPEND driver ${name}.o)
endforeach()

# It has the library's own objects, but for the list of back ends, the interop entry points, and programs that lack MSL.
add_library(anyattn_on_mock SHARED
  mock/commands.cpp mock/compiler.cpp mock/device.cpp mock/objc.cpp mock/pipelines.cpp mock/pytorch.cpp mock/threads.cpp
  ${PROJECT_SOURCE_DIR}/src/api/backends.cpp ${PROJECT_SOURCE_DIR}/src/api/interop.cpp ${driver})
target_link_libraries(anyattn_on_mock PRIVATE anyattn_core anyattn_cpu anyattn_msl_programs ${CMAKE_DL_LIBS}
  "$<FILTER:$<TARGET_OBJECTS:anyattn>,EXCLUDE,/(backends|interop)\\.cpp\\.o$>"
  "$<FILTER:$<TARGET_OBJECTS:anyattn_shader>,EXCLUDE,/programs\\.cpp\\.o$>")
add_dependencies(anyattn_on_mock anyattn)
target_include_directories(anyattn_on_mock PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(anyattn_on_mock PRIVATE ANYATTN_WITH_METAL ANYATTN_MSL_COMPILER="${ANYATTN_CLANG}"
  ANYATTN_MSL_STAND_IN="${CMAKE_CURRENT_SOURCE_DIR}/msl" ANYATTN_MSL_CACHE="${CMAKE_CURRENT_BINARY_DIR}")
target_compile_options(anyattn_on_mock PRIVATE -O0)
set_source_files_properties(mock/threads.cpp PROPERTIES COMPILE_OPTIONS -O2)
set_target_properties(anyattn_on_mock PROPERTIES CXX_VISIBILITY_PRESET default)
target_link_options(anyattn_on_mock PRIVATE LINKER:--gc-sections LINKER:--no-undefined)

# The copy is linked first, so the test kit's calls go to it.
anyattn_test_program(metal metal_test.cpp LINK_FIRST anyattn_on_mock anyattn_msl_programs GTest::gmock)
target_include_directories(metal_test PRIVATE ${PROJECT_SOURCE_DIR}/src)
add_test(NAME metal COMMAND metal_test)

anyattn_compile_with_clang(example.o ${PROJECT_SOURCE_DIR}/examples/metal_engine.cpp)
add_executable(metal_engine_on_mock example.o)
set_target_properties(metal_engine_on_mock PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(metal_engine_on_mock PRIVATE anyattn_on_mock)
target_link_options(metal_engine_on_mock PRIVATE LINKER:--gc-sections)
add_test(NAME example.metal_engine_on_mock COMMAND metal_engine_on_mock)
set_tests_properties(example.metal_engine_on_mock PROPERTIES DEPENDS metal) # That test compiles its kernels.
