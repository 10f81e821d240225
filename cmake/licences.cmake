# Installs the licences of what the binaries contain. Those of dependencies that were already on the machine are its own
# packages' concern.
set(licences ${CMAKE_INSTALL_LIBDIR}/anyattn-licenses)

# Conda leaves a package's licences in its cache.
file(GLOB records ${PROJECT_BINARY_DIR}/deps/*/conda-meta/*.json)
foreach(record IN LISTS records)
  file(READ ${record} record)
  string(JSON name GET "${record}" name)
  string(JSON package ERROR_VARIABLE absent GET "${record}" extracted_package_dir)
  if(NOT name STREQUAL gtest AND EXISTS ${package}/info/licenses)
    install(DIRECTORY ${package}/info/licenses/ DESTINATION ${licences}/${name} COMPONENT runtime)
  endif()
endforeach()

# anyattn_install_licence(<target> <name> <glob>...) installs the files, if the target exists.
function(anyattn_install_licence target name)
  file(GLOB files ${ARGN})
  if(TARGET ${target} AND files)
    install(FILES ${files} DESTINATION ${licences}/${name} COMPONENT runtime)
  endif()
endfunction()

get_filename_component(nvcc_folder "${CMAKE_CUDA_COMPILER}" DIRECTORY)
anyattn_install_licence(anyattn_cuda cuda-runtime ${nvcc_folder}/../EULA.txt)
anyattn_install_licence(anyattn_native nanobind ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/*)
anyattn_install_licence(anyattn_dep::xla xla ${PROJECT_BINARY_DIR}/deps/jaxlib-*/jaxlib-*.dist-info/licenses/*)
if(APPLE)
  anyattn_install_licence(anyattn_dep::metal_cpp metal-cpp ${PROJECT_BINARY_DIR}/deps/mlx-metal-*/mlx/include/metal_cpp/LICENSE*)
endif()
if(CMAKE_SHARED_LINKER_FLAGS MATCHES static-libstdc)
  cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH compilers)
  anyattn_install_licence(anyattn libstdc++ ${compilers}/../share/licenses/*/RUNTIME.LIBRARY.EXCEPTION)
endif()
