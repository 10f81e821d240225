#include "call.hpp"

#include <utility>

#include "errors.hpp"
#include "staging.hpp"

namespace anyattn::python {

Call::Call(nb::handle exchange) : importer_(exchange) {
  constexpr size_t kUsualCount = 10;
  bindings_.reserve(kUsualCount);
}

void Call::bind(std::string_view name, nb::handle object, Access access, anyattn_tensor& slot) {
  bind(name, importer_(name, object, access), access, slot);
}

void Call::bind(std::string_view name, Array array, Access access, anyattn_tensor& slot) {
  if (bindings_.empty()) {
    first_name_ = name;
    place_ = array.place;
  } else if (array.place != place_) {
    raise_value_error("{} is on {}, but {} is on {}", name, array.place.name(), first_name_, place_.name());
  }
  slot = array.tensor;
  bindings_.push_back({&slot, access, std::move(array.owner)});
}

Device Call::device(const std::optional<std::string>& named) const {
  if (place_.is_host()) return Device::open(named.value_or("cpu"));
  const std::string here = place_.name();
  const std::string_view backend = place_.is_mps() ? "metal" : "cuda";
  if (named && *named != here && *named != backend && *named != "best") {
    raise_value_error("device is '{}', but {} is on {}, and only host arrays are copied to another device", *named,
                      first_name_, here);
  }
  return place_.device();
}

void Call::staged(const Device& device, const std::function<void()>& work) const {
  std::vector<Staged> copies;
  for (const Binding& binding : bindings_) {
    const Staged& copy = copies.emplace_back(device, *binding.slot);
    if (binding.access == Access::read) copy.upload();
    *binding.slot = copy.tensor();
  }
  work();
  for (size_t index = 0; index < copies.size(); ++index) {
    if (bindings_[index].access == Access::written) copies[index].download();
  }
}

}  // namespace anyattn::python
