# Finds each dependency on the system, or else installs its pinned conda-forge package into the build folder.
include(${CMAKE_CURRENT_LIST_DIR}/fetch.cmake)

# anyattn_declare(<name> <conda-forge package>=<version> [<#if condition under which installed headers will do>])
function(anyattn_declare name pin)
  set_property(GLOBAL PROPERTY anyattn_${name}_pin ${pin})
  set_property(GLOBAL PROPERTY anyattn_${name}_condition "${ARGN}")
endfunction()

anyattn_declare(cli11 cli11=2.7.2 "CLI11_VERSION_MAJOR == 2 && CLI11_VERSION_MINOR >= 3")
anyattn_declare(dlpack dlpack=1.3 "DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3")
anyattn_declare(fmt fmt=12.2.0 "FMT_VERSION / 10000 == 12")
anyattn_declare(gtest gtest=1.15.2) # Later builds do not link with g++ 12.
anyattn_declare(hwy libhwy=1.4.0 "HWY_MAJOR == 1 && HWY_MINOR >= 4")
anyattn_declare(miniz miniz=3.1.1 "MZ_VER_MAJOR == 11 && MZ_VER_MINOR >= 3") # miniz 3.1 reports its version as 11.3.
anyattn_declare(nlohmann_json nlohmann_json=3.12.0
  "NLOHMANN_JSON_VERSION_MAJOR == 3 && NLOHMANN_JSON_VERSION_MINOR >= 11")
anyattn_declare(vulkan libvulkan-headers=1.4.341.0 "defined(VK_KHR_shader_bfloat16)")
anyattn_declare(webgpu webgpu-headers=0.0.0.2024.11.12.bac5208) # The wgpu-native below was built with this revision.
anyattn_declare(wgpu wgpu-native=27.0.4.0)
anyattn_declare(zlib zlib=1.3.2)

function(anyattn_fetch_declared name prefix_variable)
  get_property(pin GLOBAL PROPERTY anyattn_${name}_pin)
  anyattn_fetch(${pin} prefix)
  set(${prefix_variable} ${prefix} PARENT_SCOPE)
endfunction()

# Validates a folder for find_path, using the caller's `name` and `header`. It reads the version from the headers, since
# some of the CMake packages misstate their version and others bring libraries that we do not link.
function(anyattn_check_version result folder)
  get_property(condition GLOBAL PROPERTY anyattn_${name}_condition)
  set(probe ${anyattn_BINARY_DIR}/deps/probe_${name}.cpp)
  file(WRITE ${probe} "#include \"${folder}/${header}\"\n#if !(${condition})\n#error\n#endif\n")
  set(options -std=c++20 -E -isystem)
  if(MSVC)
    set(options /std:c++20 /utf-8 /E /I)
  endif()
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} ${options} ${folder} ${probe}
    RESULT_VARIABLE unsuitable OUTPUT_QUIET ERROR_QUIET)
  if(unsuitable)
    message(STATUS "Passing over the ${name} in ${folder}: anyattn needs ${condition}")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# anyattn_require_headers(<name> <header>) makes the target anyattn_dep::<name> for a header-only dependency.
function(anyattn_require_headers name header)
  if(TARGET anyattn_dep::${name})
    return()
  endif()
  find_path(anyattn_headers ${header} VALIDATOR anyattn_check_version NO_CACHE)
  if(NOT anyattn_headers)
    anyattn_fetch_declared(${name} prefix)
    set(anyattn_headers ${prefix}/include)
  endif()
  add_library(anyattn_dep::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(anyattn_dep::${name} INTERFACE ${anyattn_headers})
endfunction()

# Makes the static library anyattn_fmt. The packages have only a shared one, which users lack, and in its header-only
# form fmt would be compiled again for every source that formats a message.
function(anyattn_require_fmt)
  anyattn_require_headers(fmt fmt/format.h)
  file(CONFIGURE OUTPUT ${anyattn_BINARY_DIR}/deps/fmt.cpp CONTENT [[
#include <fmt/format-inl.h>
template char fmt::detail::decimal_point_impl(fmt::locale_ref);
template fmt::detail::thousands_sep_result<char> fmt::detail::thousands_sep_impl(fmt::locale_ref);
]])
  add_library(anyattn_fmt STATIC ${anyattn_BINARY_DIR}/deps/fmt.cpp)
  target_link_libraries(anyattn_fmt PUBLIC anyattn_dep::fmt)
endfunction()

# Makes GTest::gtest, GTest::gmock and their _main forms.
function(anyattn_require_gtest)
  find_package(GTest 1.12 CONFIG QUIET GLOBAL)
  if(NOT GTest_FOUND)
    anyattn_fetch_declared(gtest prefix)
    find_package(GTest CONFIG REQUIRED GLOBAL PATHS ${prefix} NO_DEFAULT_PATH)
  endif()
endfunction()

# Links a program with miniz. conda-forge has it only as a shared library, which users lack, so a copy goes with the
# program: beside it in the build, and into a folder of anyattn's own when installed, where it replaces no other version.
function(anyattn_link_miniz program)
  include(GNUInstallDirs)
  set(name miniz)
  set(header miniz/miniz.h)
  set(file libminiz.so.3)
  set(origin $ORIGIN)
  if(APPLE)
    set(file libminiz.3.dylib)
    set(origin @loader_path)
  endif()
  find_path(miniz_headers ${header} VALIDATOR anyattn_check_version NO_CACHE)
  if(miniz_headers)
    find_library(miniz_library ${file} HINTS ${miniz_headers}/../lib NO_CACHE)
  endif()
  if(NOT miniz_library)
    anyattn_fetch_declared(miniz prefix)
    set(miniz_headers ${prefix}/include)
    set(miniz_library ${prefix}/lib/${file})
  endif()

  get_target_property(folder ${program} RUNTIME_OUTPUT_DIRECTORY)
  if(NOT folder)
    get_target_property(folder ${program} BINARY_DIR)
  endif()
  set(copy ${folder}/${file})
  configure_file(${miniz_library} ${copy} COPYONLY)
  add_library(anyattn_dep::miniz SHARED IMPORTED GLOBAL)
  set_target_properties(anyattn_dep::miniz PROPERTIES IMPORTED_LOCATION ${copy} INTERFACE_INCLUDE_DIRECTORIES ${miniz_headers})
  target_link_libraries(${program} PRIVATE anyattn_dep::miniz)
  # The Python package in the build folder copies the files in this list.
  set_property(TARGET anyattn APPEND PROPERTY ANYATTN_COMPANIONS ${copy})

  install(PROGRAMS ${copy} DESTINATION ${CMAKE_INSTALL_LIBDIR}/anyattn-libraries COMPONENT runtime)
  file(RELATIVE_PATH bin_to_copy ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/anyattn-libraries)
  set_property(TARGET ${program} APPEND PROPERTY INSTALL_RPATH ${origin}/${bin_to_copy})
endfunction()

# Links a program for Windows with zlib's static library.
function(anyattn_link_zlib program)
  if(MINGW)
    target_link_libraries(${program} PRIVATE z) # The toolchain has it as a package of its own.
    return()
  endif()
  find_library(zlib_library zlibstatic NO_CACHE)
  if(NOT zlib_library)
    anyattn_fetch_declared(zlib prefix)
    set(zlib_library ${prefix}/lib/zlibstatic.lib)
  endif()
  cmake_path(GET zlib_library PARENT_PATH folder)
  target_include_directories(${program} SYSTEM PRIVATE ${folder}/../include)
  target_link_libraries(${program} PRIVATE ${zlib_library})
endfunction()
