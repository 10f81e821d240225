// This file describes Python's arrays as the C ABI's tensors, through DLPack and without a copy.
#pragma once

#include <anyattn/anyattn.h>
#include <dlpack/dlpack.h>
#include <fmt/format.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <anyattn/operands.hpp>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "mps.hpp"

namespace anyattn::python {

namespace nb = nanobind;
using detail::Access;

// A Place says where an array's memory lies.
struct Place {
  static constexpr int kHost = -1;
  static constexpr int kMps = -2;
  int cuda_index = kHost;  // Off CUDA it is one of the two above.

  [[nodiscard]] bool is_host() const { return cuda_index == kHost; }
  [[nodiscard]] bool is_mps() const { return cuda_index == kMps; }
  [[nodiscard]] std::string name() const {
    if (is_mps()) return "mps";
    return is_host() ? "cpu" : fmt::format("cuda:{}", cuda_index);
  }
  [[nodiscard]] Device device() const { return is_mps() ? mps_device() : Device::open(name()); }
  bool operator==(const Place&) const = default;
};

struct Array {
  anyattn_tensor tensor{};
  Place place;
  nb::ndarray<nb::ro> owner;  // It is empty where the Python object alone keeps the memory alive.
};

// An Importer reads one library's arrays.
class Importer {
 public:
  // `exchange` is the library's __dlpack_c_exchange_api__, which skips Python and leaves streams alone; or a function
  // that returns a capsule over an array's own memory; or None to use __dlpack__. In those two, a tuple of one array
  // or capsule holds the bits of a dtype that the library cannot export: uint16 for bfloat16, and uint8 for e4m3.
  // The function may also return an MpsTensor, whose Array is valid for as long as this object.
  explicit Importer(nb::handle exchange = nb::none());

  [[nodiscard]] Array operator()(std::string_view name, nb::handle object, Access access) const;

 private:
  const DLPackExchangeAPI* exchange_ = nullptr;
  nb::handle to_capsule_;
  mutable MpsBuffers mps_buffers_;
};

// Asks a library's __dlpack_c_exchange_api__ for the stream on which this thread queues its work.
uintptr_t current_stream(nb::handle exchange, int32_t cuda_index);

// Allocates row-major memory on `like`'s device, for libraries in which we cannot. The result offers __dlpack__.
nb::ndarray<nb::array_api> empty_beside(nb::handle like, const std::vector<int64_t>& shape, bool f32);

}  // namespace anyattn::python
