#include <array>

#include "shader/families/family.hpp"

namespace anyattn::shader {

std::span<const Family* const> families() {
  static constexpr std::array kRanked = {&kDecodeFamily, &kSubgroupMatrixFamily, &kGroupMatrixFamily, &kPortableFamily};
  return kRanked;
}

}  // namespace anyattn::shader
