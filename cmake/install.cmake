# The component `runtime` is the library, ggml's plug-in and the command; `development` is what other programs build against.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/anyattn)
set(link)
if(SKBUILD)
  set(package_folder anyattn/cmake)
  set(link NAMELINK_SKIP) # A wheel would turn the link without a version into a second copy.
endif()

install(TARGETS anyattn EXPORT anyattn
  LIBRARY COMPONENT runtime ${link}
  RUNTIME COMPONENT runtime
  ARCHIVE COMPONENT development
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(TARGET anyattn_ggml)
  install(TARGETS anyattn_ggml LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT runtime)
endif()

if(TARGET anyattn_cli)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET anyattn_cli APPEND PROPERTY INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${bin_to_lib})
  install(TARGETS anyattn_cli RUNTIME COMPONENT runtime)
endif()

install(DIRECTORY include/anyattn TYPE INCLUDE COMPONENT development)

install(EXPORT anyattn NAMESPACE anyattn:: FILE anyattnConfig.cmake DESTINATION ${package_folder} COMPONENT development)
write_basic_package_version_file(anyattnConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/anyattnConfigVersion.cmake DESTINATION ${package_folder} COMPONENT development)

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT anyattn.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@lib_to_include@

Name: anyattn
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lanyattn
]])
if(NOT SKBUILD)
  install(FILES ${PROJECT_BINARY_DIR}/anyattn.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/licences.cmake)
