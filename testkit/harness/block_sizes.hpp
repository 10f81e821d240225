#pragma once

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <vector>

namespace anyattn::testkit {

// Returns `options`, followed by variants that between them force each block_q and block_kv that its kernel offers for
// the problem. The sizes come from the kernel's refusal of one that it lacks; a refusal without them is an Error.
std::vector<Options> with_every_block_size(const Device& device, Pass pass, const Options& options,
                                           const Operands& operands);

}  // namespace anyattn::testkit
