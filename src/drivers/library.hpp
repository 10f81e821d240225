#pragma once

#include <string>

namespace anyattn::drivers {

// A Library is loaded when first needed, so that anyattn runs without it. It is never unloaded.
class Library {
 public:
  // Looks beside anyattn's own library, and then where the system does. `what` names it in the error.
  Library(const std::string& file, const std::string& what);

  template <class Function>
  [[nodiscard]] Function function(const char* name) const {
    return reinterpret_cast<Function>(symbol(name));
  }

 private:
  [[nodiscard]] void* symbol(const char* name) const;

  std::string file_;
  void* handle_ = nullptr;
};

}  // namespace anyattn::drivers
