// These ask the system for memory and for libraries, and to be told of a fork.
#pragma once

#include <cstddef>
#include <string>

namespace anyattn::os {

// Gives null if there is no memory.
void* allocate_aligned(size_t alignment, size_t bytes);
void free_aligned(void* memory);

// Has `handler` called in the child after every later fork, and tells whether it will be.
bool on_fork(void (*handler)());

// Gives the folder of anyattn's library with its last separator, or an empty string.
std::string own_folder();

struct Library {
  void* handle;
  std::string failure;  // It says why the handle is null.
};

// Takes a full path in UTF-8, or a name that the system searches for.
Library open_library(const std::string& file);

// Gives null if the library lacks the function.
void* find_function(void* library, const char* name);

}  // namespace anyattn::os
