#include <array>

#include "core/error.hpp"
#include "shader/families/family.hpp"
#include "shader/families/matrix.hpp"

namespace anyattn::shader {

std::span<const Family* const> families() {
  static constexpr std::array kRanked = {&kDecodeFamily, &kSubgroupMatrixFamily, &kGroupMatrixFamily, &kPortableFamily};
  return kRanked;
}

std::string objection_to_blocks(const core::Problem& problem, int block_q, int block_kv) {
  if (problem.block_q != 0 && problem.block_q != block_q) {
    return core::text("has no block_q of ", problem.block_q, "; it has ", block_q);
  }
  if (problem.block_kv != 0 && problem.block_kv != block_kv) {
    return core::text("has no block_kv of ", problem.block_kv, "; it has ", block_kv);
  }
  return "";
}

}  // namespace anyattn::shader
