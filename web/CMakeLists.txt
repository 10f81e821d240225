# Builds anyattn.wasm for the package, and kit.wasm, which holds the conformance cases, for the page and the tests.
anyattn_require_headers(nlohmann_json nlohmann/json.hpp)

# Neither has Emscripten's JavaScript: src/wasm.ts loads them. Their memory ends where core/handles.hpp's handles begin.
function(anyattn_wasm_module target file)
  cmake_parse_arguments(PARSE_ARGV 2 the "" "" "SOURCES;EXPORTS")
  add_executable(${target} ${the_SOURCES})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${file} SUFFIX .wasm)
  list(TRANSFORM the_EXPORTS PREPEND _)
  list(JOIN the_EXPORTS , exports)
  target_link_options(${target} PRIVATE --no-entry -sSTANDALONE_WASM -sEXPORTED_FUNCTIONS=${exports}
    -sALLOW_MEMORY_GROWTH -sMAXIMUM_MEMORY=2GB -sINITIAL_HEAP=1MB -sSTACK_SIZE=1MB
    -O1) # A higher level would save 2%, and needs a later Binaryen than conda-forge's.
endfunction()

anyattn_wasm_module(anyattn_web anyattn SOURCES native/driver.cpp native/layouts.cpp EXPORTS
  malloc free anyattn_last_error anyattn_convert
  anyattn_device_open anyattn_device_close anyattn_buffer_allocate anyattn_buffer_free
  anyattn_run anyattn_append_kv anyattn_check_indices anyattn_check_slots
  anyattn_web_layouts anyattn_web_device_open anyattn_web_buffer_adopt)
target_include_directories(anyattn_web PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(anyattn_web PRIVATE -Wno-missing-field-initializers)
target_link_libraries(anyattn_web PRIVATE anyattn anyattn_fmt)

anyattn_wasm_module(anyattn_web_kit kit SOURCES native/kit.cpp EXPORTS kit_version kit_list_cases kit_open_case kit_judge)
target_link_libraries(anyattn_web_kit PRIVATE anyattn_testkit anyattn_dep::nlohmann_json)
