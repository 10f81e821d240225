// These are the functions that XLA calls to run a pass. They run on its threads, without the GIL.
#pragma once

namespace anyattn::python::xla {

// Each returns the address of an XLA_FFI_Handler.
void* cpu_handler();
void* cuda_handler();

}  // namespace anyattn::python::xla
