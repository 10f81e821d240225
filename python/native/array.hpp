// Python arrays as the C ABI's tensors, through DLPack and without a copy.
#pragma once

#include <anyattn/anyattn.h>
#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace anyattn::python {

namespace nb = nanobind;

enum class Access : uint8_t { read, written };

// Where an array's memory lies.
struct Place {
  static constexpr int kHost = -1;
  int cuda_index = kHost;

  [[nodiscard]] bool is_host() const { return cuda_index == kHost; }
  [[nodiscard]] std::string name() const { return is_host() ? "cpu" : "cuda:" + std::to_string(cuda_index); }
  bool operator==(const Place&) const = default;
};

struct Array {
  anyattn_tensor tensor{};
  Place place;
  nb::ndarray<nb::ro> owner;  // empty where the Python object alone keeps the memory alive
};

// Reads one library's arrays.
class Importer {
 public:
  // `exchange` is the library's __dlpack_c_exchange_api__, which skips Python and leaves streams alone, or None to use
  // __dlpack__. With None, a tuple of one uint16 array stands for bfloat16, which NumPy cannot export.
  explicit Importer(nb::handle exchange = nb::none());

  [[nodiscard]] Array operator()(std::string_view name, nb::handle object, Access access) const;

 private:
  const DLPackExchangeAPI* exchange_ = nullptr;
};

// New row-major memory beside `like`, for libraries in which we cannot allocate. The result offers __dlpack__.
nb::ndarray<nb::array_api> empty_beside(nb::handle like, const std::vector<int64_t>& shape, bool f32);

}  // namespace anyattn::python
