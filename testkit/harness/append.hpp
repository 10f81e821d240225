// Draws the data of a case that checks append_kv.
#pragma once

#include "testkit/case.hpp"
#include "testkit/harness/buffer_layout.hpp"

namespace anyattn::testkit {

struct AppendImages {
  Images inputs;
  Images caches;  // The caches begin as the marker, and must end as these, bit for bit.
};

AppendImages append_images(const Case& spec, const BufferLayout& layout);

}  // namespace anyattn::testkit
