#pragma once

#include <sstream>
#include <string>

namespace anyattn::testkit {

// Joins strings and numbers.
template <class... Pieces>
std::string text(const Pieces&... pieces) {
  std::ostringstream stream;
  (stream << ... << pieces);
  return stream.str();
}

}  // namespace anyattn::testkit
