// Runs on the CPU may borrow the OpenMP threads of another library.
#pragma once

#include <anyattn/options.hpp>
#include <optional>
#include <string>

namespace anyattn::python {

// Later runs take the threads of the OpenMP that this loaded library uses. Without a library, or if it has no OpenMP,
// they take the pool. So do those of a forked child, where OpenMP would wait for the parent's threads for ever.
void borrow_openmp(const std::optional<std::string>& library);

void lend_openmp_team(Launch& launch);

}  // namespace anyattn::python
