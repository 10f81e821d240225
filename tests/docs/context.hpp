// Defines what the manual's C++ fragments take for granted. Each becomes the body of Context::run.
#pragma once

#include <anyattn/anyattn.hpp>
#include <vector>

#include "testkit/cases/list.hpp"

using namespace anyattn;

struct Context {
  void run();

  int64_t batch = 2, heads = 8, length = 128, dim = 64;
  Device device = Device::open("cpu"), cpu = device;
  std::vector<float> q_values = std::vector<float>(batch * heads * length * dim, 0.5F);
  std::vector<float> k_values = q_values, v_values = q_values;

  Tensor filled() { return Tensor::from_host(device, q_values, {batch, heads, length, dim}, DType::f16); }
  Tensor q = filled(), k = filled(), v = filled(), out = filled(), d_out = filled(), k_cache = k, v_cache = v;
  Tensor lengths = Tensor::from_host(device, std::vector{100, 7}, {2});
  Operands operands{.q = q, .k = k, .v = v, .out = out};

  void* stream = nullptr;
  uint64_t bytes = 1 << 26;
  Buffer buffer{device, bytes};
  void *memory = buffer.data(), *pointer = memory;
  int index = 0, count = 1;

  testkit::CaseList list;
};
