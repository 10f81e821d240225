// A caller may capture calls in a CUDA graph of their own.
#pragma once

#include <cuda_runtime_api.h>

namespace anyattn::cuda {

bool is_captured(cudaStream_t stream);

// Tells whether a graph's edges can stand for programmatic dependent launch.
bool driver_has_typed_edges();

// Lets the kernel that was just captured begin once all blocks of the one before it have. Dependent launch alone waits
// for that kernel's signal, which other libraries' kernels give only by ending.
void begin_beside_earlier_kernel(cudaStream_t stream);

}  // namespace anyattn::cuda
