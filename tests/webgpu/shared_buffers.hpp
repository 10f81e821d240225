// These checks give operands that share a buffer, which WebGPU allows within one dispatch only under strict rules.
#pragma once

#include <anyattn/anyattn.hpp>

namespace anyattn::webgpu_test {

// Each expects the same bits as from separate buffers, in f16 with this many queries and keys.
void expect_self_attention(const Device& device, int length);  // It runs forward(x, x, x).
// q, k and v interleave in one buffer and their gradients in another; and then all of them and out in a single one.
void expect_fused_operands(const Device& device, int length, Pass pass);

}  // namespace anyattn::webgpu_test
