#pragma once

#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

namespace anyattn::drivers {

// A Finder gives the address of a library's function.
using Finder = std::function<void*(const char* name)>;

// Takes the first of `files` that loads, from beside anyattn's own library or else from where the system looks. `what`
// names the library in the error. It is never unloaded, and the result throws for a function that it lacks.
Finder load_library(const std::vector<std::string>& files, const std::string& what);

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

}  // namespace anyattn::drivers
