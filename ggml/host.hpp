// The host is the ggml of the program that loaded the plug-in.
#pragma once

#include "abi.hpp"

namespace anyattn::ggml {

// The runtimes of GNU, LLVM and Intel all export this as GOMP_parallel.
using OpenMpParallel = void (*)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);

class Host {
 public:
  // Throws the reason if ggml cannot be found, or is of a release whose layouts are not known.
  static const Host& get();

  [[nodiscard]] bool is_attention(const Tensor& tensor) const;
  // A view, or a tensor that no operation makes, needs no work.
  [[nodiscard]] bool needs_no_work(const Tensor& tensor) const;
  [[nodiscard]] bool is_to_be_computed(const Tensor& tensor) const;

  // Gives null unless ggml's CPU back end is loaded and runs on OpenMP.
  [[nodiscard]] OpenMpParallel openmp() const;

  const char* (*operation_name)(int32_t operation) = nullptr;
  const char* (*type_name)(Type type) = nullptr;
  int (*node_count)(Graph* graph) = nullptr;
  Tensor* (*node)(Graph* graph, int index) = nullptr;
  BufferType* (*cpu_buffer_type)() = nullptr;
  Buffer* (*wrap_host_memory)(void* memory, size_t bytes) = nullptr;
  bool (*is_host_memory)(BufferType* type) = nullptr;
  Device* (*device_of_type)(DeviceType type) = nullptr;
  void (*log)(LogLevel level, const char* format, ...) = nullptr;

  int32_t api_version = 0;

  // Each of these came between two releases, so the version does not tell.
  bool has_2d_copies = false;
  bool has_compute_flag = false;

 private:
  Host();
};

}  // namespace anyattn::ggml
