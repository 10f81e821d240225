#pragma once

#include <anyattn/options.hpp>

#include "cli/console.hpp"
#include "cli/run/sources.hpp"

namespace anyattn::cli {

// Files often leave out the batch axis, the head axis or both, which the library needs. Only axes of extent 1 come and
// go here, so no element moves.
class MissingAxes {
 public:
  // Gives notice of how it reads three axes.
  MissingAxes(const Sources& sources, Layout layout, Console& console);

  // Returns the shape under which the library gets this tensor.
  [[nodiscard]] Shape restored(const Role& role, const Sources::Source& source) const;

  // lse is written without the axes that q lacks.
  [[nodiscard]] Shape lse_as_stored(Shape shape) const;

 private:
  [[nodiscard]] size_t head_axis() const { return layout_ == Layout::bhsd ? 1 : 2; }
  [[nodiscard]] Shape with_missing(Shape shape, size_t rank, size_t heads_at) const;
  [[nodiscard]] Shape score_shape(const Sources::Source& source) const;

  Layout layout_;
  bool lacks_batch_ = false;
  bool lacks_heads_ = false;
  Shape q_;  // This is q's shape with all its axes.
};

}  // namespace anyattn::cli
