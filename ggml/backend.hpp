// A back end is what ggml's scheduler hands its parts of a graph to. A program opens one for each of its contexts.
#pragma once

#include "abi.hpp"

namespace anyattn::ggml {

inline constexpr const char* kName = "anyattn";

// Gives null if memory runs out.
void* open_backend(Device* device) noexcept;

// Gives the optional function of that name, such as the one that sets a back end's number of threads, or null.
void* find_extension(Registry* registry, const char* name) noexcept;

// ggml tells only a back end how many threads to use, but asks the device about nodes. This gives the last such count,
// or 0 before the first.
int latest_threads();

// Counts the open back ends that have no number of threads yet. llama.cpp gives one only as it computes a graph.
int unstarted_backends();

}  // namespace anyattn::ggml
