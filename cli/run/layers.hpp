// Archives may hold the tensors of several layers, such as model.layers.0.q and model.layers.1.q. This picks one.
#pragma once

#include <string>
#include <vector>

#include "cli/run/catalog.hpp"

namespace anyattn::cli {

class Layer {
 public:
  // `wanted` is --prefix, or empty. Without it, several layers that are equally complete are refused.
  Layer(const std::vector<const Entry*>& members, const std::string& wanted);

  // Returns whether the tensor has a role here. A mask may lie further out than q: model.mask serves model.0.q.
  [[nodiscard]] bool uses(const Entry& member) const;

  // Returns whether the tensor's name is closer to another layer's than to this one's.
  [[nodiscard]] bool is_of_another(const Entry& member) const;

 private:
  Words prefix_;
  std::vector<Words> others_;
};

}  // namespace anyattn::cli
