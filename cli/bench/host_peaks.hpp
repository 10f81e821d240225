// Measures the ceilings that the CPU's results are compared with.
#pragma once

namespace anyattn::cli {

// Times f32 multiply-adds on the widest vectors, on as many threads as the pool has.
double measure_host_flops();

// Times the reading of memory far larger than the caches, on as many threads.
double measure_host_bytes_per_second();

}  // namespace anyattn::cli
