# scripts/web.py builds and runs the JavaScript tests. This target only shows clang-tidy the WebAssembly's own sources.
if(NOT TARGET anyattn_shader)
  return()
endif()

anyattn_require_headers(nlohmann_json nlohmann/json.hpp)
set(web ${PROJECT_SOURCE_DIR}/web/native)
add_library(web_sources OBJECT EXCLUDE_FROM_ALL
  ${web}/driver.cpp ${web}/kit.cpp ${web}/layouts.cpp ${PROJECT_SOURCE_DIR}/src/os/machine_wasm.cpp)
target_link_libraries(web_sources PRIVATE anyattn_drivers anyattn_testkit anyattn_dep::nlohmann_json)
