// These turn a FLASH_ATTN_EXT node into a call of anyattn.
#pragma once

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>

#include "abi.hpp"

namespace anyattn::ggml {

// It is opened on first use, and never closed.
const anyattn::Device& processor();

// Throws the reason if anyattn cannot compute the node. The tensors need no memory yet.
void require_covered(const Tensor& node);

// Tells whether ggml would finish the node in less time than it takes to leave its graph and to enter it again.
bool is_too_brief(const Tensor& node, int threads);

// Tells whether the node is small enough to be from the trial graph by which llama.cpp settles `-fa auto`.
bool has_few_queries(const Tensor& node);

void attend(const Tensor& node, int threads, const Launch& launch);

}  // namespace anyattn::ggml
