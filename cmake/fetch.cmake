# Installs one conda package, without its dependencies, into a folder of its own under the build folder.
option(ANYATTN_DOWNLOADS "Download the dependencies that are not installed" ON)
set(ANYATTN_CONDA_CHANNEL conda-forge CACHE STRING "The conda channel, or a mirror of it, that has the dependencies")

function(anyattn_run_installer what)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    message(FATAL_ERROR "Could not download ${what}. Install it yourself and name its folder in CMAKE_PREFIX_PATH.\n${log}")
  endif()
endfunction()

function(anyattn_install_with_rattler pin prefix root)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  if(NOT EXISTS ${root}/python/rattler)
    anyattn_run_installer("${pin}, for want of micromamba or py-rattler"
      ${Python_EXECUTABLE} -m pip install --quiet --target ${root}/python py-rattler==0.30.0)
  endif()
  anyattn_run_installer(${pin} ${CMAKE_COMMAND} -E env --modify PYTHONPATH=path_list_prepend:${root}/python
    ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/conda_install.py
    ${ANYATTN_CONDA_CHANNEL} ${pin} ${prefix} ${root}/cache)
endfunction()

# anyattn_fetch(<package>=<version> <variable that gets the folder>)
function(anyattn_fetch pin prefix_variable)
  set(root ${anyattn_BINARY_DIR}/deps)
  string(REPLACE = - folder ${pin})
  set(prefix ${root}/${folder})
  if(CMAKE_HOST_WIN32)
    set(${prefix_variable} ${prefix}/Library PARENT_SCOPE)
  else()
    set(${prefix_variable} ${prefix} PARENT_SCOPE)
  endif()
  if(EXISTS ${prefix}/.complete)
    return()
  endif()
  if(NOT ANYATTN_DOWNLOADS)
    message(FATAL_ERROR "${pin} is missing and ANYATTN_DOWNLOADS is off. Name its folder in CMAKE_PREFIX_PATH.")
  endif()

  message(STATUS "Downloading ${pin}")
  file(REMOVE_RECURSE ${prefix}) # An interrupted download may have left files here.
  find_program(ANYATTN_MICROMAMBA micromamba)
  if(ANYATTN_MICROMAMBA)
    anyattn_run_installer(${pin}
      ${ANYATTN_MICROMAMBA} create --yes --quiet --no-deps --root-prefix ${root}/cache --prefix ${prefix}
      --override-channels --channel ${ANYATTN_CONDA_CHANNEL} ${pin})
  else()
    anyattn_install_with_rattler(${pin} ${prefix} ${root})
  endif()
  file(TOUCH ${prefix}/.complete)
endfunction()
