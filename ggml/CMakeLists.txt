# The plug-in links none of ggml, so one build serves every program that loads it.
add_library(anyattn_ggml MODULE attention.cpp backend.cpp device.cpp host.cpp masked_keys.cpp)
target_link_libraries(anyattn_ggml PRIVATE anyattn::anyattn ${CMAKE_DL_LIBS})
set_target_properties(anyattn_ggml PROPERTIES
  OUTPUT_NAME ggml-anyattn
  INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
