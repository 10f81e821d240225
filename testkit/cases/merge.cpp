// These cases merge results over parts of the keys.
#include <fmt/format.h>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {

void add_merge_cases(CaseList& list) {
  const Sizes sizes{.batch = 2, .heads = 3, .q_len = 37, .head_dim = 72};
  for (const int parts : {1, 2, 5, 40}) {
    list.add_in_each_dtype({.name = fmt::format("merge/parts-{}", parts), .sizes = sizes, .merge_parts = parts});
  }
  const auto add = [&](Case spec) {
    spec.merge_parts = 3;
    list.add_in_each_width(spec);
  };
  add({.name = "merge/bshd", .sizes = sizes, .options = {.layout = Layout::bshd}});
  add(varlen({.name = "merge/packed", .sizes = sizes}, {30, 7}, {}));
  add({.name = "merge/no-lse", .sizes = sizes, .lse = false});
  add({.name = "merge/f32-parts", .sizes = sizes, .f32_q = true});
  add({.name = "merge/f32-out", .sizes = sizes, .f32_out = true});
  add({.name = "merge/strided", .sizes = sizes, .storage = {.transposed = true, .padding = 1, .negative = kRows}});
  add({.name = "merge/unlike-strides",
       .sizes = sizes,
       .storage_of = {{"outs[1]", {.step = 2}}, {"lses[2]", {.step = 3}}}});
  add({.name = "merge/d1", .sizes = {1, 2, 300, 1, 1}});
  add({.name = "merge/d512", .sizes = {1, 2, 9, 1, 512}});
  add({.name = "merge/no-rows", .sizes = {1, 2, 0}});
}

}  // namespace anyattn::testkit
