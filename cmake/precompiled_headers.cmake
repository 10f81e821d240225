# The preset mingw-quick includes this, since most of an unoptimised build goes to parsing the same headers.
function(anyattn_precompile_headers)
  foreach(target IN ITEMS anyattn_core anyattn_cpu anyattn_testkit anyattn_cli)
    target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <cmath> <functional> <map> <memory> <fmt/format.h>)
  endforeach()
  target_precompile_headers(anyattn_testkit PRIVATE <anyattn/anyattn.hpp> <fmt/ranges.h>)
  target_precompile_headers(anyattn_cli PRIVATE <anyattn/anyattn.hpp> <filesystem> <fmt/ranges.h> <nlohmann/json.hpp>)
  # These have options of their own, by CMake or by pragma, which the precompiled headers would not match.
  file(GLOB simd src/cpu/simd/*.cpp)
  set_source_files_properties(${simd} cli/bench/host_peaks.cpp cli/command_line.cpp testkit/encoding.cpp
    testkit/reference/matrix.cpp DIRECTORY src/cpu cli testkit PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endfunction()

cmake_language(DEFER CALL anyattn_precompile_headers)
