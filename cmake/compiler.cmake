# Sets the language options and warnings for every target of this project.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${ANYATTN_WERROR})

# Names a list of GCC's options. clang-cl takes them with a prefix, and MSVC does without them.
function(anyattn_name_options variable)
  if(MSVC AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    list(TRANSFORM ARGN PREPEND /clang:)
  elseif(MSVC)
    set(ARGN)
  endif()
  set(${variable} "${ARGN}" PARENT_SCOPE)
endfunction()

anyattn_name_options(anyattn_unoptimised -O0)
anyattn_name_options(anyattn_lightly_optimised -O1)
anyattn_name_options(anyattn_optimised -O3)
anyattn_name_options(anyattn_fused -ffp-contract=fast)
anyattn_name_options(anyattn_unfused -ffp-contract=off) # This is MSVC's default from Visual Studio 2022 on.
anyattn_name_options(anyattn_without_traps -fno-trapping-math -fno-math-errno)
anyattn_name_options(anyattn_partial_initializers -Wno-missing-field-initializers)
anyattn_name_options(anyattn_long_strings -Wno-overlength-strings)

# A unity build instantiates the templates of fmt and JSON once for each batch of sources, whose file-local names must then
# differ. A source with options of its own stays apart. The readers of compile_commands.json need a command for each source.
function(anyattn_use_unity_build target)
  if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
  endif()
endfunction()

if(MSVC) # This holds for clang-cl too.
  add_compile_options(/W3 /utf-8 /bigobj)
  if(CMAKE_CXX_COMPILER_ID STREQUAL MSVC)
    # It would warn of each narrowing conversion, and of each attribute and pragma that is meant for other compilers.
    add_compile_options(/Zc:preprocessor /wd4068 /wd4244 /wd4267 /wd4305 /wd5030)
  endif()
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow>")
endif()

if(WIN32)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN _CRT_SECURE_NO_WARNINGS)
endif()
if(MINGW)
  add_link_options(-static) # The programs then need none of the compiler's DLLs.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # g++ spills AVX's vectors with aligned moves, but does not align the stack for them on Windows.
    add_compile_options(-Wa,-muse-unaligned-vector-move -Wa,-mbig-obj)
  endif()
endif()

if(EMSCRIPTEN)
  add_compile_options(-msimd128 -fwasm-exceptions)
  add_link_options(-fwasm-exceptions)
else()
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
endif()

# ccache is used when it is installed, unless a launcher is named or a parent project decides.
find_program(ANYATTN_CCACHE ccache)
foreach(language IN ITEMS C CXX CUDA)
  if(PROJECT_IS_TOP_LEVEL AND ANYATTN_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER
      AND NOT DEFINED ENV{CMAKE_${language}_COMPILER_LAUNCHER})
    set(CMAKE_${language}_COMPILER_LAUNCHER ${ANYATTN_CCACHE})
  endif()
endforeach()

# Under a parent project that names no build type, the kernels would not be optimised.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:${anyattn_optimised}>)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # g++ 12 wrongly warns of an overlap in "text" + std::string.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
endif()

# One folder holds the library and the programs, so that they find each other wherever it is copied.
if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
endif()
