# This toolchain cross-compiles for Windows on x86-64, with Debian's g++-mingw-w64-x86-64-posix and libz-mingw-w64-dev.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
set(CMAKE_IGNORE_PREFIX_PATH / /usr /usr/local) # The headers there would bring the host's C library with them.
