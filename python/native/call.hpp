#pragma once

#include <anyattn/anyattn.h>
#include <nanobind/nanobind.h>

#include <anyattn/device.hpp>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "array.hpp"

namespace anyattn::python {

// A Call holds the arrays of one call into the library. They must all lie in one place, and outlive the call.
class Call {
 public:
  explicit Call(nb::handle exchange);

  // Describes `object` in `slot`, which must stay where it is.
  void bind(std::string_view name, nb::handle object, Access access, anyattn_tensor& slot);
  void bind(std::string_view name, Array array, Access access, anyattn_tensor& slot);

  // Opens the device that the caller named, or else the one where the arrays lie.
  [[nodiscard]] Device device(const std::optional<std::string>& named) const;

  [[nodiscard]] Place place() const { return place_; }
  [[nodiscard]] const Importer& importer() const { return importer_; }

  // Copies host arrays to `device`, points the slots at the copies, calls `work`, and copies the results back.
  void staged(const Device& device, const std::function<void()>& work) const;

 private:
  struct Binding {
    anyattn_tensor* slot;
    Access access;
    nb::ndarray<nb::ro> owner;
  };

  Importer importer_;
  std::vector<Binding> bindings_;
  std::string first_name_;
  Place place_;
};

}  // namespace anyattn::python
