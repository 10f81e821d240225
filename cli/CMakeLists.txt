anyattn_require_headers(cli11 CLI/CLI.hpp)
anyattn_require_headers(nlohmann_json nlohmann/json.hpp)
find_package(Threads REQUIRED)

foreach(list workloads serving)
  set(list_file ${PROJECT_SOURCE_DIR}/benchmarks/${list}.json)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${list_file})
  file(READ ${list_file} workloads)
  file(CONFIGURE OUTPUT ${list}.json.inc CONTENT "R\"json(@workloads@)json\"" @ONLY)
endforeach()

add_executable(anyattn_cli
  command_line.cpp common_flags.cpp console.cpp main.cpp text.cpp
  bench_command.cpp check_command.cpp check_report.cpp devices_command.cpp run_command.cpp
  bench/accuracy.cpp bench/fixture.cpp bench/host_peaks.cpp bench/masking.cpp bench/precompile.cpp bench/report.cpp bench/timing.cpp
  bench/work.cpp bench/workloads.cpp
  report_command.cpp report/file.cpp
  files/disk.cpp files/header.cpp files/npy.cpp files/npz.cpp files/safetensors.cpp files/stored_tensor.cpp
  run/axes.cpp run/catalog.cpp run/decode.cpp run/destination.cpp run/inputs.cpp run/layers.cpp run/meaning.cpp
  run/names.cpp run/results.cpp run/sequences.cpp run/sources.cpp)
set_target_properties(anyattn_cli PROPERTIES OUTPUT_NAME anyattn PDB_NAME anyattn_cli) # The library has anyattn.pdb.
target_include_directories(anyattn_cli PRIVATE ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(anyattn_cli PRIVATE
  anyattn anyattn_fmt anyattn_testkit anyattn_dep::cli11 anyattn_dep::nlohmann_json Threads::Threads)
if(WIN32)
  set(system_sources files/zip_zlib.cpp os/files_windows.cpp os/system_windows.cpp os/terminal_windows.cpp)
  anyattn_link_zlib(anyattn_cli)
else()
  set(system_sources files/zip_miniz.cpp os/files_posix.cpp os/signal_cleanup.cpp os/system_posix.cpp os/terminal_posix.cpp)
  anyattn_link_miniz(anyattn_cli)
endif()
target_sources(anyattn_cli PRIVATE ${system_sources})

anyattn_use_unity_build(anyattn_cli)
# These stay apart, so that the system's macros reach no other source and every platform has the same batches.
set_source_files_properties(${system_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The command's time goes to the library and the reference, so optimising it further would only slow the build.
target_compile_options(anyattn_cli PRIVATE $<$<NOT:$<CONFIG:Debug>>:${anyattn_lightly_optimised}>)
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS "${anyattn_unoptimised}")
set_source_files_properties(bench/host_peaks.cpp PROPERTIES COMPILE_OPTIONS "${anyattn_optimised};${anyattn_fused}")
