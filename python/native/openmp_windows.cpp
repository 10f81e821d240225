// The OpenMP runtimes of Windows lack the entry point by which a team is borrowed, so runs there take the pool.
#include "openmp.hpp"

namespace anyattn::python {

void borrow_openmp(const std::optional<std::string>& /*library*/) {}

void lend_openmp_team(Launch& /*launch*/) {}

}  // namespace anyattn::python
