#pragma once

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <anyattn/tensor.hpp>
#include <cstdint>
#include <vector>

#include "cli/console.hpp"
#include "cli/run/axes.hpp"
#include "cli/run/sources.hpp"

namespace anyattn::cli {

// Holds the input operands, first on the host and then on a device. It refers to the sources, which must outlive it.
class Inputs {
 public:
  Inputs(const Sources& sources, const MissingAxes& axes, const InputFlags& flags, Layout layout, Console& console);

  // Lengths, offsets and page numbers lie at host addresses here. The other operands have no address.
  [[nodiscard]] const Operands& on_host() const { return on_host_; }

  // Replaces each input that `operands` has by a copy on the device, which lives as long as this object.
  void upload(const Device& device, Operands& operands);

 private:
  const Sources& sources_;
  Operands on_host_;
  std::vector<std::vector<int32_t>> indices_;
  std::vector<Tensor> on_device_;
};

}  // namespace anyattn::cli
