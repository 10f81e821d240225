// The data of a case that checks append_kv.
#pragma once

#include "testkit/case.hpp"
#include "testkit/harness/buffer_layout.hpp"

namespace anyattn::testkit {

struct AppendImages {
  Images inputs;
  Images caches;  // bit for bit as they must end, having begun as the marker
};

AppendImages append_images(const Case& spec, const BufferLayout& layout);

}  // namespace anyattn::testkit
